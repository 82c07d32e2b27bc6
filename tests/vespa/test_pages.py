"""The examples in the pages on mapped tensors and re-ranking do what those pages say."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from graphkiln.cli.vespa import app

ROOT = Path(__file__).parents[2]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def in_the_example(monkeypatch):
    monkeypatch.chdir(ROOT / "examples/vespa")


@pytest.mark.parametrize("page", ["vespa-tensors.md", "vespa-reranking.md"])
def test_the_assertions_in_a_page_hold(page):
    code = "\n".join(snippets(page, "python"))
    assert "assert" in code
    exec(code, {})


def test_the_command_prints_the_table_that_is_shown():
    (command,), (table,) = (snippets("vespa-reranking.md", language) for language in ("sh", "text"))
    assert CliRunner().invoke(app, [*shlex.split(command)[2:], "--target", "ref"]).stdout == table
