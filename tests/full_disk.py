"""A disk with no room, as far as this process can tell."""

import contextlib
import sys
from unittest import mock

import pytest


@contextlib.contextmanager
def full_disk(room=100):
    """A write fails once it would make a file longer than `room` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        # An import would leave half a .pyc file, which every later process would fail to load.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
