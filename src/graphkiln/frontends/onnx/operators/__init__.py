"""Importers, a file to a family. Every module here is loaded before a model is read."""
