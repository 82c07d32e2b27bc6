"""A trial makes one mutant from a seed, and has graphkiln open and run it.

It passes if that succeeds or raises a `GraphkilnError`. Any other exception is a fault.
"""

import itertools
import json
import math
import os
import shutil
import struct
import warnings
import zlib
from contextlib import suppress
from functools import partial
from random import Random
from unittest import mock

import lz4.frame
import numpy as np
import onnx

import graphkiln
from graphkiln import GraphkilnError, vespa
from tests.fuzz.files import corpus
from tests.fuzz.files.model_mutations import mutate_model
from tests.fuzz.files.mutations import mutate_bytes, mutate_json, mutate_text
from tests.vespa_models import application

KINDS = {  # with how many trials in 100 are of each
    "model_structure": 50,
    "model_bytes": 14,
    "model_text": 6,
    "expression": 14,
    "profile": 7,
    "saved_bytes": 5,
    "saved_manifest": 2,
    "cache_file": 2,
}
_SHARE_ON_CPU = 0.08  # of the mutants that compile for `ref`
_SHARE_EXPORTED = 0.1  # of the models, to Vespa
_MAX_INPUT_ELEMENTS = 10_000
_HEADER = struct.Struct("<8sIIQQ")


def kind_of(seed):
    return Random(f"kind {seed}").choices(list(KINDS), KINDS.values())[0]


class Trials:
    """Writes only under `folder`. `enter` is told of each stage: "open", "run", "open on cpu"..."""

    def __init__(self, folder):
        self.folder, self.enter = folder, lambda stage: None
        (folder / "data").write_bytes(bytes(64))
        with self._own_cache():
            self._make_sound_files()

    def attempt(self, seed):
        """Gives the refusal, or None."""
        self.random = Random(seed)
        self.enter("mutate")
        try:
            with warnings.catch_warnings(action="ignore"), self._own_cache():
                getattr(self, kind_of(seed))()
        except GraphkilnError as refusal:
            return refusal
        return None

    def model_structure(self):
        model = mutate_model(self.random, self.random.choice(corpus.models()))
        self._try_model("model.onnx", model.SerializeToString())

    def model_bytes(self):
        self._try_model("model.onnx", mutate_bytes(self.random, self.random.choice(corpus.models())))

    def model_text(self):
        form = self.random.choice(["textproto", "json", "onnxtxt"])
        serializer = onnx.serialization.registry.get(form)
        models = map(onnx.ModelProto.FromString, self.random.sample(corpus.models(), 2))
        self._try_model(f"model.{form}", self._mutated(form, *map(serializer.serialize_proto, models)))

    def expression(self):
        first, second = self.random.sample(corpus.EXPRESSIONS, 2)
        text = self.random.choice([first, first, first.replace("(v", f"(({second})", 1)])
        text = mutate_text(self.random, text, first + second)
        features, name = dict(corpus.FEATURES), self.random.choice(list(corpus.FEATURES))
        if self.random.random() < 0.2:
            features[name] = mutate_text(self.random, features[name], " ".join(features.values()))
        self.enter("open")
        vespa.format(text)
        self._try(partial(vespa.compile, text, features, batch=self.random.choice([[], [name]])))

    def profile(self):
        files = corpus.application()
        name = self.random.choice([*files, "schemas/shop.sd", "schemas/shop/full.profile"])
        files[name] = self._mutated(name, files[name], (corpus.SCHEMA + corpus.PROFILE).encode())
        path = self._write_application("application", files)
        if name.endswith(".lz4") and self.random.random() < 0.5:
            packed = self.folder / "application" / name
            packed.write_bytes(mutate_bytes(self.random, packed.read_bytes()))
        self._try(partial(vespa.load, path, batch=self.random.choice([[], ["attribute(price)"]])))

    def saved_bytes(self):
        sound = self.random.choice(self._saved_files)
        if (contents := mutate_bytes(self.random, sound)) != sound:
            self._load(contents, recompile=None)
            raise AssertionError("a damaged file was accepted")

    def saved_manifest(self):
        """The header's checksum is put right, so that the reader goes on to what it covers."""
        sound = self.random.choice(self._saved_files)
        magic, version, _, start, _ = _HEADER.unpack_from(sound)
        body, manifest = sound[_HEADER.size : start], json.loads(sound[start:])
        if self.random.random() < 0.2:
            body = mutate_bytes(self.random, body).ljust(len(body))[: len(body)]
            text, recompile = sound[start:], False
        else:
            if recompile := self.random.random() < 0.7:
                manifest["options"]["target"] = "ref"
            text = mutate_json(self.random, json.dumps(manifest))
        header = _HEADER.pack(magic, version, zlib.crc32(body + text), start, len(text))
        self._run(self._load(header + body + text, recompile))

    def cache_file(self):
        """The answer must stay right. The code is compiled once, and handed out again at each miss."""
        shutil.rmtree(self.folder / "cache")
        shutil.copytree(self.folder / "sound cache", self.folder / "cache")
        victim = self.random.choice(sorted((self.folder / "cache").glob("*.[ef]*")))
        before, sound = victim.stat(), victim.read_bytes()
        victim.write_bytes(contents := self._mutated(victim.name, sound, b"data"))
        if contents[: self._artifact.weights.size] == sound[: self._artifact.weights.size]:
            os.utime(victim, ns=(before.st_atime_ns, before.st_mtime_ns))  # as when a disk decays
        self.enter("open")
        try:
            with mock.patch("graphkiln.targets.cpu.build_artifact", return_value=self._artifact):
                np.testing.assert_equal(self._run(graphkiln.compile(self._model_path)), self._answer)
        except GraphkilnError as error:
            raise AssertionError("a damaged cache caused an error") from error

    def _mutated(self, name, contents, donor):
        if name.endswith(".entry") or self.random.random() < 0.2:
            return mutate_bytes(self.random, contents)
        if name.endswith(".onnx"):
            return mutate_model(self.random, contents).SerializeToString()
        if name.endswith(("json", ".lz4", ".files")) and self.random.random() < 0.6:
            return mutate_json(self.random, contents)
        return mutate_text(self.random, contents.decode(), (contents + donor).decode()).encode()

    def _try_model(self, name, contents):
        (self.folder / name).write_bytes(contents)
        if self.random.random() < _SHARE_EXPORTED:
            self.enter("export")
            vespa.export(self.folder / name, self.folder / "export", overwrite=True)
        else:
            self._try(partial(graphkiln.compile, self.folder / name))

    def _try(self, compile):
        """What `ref` refuses only when it runs may go to `cpu` too, whose own checks must then refuse it."""
        self.enter("open")
        program = compile(target="ref")
        if self.random.random() < _SHARE_ON_CPU:
            self.enter("open on cpu")
            with suppress(GraphkilnError):
                self._run(compile(target="cpu"), "run on cpu")
        self._run(program)

    def _load(self, contents, recompile):
        path = self.folder / "mutant.kiln"
        path.unlink(missing_ok=True)  # an earlier program may still have it mapped
        path.write_bytes(contents)
        self.enter("open")
        return graphkiln.load(path, recompile=recompile)

    def _run(self, program, stage="run"):
        inputs = {name: example(spec) for name, spec in program.inputs.items()}
        self.enter(stage)
        return program.run(inputs)

    def _write_application(self, name, files):
        packed = {key: lz4.frame.compress(data) for key, data in files.items() if key.endswith(".lz4")}
        return application(self.folder / name, files | packed)

    def _make_sound_files(self):
        """A filled cache, and a `.kiln` file from each kind of source."""
        self._model_path = self.folder / "external.onnx"
        model = onnx.ModelProto.FromString(corpus.models()[0])
        onnx.save(model, self._model_path, save_as_external_data=True, location="weights", size_threshold=0)
        program = graphkiln.compile(self._model_path)
        self._artifact, self._answer = program._usual.artifact, self._run(program)
        shutil.copytree(self.folder / "cache", self.folder / "sound cache")
        self._saved_files = []
        for program in (
            graphkiln.compile(self._model_path, shapes={"x0": (2, None)}),
            vespa.compile(corpus.EXPRESSIONS[2], corpus.FEATURES, batch=["v"]),
            vespa.load(self._write_application("sound application", corpus.application())),
        ):
            program.save(self.folder / "sound.kiln")
            self._saved_files.append((self.folder / "sound.kiln").read_bytes())

    def _own_cache(self):
        return mock.patch.dict(os.environ, GRAPHKILN_CACHE=str(self.folder / "cache"))


def example(spec):
    """An input of ones and zeros, or None if it would be large."""
    shape = [2 if isinstance(size, str) else size for size in ((2,) if spec.shape is None else spec.shape)]
    if math.prod(max(size, 1) for size in shape) > _MAX_INPUT_ELEMENTS:
        return None
    choices = ["a", "b a"] if spec.dtype == object else [1.0, 0.0, 1.0]
    elements = list(itertools.islice(itertools.cycle(choices), math.prod(shape)))
    value = np.array(elements).astype(spec.dtype).reshape(shape)
    value = {1: value} if spec.kind.endswith("map") else value
    return [value, value] if "sequence" in spec.kind else value
