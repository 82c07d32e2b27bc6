"""Turns a graph into Vespa ranking expressions, and those into the files of an application package."""
