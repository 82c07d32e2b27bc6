"""`InferenceSession`: a compiled `Program`, and the ways to run it."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import graphkiln
from graphkiln.compat.onnxruntime import _environment
from graphkiln.compat.onnxruntime._binding import IOBinding
from graphkiln.compat.onnxruntime._descriptions import Describer, ModelMetadata, NodeArg
from graphkiln.compat.onnxruntime._devices import PROVIDER, OrtMemoryInfo, warn_of_others
from graphkiln.compat.onnxruntime._options import (
    DATA_FOLDER_ENTRY,
    PRECISION_ENTRY,
    ModelChanges,
    RunOptions,
    SessionOptions,
    own_options,
)
from graphkiln.compat.onnxruntime._values import OrtValue
from graphkiln.compilation.sources import resolved
from graphkiln.errors import GraphkilnError, InputError, ModelError
from graphkiln.runtime.program import Program, Tensors
from graphkiln.runtime.stopping import checking

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from graphkiln.compat.onnxruntime._profiling import Trace


class InferenceSession:
    _trace: Trace | None = None

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise ModelError(f"a session takes a path or bytes, not a {type(path_or_bytes).__name__}")
        if sess_options and not hasattr(sess_options, "intra_op_num_threads"):
            raise GraphkilnError("the second argument is a SessionOptions; give `providers` by keyword")
        warn_of_others(providers)
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else resolved(os.fsdecode(path_or_bytes))
        self._options = own_options(sess_options)
        self._program = _compile(model, self._options)
        self._describe(model)
        if self._options.enable_profiling:
            from graphkiln.compat.onnxruntime import _profiling

            self._trace = _profiling.Trace(self._options.profile_file_prefix)
            self._write_trace = weakref.finalize(self, self._trace.write)

    def _describe(self, model: str | bytes) -> None:
        # Clients read these two, private as they are.
        self._model_path = None if isinstance(model, bytes) else model
        self._model_bytes = model if isinstance(model, bytes) else None
        self._describer = Describer(model if isinstance(model, bytes) else Path(model).absolute())
        self._scalars = [x for x, spec in self._program._inputs.items() if spec.shape == ()]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_describer" not in state:  # as the first release pickled it
            self._describe(os.fspath(state["_model"]))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        results = self._run(self._program.run, input_feed, run_options)
        try:
            return [results[name] for name in output_names or results]
        except (KeyError, TypeError):
            known = list(results)
            unknown = next(name for name in output_names or () if name not in known)
            raise InputError(f"unknown output {unknown!r}; give a list of names from {known}") from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, where `error` is "" on success."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:  # the caller is waiting, whatever went wrong
                results, message = [], str(error) or repr(error)
            try:
                callback(results, user_data, message)
            except Exception:  # nobody looks at the future
                sys.excepthook(*sys.exc_info())

        _workers(os.getpid()).submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._program is not self._program:
            raise InputError("this binding was made for another session, or not by io_binding()")
        self._run(iobinding._run, iobinding._inputs, run_options)

    def _run(self, run: Callable[[Tensors], Tensors], feed: Any, options: RunOptions | None) -> Tensors:
        if options:
            if not hasattr(options, "terminate"):
                raise InputError(f"run_options must be a RunOptions, not a {type(options).__name__}")
            check = partial(_stop_if_asked, options)
            check()
            with checking(check):
                results = self._run(run, feed, None)
            check()
            return results
        if isinstance(feed, dict):  # ONNX Runtime takes None as no input at all, whatever its name
            feed = {k: x._contents if type(x) is OrtValue else x for k, x in feed.items() if x is not None}
            for name in self._scalars:  # it also takes a scalar of any rank
                if isinstance(x := feed.get(name), np.ndarray) and x.ndim and x.size == 1:
                    feed[name] = x.reshape(())
        if trace := self._trace:
            with trace.recording(self._program, feed):
                return run(feed)
        return run(feed)

    def end_profiling(self) -> str:
        """Writes the trace and gives its path, or "" if there is none."""
        trace, self._trace = self._trace, None
        return (trace and self._write_trace()) or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._trace.start_ns if self._trace else 0

    def get_inputs(self) -> list[NodeArg]:
        return [self._describer.input(*entry) for entry in self._program.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [self._describer.output(*entry) for entry in self._program.outputs.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        needed, every = self._program.inputs, self._program._inputs
        return [self._describer.input(name, spec) for name, spec in every.items() if name not in needed]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._program.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._program.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return self._describer.metadata()

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        warn_of_others(providers)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""


def _compile(model: str | bytes, options: SessionOptions) -> Program:
    source: Any = model
    shapes, data_folder = None, options._entries.get(DATA_FOLDER_ENTRY, "")
    if data_folder or _environment.is_seeded or options._changes != ModelChanges():
        from graphkiln.compat.onnxruntime._changing import changed  # slow to import

        source, shapes = changed(model, options._changes, data_folder, _environment.is_seeded)
    threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
    precision = options._entries.get(PRECISION_ENTRY, "full")
    program = graphkiln.compile(source, "cpu", threads, shapes, precision=precision)
    if options.optimized_model_filepath:
        from graphkiln.compat.onnxruntime._changing import write_model

        write_model(source, Path(options.optimized_model_filepath))
    return program


def _stop_if_asked(options: RunOptions) -> None:
    if options.terminate:
        raise GraphkilnError("the run was stopped, since its RunOptions has the terminate flag set")


@cache
def _workers(process: int) -> Executor:
    """A child of `fork` needs its own, as it has none of its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(thread_name_prefix="graphkiln-run")
