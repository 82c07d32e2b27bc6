"""Operations that are composed from primitives, for any frontend to use."""
