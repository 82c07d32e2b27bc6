"""Reads schemas and rank profiles from an application's files."""
