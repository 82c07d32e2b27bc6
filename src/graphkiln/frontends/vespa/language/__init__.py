"""The language of ranking expressions: its syntax, its types, a parser and a printer."""
