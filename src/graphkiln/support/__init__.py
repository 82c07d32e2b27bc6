"""What every layer may use: users' files, optional packages, names in messages, and a sign of progress."""
