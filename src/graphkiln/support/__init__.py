"""What every layer may use: users' files, optional packages, and a sign of progress."""
