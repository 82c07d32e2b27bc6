"""Reads Vespa's ranking expressions and rank profiles, and lowers them to the IR."""
