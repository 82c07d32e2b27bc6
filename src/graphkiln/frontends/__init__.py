"""Readers that turn a source into the graph IR."""
