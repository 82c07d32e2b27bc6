"""Reads Vespa's ranking expressions and rank profiles, and lowers them to the IR.

language/     syntax, types, parser and printer, which the exporter uses too
profiles/     schemas and rank profiles, from an application's files
outputs.py    where lowering starts: some outputs of a profile, as a module
lowering.py   the walk over an expression; the other files here have what it calls
mapped/       tensors with mapped dimensions
"""
