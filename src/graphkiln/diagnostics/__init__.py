"""What the command line finds out about a model. Nothing here parses an option or prints.

inspect   description.py, stages.py, drawing.py
verify    comparison.py says whether answers differ, from `ref` or from one of peers.py. If they do,
          trials.py runs parts of the model that surgery.py cuts out, so that bisection.py can name
          the node and the rewrite at fault, and reduction.py can write a small model that shows it.
perf      timing.py
all       samples.py makes up inputs; datasets.py and outputs.py read and write files
"""
