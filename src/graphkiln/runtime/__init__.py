"""Runs compiled programs. It imports no part of the compiler, so that a cached program starts quickly."""
