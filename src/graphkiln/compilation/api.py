"""`graphkiln.compile` and `load`. Starting from compiled code imports neither `onnx` nor the compiler."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from graphkiln.errors import ModelError
from graphkiln.recipes import OnnxRecipe, SavedRecipe, Shapes
from graphkiln.runtime.cache import Slot
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.runtime.saved import open_saved

if TYPE_CHECKING:
    from onnx import ModelProto


def compile(
    model: str | os.PathLike[str] | bytes | ModelProto,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    *,
    cpu: str | None = None,
    winograd: bool = True,
    tf32: bool = False,
) -> Program:
    """Compile an ONNX model, or load what an earlier call compiled from the cache.

    Args:
        model: A file's path, its bytes, or a `ModelProto`, which is not cached.
        target: "cpu" for native code, "gpu" for Triton kernels, or "ref" for the NumPy reference.
        threads: How many threads a run may use. By default, one for each core that the process may use.
        shapes: Pins dynamic axes, as in `{"input_ids": (1, 128)}`. The axes that are left work at any size.
        cpu: The instruction set, such as "x86-64-v3". By default, the best that this machine has.
        winograd: Whether convolutions may use Winograd's method, which is quicker and rounds more.
        tf32: Whether a GPU may round float32 operands to 11 bits, so that its tensor cores multiply them.
    """
    options = Options(target, threads, cpu, winograd, bool(tf32)).checked()
    slot = _cache_slot(model, shapes, options)  # first, so that it notices any later change to the file
    return OnnxRecipe(model, shapes, options).compile(slot)


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, recompile: bool | None = None
) -> Program:
    """Open a file that `Program.save` wrote. It holds machine code, so trust it as you would a library.

    Args:
        path: The `.kiln` file.
        threads: As for `compile`.
        recompile: By default, the source in the file is compiled when its code does not suit this CPU, this
            release or a run's inputs. False makes that an error. True never runs the file's own code.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a saved program is given by its path, not as a {type(path).__name__}")
    recipe = SavedRecipe(open_saved(os.fsdecode(path)), threads, recompile)
    return recipe.open(None if recipe.has_usable_code else _cache_slot(path, None, recipe.options))


def _cache_slot(model: Any, shapes: Shapes | None, options: Options) -> Slot | None:
    if options.target != "cpu":
        return None
    with suppress(OSError, TypeError, ValueError):  # the reader explains what is wrong
        pinned = shapes and {name: list(shape) for name, shape in dict(shapes).items()}
        registry = sys.modules.get("graphkiln.frontends.onnx.registry")  # users may replace an operator
        settings = options.chosen_cpu, bool(options.winograd), pinned, sorted(getattr(registry, "CUSTOM", ()))
        if isinstance(model, str | os.PathLike):
            return Slot(os.fsdecode(model), settings)
        if isinstance(model, bytes):
            return Slot(model, settings)
    return None
