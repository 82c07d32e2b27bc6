"""What the command line finds out about a model. Nothing here parses an option or prints.

    inspect   description.py, stages.py, drawing.py
    verify    comparison.py says whether answers differ, from `ref` or from one of peers.py. If they do,
              trials.py runs parts of the model that surgery.py cuts out, so that bisection.py can name
              the node and the rewrite at fault, and reduction.py can write a small model that shows it.
              roundings.py excuses a difference that comes from a rounding that fell the other way.
    perf      timing.py
    doctor    health.py, with the small models of specimens.py
    all       samples.py makes up inputs, with size_checks.py

datasets.py and outputs.py read and write the commands' files.
"""
