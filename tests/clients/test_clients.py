"""Real libraries on the adapter. `make test-clients` runs these, in an environment that has the libraries."""

import pytest

from benchmarks.clients.jobs import JOBS
from benchmarks.clients.prepare import prepare
from benchmarks.clients.worker import Worker, assert_same_answers


@pytest.fixture(autouse=True, scope="module")
def models():
    prepare()


def report(job, on_graphkiln):
    with Worker(job, on_graphkiln=on_graphkiln) as worker:
        return worker.report()


@pytest.mark.parametrize("job", JOBS)
def test_a_client_gives_the_same_answers_and_compiles_only_once(job, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    theirs, first, second = (report(job, on_graphkiln) for on_graphkiln in (False, True, True))
    assert_same_answers(first, theirs)
    assert_same_answers(second, theirs)
    assert (first.has_compiled, second.has_compiled) == (True, False)
