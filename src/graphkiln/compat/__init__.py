"""Interfaces that users already know, as thin adapters over `graphkiln.compile`."""
