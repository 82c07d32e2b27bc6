"""Runs a rank profile on the hits of results that Vespa has given, to show what it would change."""
