"""The options that several commands share: above all, which model to work on and how to compile it."""

from __future__ import annotations

import functools
import inspect
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import graphkiln
from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.support.foreign_formats import TensorFlowModel, tensorflow_model
from graphkiln.support.hub import download

if TYPE_CHECKING:
    from graphkiln.ir import Module
    from graphkiln.runtime.options import Options
    from graphkiln.runtime.program import Program

Several = list[str] | None
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Calibration = Annotated[str | None, typer.Option(metavar="FOLDER", help="Typical inputs, as .npz files.")]

MODES = "int8, int8-dynamic, int8-weights, int4-weights, float8, float16 or bfloat16"


@dataclass
class ModelOptions:
    """Each field is an option of the commands that take this class; see `with_option_groups`."""

    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="An ONNX, TensorFlow or .kiln model, or hf://owner/repo/file.onnx."
        ),
    ]
    shape: Annotated[Several, typer.Option(metavar="INPUT=1,16", help="Pin an input's axes.")] = None
    target: Annotated[str, typer.Option(help="cpu, gpu, or ref for NumPy. Also --cpu, --gpu, --ref.")] = "cpu"
    cpu: Annotated[
        str | None, typer.Option(help="An instruction set, such as x86-64-v3. By default, this machine's.")
    ] = None
    threads: Annotated[int | None, typer.Option(help="By default, one for each core.")] = None
    winograd: Annotated[bool, typer.Option(help="Allow Winograd's method in convolutions.")] = True
    tf32: Annotated[bool, typer.Option("--tf32", help="Let a GPU round float32 operands to 11 bits.")] = False
    tune: Annotated[bool, typer.Option("--tune", help="On a GPU, time each kernel's tilings.")] = False
    precision: Annotated[str, typer.Option(help="full, or fast to round operands to 16 bits.")] = "full"
    skip_padding: Annotated[
        bool, typer.Option("--skip-padding", help="Make outputs 0 at masked positions, and skip those.")
    ] = False
    recompile: Annotated[
        bool | None, typer.Option(help="Always, or never, recompile a .kiln file from its source.")
    ] = None
    quantize: Annotated[str | None, typer.Option(metavar="MODE", help=f"First lower to {MODES}.")] = None
    calibration: Calibration = None

    @functools.cached_property
    def source(self) -> str:
        """The file that the user named."""
        if self.name.lower().endswith(".mxr"):
            raise ModelError(f"{self.name} is MIGraphX's own format; give the ONNX model that it came from")
        return download(self.name) if self.name.startswith("hf://") else self.name

    @functools.cached_property
    def path(self) -> str:
        """The file to compile, which is another if it is to be converted or quantised first."""
        if self.calibration and not self.quantize:
            raise GraphkilnError("--calibration goes with --quantize")
        path = self._converted(foreign) if (foreign := tensorflow_model(self.source)) else self.source
        return self._quantized(path, self.quantize) if self.quantize else path

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        """It lasts as long as this object."""
        return tempfile.TemporaryDirectory(prefix="graphkiln-")

    def _scratch_file(self, stem: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch.name), f"{stem}.onnx")

    def _converted(self, model: TensorFlowModel) -> str:
        from graphkiln.compilation.tensorflow_models import as_onnx
        from graphkiln.diagnostics.outputs import write_file

        write_file(file := self._scratch_file(Path(os.path.abspath(model.path)).stem), as_onnx(model))
        return str(file)

    def _quantized(self, path: str, mode: str) -> str:
        from graphkiln.diagnostics.outputs import write_files
        from graphkiln.diagnostics.samples import Wishes, suitable_inputs
        from graphkiln.quantizer.protos import as_files

        self._require_onnx()
        calibration: Any = self.calibration
        if mode == "int8" and calibration is None:
            typer.echo("warning: int8 ranges come from a generated input; give --calibration", err=True)
            calibration = [
                suitable_inputs(graphkiln.compile(path, shapes=self.shapes), {}, Wishes({}, 1, {}, 0))
            ]
        model = graphkiln.quantize(path, mode, calibration)
        write_files(as_files(model, file := self._scratch_file(Path(path).stem)))
        return str(file)

    @property
    def is_saved(self) -> bool:
        return self.name.lower().endswith(".kiln")

    @property
    def shapes(self) -> dict[str, list[int]] | None:
        return {name: sizes(text) for name, text in pairs(self.shape, "--shape").items()} or None

    @property
    def options(self) -> Options:
        from graphkiln.runtime.options import Options

        chosen = Options(**{name: getattr(self, name) for name in Options._fields})
        chosen._replace(cpu=None).checked()  # some commands take a CPU that this machine cannot run
        return chosen

    @property
    def onnx_path(self) -> str:
        self._require_onnx()
        return self.path

    def lower(self) -> Module:
        from graphkiln.compilation.variants import as_asked
        from graphkiln.frontends.onnx import read_model

        return as_asked(read_model(self.onnx_path, self.shapes).lower(), self.options)

    def _require_onnx(self) -> None:
        if self.is_saved:
            raise GraphkilnError(f"this needs an ONNX model, and {self.name} is a saved program")

    def check_outputs(self, *paths: Path | None) -> None:
        """Refuses to write over the model or its external data."""
        if not (taken := [path for path in paths if path and path.exists()]):
            return
        for file, role in self._own_files.items():
            if clash := next((path for path in taken if path.samefile(file)), None):
                raise GraphkilnError(f"{clash} is {role}; choose another output")

    @functools.cached_property
    def _own_files(self) -> dict[str, str]:
        from graphkiln.frontends.onnx import read_model

        if not os.path.isfile(self.source):
            return {}
        files = {self.source: "the model itself"}
        with suppress(GraphkilnError):  # it is no ONNX model, or the command will say what is wrong
            files |= dict.fromkeys(read_model(self.source).files.values(), "the model's external data")
        return files

    def compile(self) -> Program:
        if not self.is_saved:
            return graphkiln.compile(self.path, shapes=self.shapes, **self.options._asdict())
        if self.shape or self.options != type(self.options)(threads=self.threads):
            raise GraphkilnError(f"{self.name} is already compiled, so only --threads applies to it")
        return graphkiln.load(self.path, self.threads, recompile=self.recompile)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass parameter as options of the command itself."""
    own = inspect.signature(command, eval_str=True).parameters
    groups = {name: x.annotation for name, x in own.items() if hasattr(x.annotation, "__dataclass_fields__")}
    fields = {name: inspect.signature(group, eval_str=True).parameters for name, group in groups.items()}
    parameters = [x for name, x in own.items() if name not in groups]
    parameters += [x for group in fields.values() for x in group.values()]

    def call(**given: Any) -> None:
        made = {name: group(**{x: given.pop(x) for x in fields[name]}) for name, group in groups.items()}
        command(**made, **given)

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__annotations__ = {x.name: x.annotation for x in parameters}
    call.__signature__ = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in parameters])  # type: ignore[attr-defined]
    return call


def pairs(texts: Several, option: str) -> dict[str, str]:
    if malformed := [text for text in texts or () if "=" not in text]:
        raise InputError(f"{option} takes NAME=VALUE, not {malformed[0]!r}")
    return {name.strip(): value.strip() for name, value in (text.split("=", 1) for text in texts or ())}


def sizes(text: str) -> list[int]:
    if not re.fullmatch(r"[\[(]?([0-9x, ]|(?<![0-9])-1(?![0-9]))*[\])]?", text):
        raise InputError(f"a shape is sizes with commas between them, such as 1,16, not {text!r}")
    return [int(size) for size in re.findall(r"-?[0-9]+", text)]
