"""Where an application's files are, and which of them have been read."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from graphkiln.errors import ModelError
from graphkiln.frontends.vespa.language.spans import Span
from graphkiln.support.files import is_inside, unreadable

_SCHEMA_FOLDERS = ("schemas", "searchdefinitions")

_files_read: ContextVar[dict[Path, Path]] = ContextVar("files read")


def schema_folder(path: Path) -> Path:
    """The `schemas` folder that a file is under, or else its own."""
    return next((folder for folder in path.absolute().parents if folder.name in _SCHEMA_FOLDERS), path.parent)


def application_root(path: Path) -> Path:
    folder = schema_folder(path)
    return folder.parent if folder.name in _SCHEMA_FOLDERS else folder


def path_inside(root: Path, name: str, folder: Path | None = None) -> Path:
    """The file that `name` means in `folder`, or else in `root`. It may not lead out of `root`.

    Links stay in the result, so that a saved program holds the file under the name that its profile uses.
    """
    path = Path(os.path.abspath((folder or root) / name))
    try:
        if os.path.isabs(name) or not (path.is_relative_to(os.path.abspath(root)) and is_inside(path, root)):
            raise ModelError(f"{name!r} leads outside the application's folder, {root}")
        with suppress(FileNotFoundError):
            if stat.S_ISFIFO(path.stat().st_mode):
                raise ValueError("it is a pipe, which may never end")
    except (OSError, ValueError) as error:
        raise unreadable(repr(name), error) from None
    return path


@contextmanager
def recording_files() -> Iterator[dict[Path, Path]]:
    """Gathers the files that are `noted`, by the places that they must have in a saved application."""
    token = _files_read.set({})
    try:
        yield _files_read.get()
    finally:
        _files_read.reset(token)


def noted(path: Path, place: Path | None = None) -> Path:
    _files_read.get({})[Path(os.path.abspath(place or path))] = path
    return path


def read_span(path: Path) -> Span:
    try:
        return Span.of(noted(path).read_text(encoding="utf-8-sig"), str(path))
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None
