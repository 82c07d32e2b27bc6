import contextlib
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

collect_ignore = ["clients"]  # `make test-clients` names it


def pytest_addoption(parser):
    parser.addoption(
        "--target", action="append", help="run only the tests of targets, on this one, such as gpu"
    )
    parser.addoption(
        "--guard-pages",
        choices=["start", "end"],
        help="put an unreadable page at this side of every tensor of the cpu target",
    )
    parser.addoption("--emulate-avx512", action="store_true", help="run its kernels with AVX2's instructions")


def pytest_configure(config):
    if find_spec("torch") and find_spec("triton"):
        import torch

        if not torch.cuda.is_available():
            # Triton reads this when it is imported, which any test module may cause through torch.
            os.environ["TRITON_INTERPRET"] = "1"
    if config.getoption("emulate_avx512"):
        from tests.emulated_avx512 import emulate_avx512

        emulate_avx512()


def pytest_generate_tests(metafunc):
    """A test that takes `target` runs once on each."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "target" in metafunc.fixturenames and not any("target" in mark.args[0] for mark in marks):
        metafunc.parametrize("target", metafunc.config.getoption("target") or ["ref", "cpu"])


def pytest_collection_modifyitems(config, items):
    if config.getoption("target"):
        items[:] = [item for item in items if "target" in item.fixturenames]


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHKILN_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(autouse=True)
def cache_folder(private_cache):
    """Empty, so that no test runs code which another compiled, perhaps with a pass replaced."""
    folder = tempfile.mkdtemp(dir=private_cache)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHKILN_CACHE", folder)
        yield Path(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def builds(monkeypatch):
    """A list that grows each time that the cpu target generates code."""
    from graphkiln.targets import cpu

    calls, original = [], cpu.build_artifact
    monkeypatch.setattr(cpu, "build_artifact", lambda *given: calls.append(1) or original(*given))
    return calls


@pytest.fixture(autouse=True, scope="session")
def guarded_tensors(request):
    if side := request.config.getoption("guard_pages"):
        from tests.guard_pages import guard_pages

        request.addfinalizer((stack := contextlib.ExitStack()).close)
        stack.enter_context(guard_pages(side))
