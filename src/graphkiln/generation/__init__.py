"""Generates tokens with a language model: `graphkiln.Decoder`.

decoder.py    the loop: reads a prompt, and then picks a token at a time
folders.py    finds a model's files and settings, as exporters lay them out
names.py      what exporters call a decoder's inputs and outputs
recipe.py     compiles a decoder for one sequence and its last row of logits
steps.py      tells from a compiled decoder's names and shapes how to call it
sampling.py   picks a token from logits
text.py       from text to tokens and back, for the command line
"""

from graphkiln.generation.decoder import Decoder

__all__ = ["Decoder"]
