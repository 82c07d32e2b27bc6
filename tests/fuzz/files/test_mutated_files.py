import re
import subprocess
import sys
from pathlib import Path

import pytest

import graphkiln
from graphkiln import vespa
from tests.fuzz.files import corpus
from tests.fuzz.files.trials import KINDS, example, kind_of

COUNT = 400


def test_all_that_is_mutated_starts_sound():
    programs = [graphkiln.compile(model, "ref") for model in corpus.models()]
    programs += [vespa.compile(text, corpus.FEATURES, target="ref") for text in corpus.EXPRESSIONS]
    for program in programs:
        results = program.run({name: example(spec) for name, spec in program.inputs.items()})
        assert results.keys() == program.outputs.keys()


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time are Linux's")
def test_a_mutant_runs_or_is_refused():
    command = [sys.executable, "-m", "tests.fuzz.files", str(COUNT)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran = int(re.search(rf"{COUNT} files, (\d+) ran", done.stdout)[1])
    assert 0.1 < ran / COUNT < 0.7
    assert set(map(kind_of, range(COUNT))) == KINDS.keys()
