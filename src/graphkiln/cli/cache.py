"""`graphkiln cache`."""

from __future__ import annotations

import os
from contextlib import suppress

import typer

from graphkiln.cli.reports import megabytes, print_json, print_line
from graphkiln.cli.shared_options import Json

app = typer.Typer(help="Show or clear the cache of compiled programs.")


@app.command()
def show(json: Json = False) -> None:
    """Say where the cache is, and how much it holds."""
    _report("holds", json)


@app.command()
def clear(json: Json = False) -> None:
    """Delete the cache's files, and nothing else in its folder."""
    for path in _report("held", json):
        with suppress(FileNotFoundError):
            os.remove(path)


def _report(verb: str, json: bool) -> list[str]:
    from graphkiln.runtime.cache import cache_files, cache_folder

    folder = cache_folder()
    files = cache_files(folder) if os.path.isdir(folder) else []
    paths, size = [path for _, _, path in files], sum(size for _, size, _ in files)
    programs = sum(path.endswith(".entry") for path in paths)
    if json:
        print_json({"folder": folder, "programs": programs, "bytes": size})
    else:
        print_line(f"{folder} {verb} {programs} program(s), {megabytes(size)}")
    return paths
