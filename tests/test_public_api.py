"""Every released name, parameter and flag is kept for good.

`released_api.txt` lists them. Add to it at each release; never change or take from it.
"""

import enum
import inspect
import pkgutil
from importlib.resources import files
from pathlib import Path

import pytest
import typer

import graphkiln
from graphkiln.cli import app

LINES = Path(__file__).with_name("released_api.txt").read_text().splitlines()
RELEASED = dict(line.split(": ", 1) for line in LINES if line and not line.startswith("#"))
COMMANDS = [name for name in RELEASED if name.split()[0] == "graphkiln"]


def parameters(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters


def spelling(function):
    """Its signature as the list has it: no types, an enumerator as its number, and `...` for a factory."""

    def plain(x):
        default = int(x.default) if isinstance(x.default, enum.IntEnum) else x.default
        return x.replace(annotation=x.empty, default=default)

    listed = map(plain, inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(listed))).replace("<factory>", "...")


def still_takes(released, current):
    """Whether every call that suited the released signature means the same today."""
    old, new = parameters(released), parameters(current)
    by_position = [x for x in old.values() if x.kind <= x.VAR_POSITIONAL]
    added = [x for name, x in new.items() if name not in old]
    return (
        list(new.values())[: len(by_position)] == by_position
        and all(new.get(name) == x for name, x in old.items())
        and all(x.default is not x.empty or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in added)
    )


def words_of(name):
    """A command's arguments, in order, and then each spelling of its flags, with its default."""
    command = typer.main.get_command(app)
    for word in name.split()[1:]:
        command = command.commands[word]
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    words = [(x.metavar or x.name).upper() + "?" * (not x.required) for x in arguments]
    for x in (x for x in command.params if x not in arguments):
        value = "" if x.is_flag else "=" + ("..." if x.multiple else "")
        default = "" if x.default is None else f"[{x.default}]"
        words += [flag + value + default + "!" * x.required for flag in (*x.opts, *x.secondary_opts)]
    return words


@pytest.mark.parametrize("name", [name for name in RELEASED if name not in COMMANDS])
def test_a_released_name_is_kept(name):
    found, released = pkgutil.resolve_name(name), RELEASED[name]
    if released.startswith("("):
        assert still_takes(released, spelling(found)), spelling(found)
    elif released.startswith("{"):
        assert eval(released).items() <= {x.name: x.value for x in found}.items()
    elif released == "property":
        assert isinstance(found, property)
    else:
        assert issubclass(found, pkgutil.resolve_name(released))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_released_command_keeps_its_arguments_and_flags(name):
    released, current = RELEASED[name].split(), words_of(name)
    arguments = [word for word in released if not word.startswith("-")]
    assert current[: len(arguments)] == arguments
    assert set(released) <= set(current)
    added = set(current) - set(released)
    assert all(not word.endswith("!") if word.startswith("-") else word.endswith("?") for word in added)


@pytest.mark.parametrize(
    ("current", "is_allowed"),
    [
        ("(a, b=1, d=0, *, e=0, c=2)", True),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=3, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1, *, c=2, e)", False),
    ],
)
def test_only_additions_are_allowed(current, is_allowed):
    assert still_takes("(a, b=1, *, c=2)", current) == is_allowed


def test_the_top_of_the_package_exports_its_released_names():
    released = {name.split(".")[1] for name in RELEASED if name not in COMMANDS} - {"compat"}
    assert released <= set(graphkiln.__all__)
    assert all(hasattr(graphkiln, name) for name in graphkiln.__all__)


def test_types_are_shipped():
    assert files("graphkiln").joinpath("py.typed").is_file()
