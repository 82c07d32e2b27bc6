"""Interfaces that users already know, as thin adapters over `graphkiln.compile`."""

import os

STAND_INS = os.path.join(os.path.dirname(__file__), "stand_ins")  # what `graphkiln exec` puts on the path
