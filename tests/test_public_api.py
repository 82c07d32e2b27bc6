"""Every released name and parameter is kept for good. Add to these lists; never take from them."""

import inspect
from importlib.resources import files

import pytest

import graphkiln
from graphkiln import Program

SIGNATURES = {
    "compile": "(model, target='cpu', threads=None, shapes=None, *, cpu=None, winograd=True, tf32=False)",
    "load": "(path, threads=None, *, recompile=None)",
    "quantize": "(model, mode, calibration=None, *, percentile=None, max_error=None, report=None)",
    "register_operator": "(domain, name, *, type_rule=None)",
    "Program.run": "(self, inputs, out=None)",
    "Program.profile": "(self, inputs, runs=10)",
    "Program.save": "(self, path)",
    "Program.with_feedback": "(self, feedback)",
}


def test_names():
    errors = {"GraphkilnError", "InputError", "ModelError"}
    assert set(graphkiln.__all__) == errors | {
        "Program",
        "compile",
        "load",
        "quantize",
        "register_operator",
        "vespa",
    }
    assert all(hasattr(graphkiln, name) for name in graphkiln.__all__)
    members = {name for name in vars(Program) if not name.startswith("_")}
    assert members == {"fallbacks", "inputs", "outputs", "profile", "run", "save", "with_feedback"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    owner, _, function = name.rpartition(".")
    parameters = inspect.signature(getattr(Program if owner else graphkiln, function)).parameters.values()
    assert str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters])) == SIGNATURES[name]


def test_types_are_shipped():
    assert files("graphkiln").joinpath("py.typed").is_file()
