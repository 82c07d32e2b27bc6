"""Attention, which never stores all its scores."""
