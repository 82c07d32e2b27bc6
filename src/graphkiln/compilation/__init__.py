"""From a source to a `Program`: `graphkiln.compile` and `load`.

    sources.py        turns a hub address or an open file into a path or bytes
    recipe.py         what a program was made from, which it keeps in order to be saved or compiled again
    onnx_recipe.py    the recipe for an ONNX model
    converting.py     the recipe for another framework's model, whose ONNX form is cached too
                      (torch_models.py and tensorflow_models.py use it)
    saved_recipe.py   the recipe for a `.kiln` file
    caching.py        takes the code from the disk cache, if that knows the model's files
    building.py       takes it from there if it knows the graph, and else has it made and kept
    variants.py       has a target generate the code
    saving.py         a program as a file
    pickling.py       a program as bytes

Starting from compiled code imports neither `onnx` nor the compiler.
"""

from __future__ import annotations

import os
from typing import IO, TYPE_CHECKING, Any

from graphkiln.compilation.caching import cache_slot, compile_cached
from graphkiln.compilation.onnx_recipe import OnnxRecipe, Shapes
from graphkiln.compilation.sources import is_from_torch, resolved, unchanging
from graphkiln.errors import ModelError
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.support.foreign_formats import tensorflow_model

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.nn import Module


def compile(
    model: str | os.PathLike[str] | bytes | IO[bytes] | ModelProto | Module | ExportedProgram,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    *,
    cpu: str | None = None,
    winograd: bool = True,
    tf32: bool = False,
    precision: str = "full",
    skip_padding: bool = False,
    tune: bool = False,
    example_inputs: Any = None,
) -> Program:
    """Compile a model, or load what an earlier call compiled from the cache.

    Args:
        model: A file's path, an `hf://owner/repo/file.onnx` address, an open binary file, its bytes,
            or a `ModelProto`. Or a torch module or `ExportedProgram`, or a TensorFlow model's path.
        target: "cpu" for native code, "gpu" for Triton kernels, or "ref" for the NumPy reference.
        threads: How many threads a run may use. By default, one for each core that the process may use.
        shapes: Pins dynamic axes, as in `{"input_ids": (1, 128)}`. The axes that are left work at any size.
        cpu: The instruction set, such as "x86-64-v3". By default, the best that this machine has.
        winograd: Whether to allow Winograd's methods, which are quicker and round differently.
        tf32: Whether a GPU may round float32 operands to 11 bits, so that its tensor cores multiply them.
        precision: "fast" lets products round their operands to 16 bits, where that is quicker.
        skip_padding: Makes outputs 0 where the attention mask hides a position, which is then not computed.
        tune: On a GPU, times each kernel's tilings in the first run of a size, and keeps the quickest.
        example_inputs: What to trace a torch module with: a tuple of arguments, or a dict of them by name.
    """
    options = Options(
        target, threads, cpu, winograd, bool(tf32), precision, bool(skip_padding), bool(tune)
    ).checked()
    if is_from_torch(model):
        from graphkiln.compilation.torch_models import compile_torch

        return compile_torch(model, example_inputs, shapes, options)
    if example_inputs is not None:
        raise ModelError(f"example_inputs go with a torch.nn.Module, not a {type(model).__name__}")
    model = resolved(model)
    if foreign := tensorflow_model(model):
        from graphkiln.compilation.tensorflow_models import compile_tensorflow

        return compile_tensorflow(foreign, shapes, options)
    lasting = unchanging(model)
    slot = cache_slot(lasting, shapes, options)  # first, so that it notices any later change to the file
    program = compile_cached(recipe := OnnxRecipe(model, shapes, options), slot)
    recipe.detach(slot.data_files if slot else {}, lasting)
    return program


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
    from graphkiln.compilation.saved_recipe import SavedRecipe
    from graphkiln.runtime.saved import open_saved

    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"a saved program is given by its path, not as a {type(path).__name__}")
    return SavedRecipe(open_saved(name := os.fsdecode(path)), threads, recompile).open(name)
