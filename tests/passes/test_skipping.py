import logging
import pickle

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln.cli import main
from graphkiln.cli.shared_options import ModelOptions
from graphkiln.errors import GraphkilnError, InputError
from graphkiln.frontends.onnx import read_model
from graphkiln.ir import check
from graphkiln.ir.interpreter import bind_sizes, run_node
from graphkiln.passes.skipping import with_zeroed_padding
from graphkiln.targets import cpu
from tests.encoders import WIDTH, WORDS, Encoder, feeds
from tests.onnx_models import assert_same, node, onnxruntime_outputs, onnxruntime_session, random, tensor

RIGHT = feeds("1110000", "1111111", "1000000")
AWKWARD = feeds("0001111", "1010010", "0000000", "0100000", "1111100")
NOT_FLAGS = feeds("1211000", "1100000")
LONG = feeds(*("1" * n + "0" * (530 - n) for n in (3, 530, 70, 300)))


def interpret(encoder, inputs, *, zeroed=False):
    """The prepared graph's result, and how many rows it computed: None if it packs none."""
    module = read_model(encoder.proto).lower()
    graph = cpu.prepare((with_zeroed_padding(module) if zeroed else module).graph)
    check(graph)
    values, sizes = {x: inputs[x.name] for x in graph.inputs}, {}
    bind_sizes(graph.binds, graph.inputs, list(values.values()), sizes)
    for step in graph.nodes:
        values.update(zip(step.outputs, run_node(step, [values[x] for x in step.inputs], sizes), strict=True))
    return values[graph.outputs[0]], next((n for symbol, n in sizes.items() if symbol.name == "rows"), None)


def cases(*rows):
    return pytest.mark.parametrize("options", rows, ids=lambda row: "-".join(map(str, row.values())))


@cases(
    {"masking": "additive"},
    {"penalty": -1e4},
    {"penalty": -1e9, "head": "mean"},
    {"masking": "filled", "penalty": -np.inf},
    {"masking": "filled", "head": "highest"},
    {"masking": "both_ways", "head": "mean"},
    {"masking": "causal", "head": "last_live"},
    {"masking": "relative"},
    {"masking": "disentangled"},
    {"masking": "disentangled", "head": "mean"},
    {"head": "summed"},
    {"head": "contracted"},
    {"head": "leading"},
    {"layer": "flat", "head": "mean"},
    {"layer": "contrib"},
    {"product": "byte_weights"},
)
def test_only_live_rows_are_computed(options):
    encoder = Encoder(**options)
    result, rows = interpret(encoder, RIGHT)
    assert rows == RIGHT["mask"].sum()
    assert_same([result], onnxruntime_outputs(encoder.proto, RIGHT), atol=1e-4)
    for inputs in (AWKWARD, NOT_FLAGS):
        (plain,) = graphkiln.compile(encoder.proto, "ref").run(inputs).values()
        assert_same(interpret(encoder, inputs)[0], plain, atol=2e-3)  # -10000 leaves a score few digits


def test_holes_are_skipped_and_read_positions_are_not():
    assert interpret(Encoder(head="mean"), feeds("0011", "1001"))[1] == 4
    assert interpret(Encoder(head="first"), feeds("0011", "1001"))[1] == 5
    assert interpret(Encoder(head="final"), feeds("1100", "0000"))[1] == 3 + 4


@cases(
    {"head": "tokens"},
    {"head": "unmasked_mean"},
    {"masking": "unmasked"},
    {"penalty": -20.0},
    {"penalty": -1e4, "gain": 30},  # scores can make up for the mask
    {"product": "dynamic_bytes"},  # padding widens the range
    {"masking": "disentangled", "penalty": -1e4},  # nothing bounds the bias
)
def test_padding_that_may_matter_is_computed(options):
    assert interpret(Encoder(**options), RIGHT)[1] is None


@cases(
    {"head": "first"},
    {"masking": "filled", "penalty": -np.inf, "head": "mean"},
    {"masking": "relative", "head": "last_live"},
    {"masking": "both_ways", "layer": "flat", "head": "final"},
    {"masking": "disentangled"},
)
def test_native_code_takes_any_mask_without_a_variant(options, caplog):
    proto = Encoder(**options).proto
    program, session = graphkiln.compile(proto), onnxruntime_session(proto)
    assert not program.fallbacks
    with caplog.at_level(logging.INFO, "graphkiln"):
        for inputs in (RIGHT, AWKWARD, NOT_FLAGS, LONG, feeds("1"), feeds("0", "1"), feeds("1" * 40)):
            assert_same([program.run(inputs)["y"]], session.run(None, inputs), atol=1e-4)
    assert not caplog.records
    assert program.run({name: x[:0] for name, x in RIGHT.items()})["y"].size == 0
    with pytest.raises(InputError, match=f"index {WORDS} is out of range"):
        program.run(RIGHT | {"ids": np.where(RIGHT["mask"], 0, WORDS)})


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("head", ["first", "final", "mean"])
def test_a_bias_may_come_from_other_rows(axis, head):
    class Mirrored(Encoder):
        def before_bias(self, x):
            return self.op("Slice", x, [-1], [-(2**62)], [axis], [-1])

    encoder = Mirrored("disentangled", head)
    assert_same([interpret(encoder, RIGHT)[0]], onnxruntime_outputs(encoder.proto, RIGHT), atol=1e-4)


@pytest.mark.parametrize("batch", [1, 16])
def test_fixed_sizes_may_equal_the_width(batch):
    length = 16 if batch > 1 else 20
    inputs = feeds(*(("1" * (n + 1)).ljust(length, "0") for n in range(batch)))
    encoder = Encoder(shape=[batch, length])
    expected = onnxruntime_outputs(encoder.proto, inputs)
    assert interpret(encoder, inputs)[1] == inputs["mask"].sum()
    assert_same([graphkiln.compile(encoder.proto, skip_padding=True).run(inputs)["y"]], expected, atol=1e-4)


def test_the_rows_may_come_out_of_a_container():
    encoder, inputs = Encoder(shape=[3, 7]), RIGHT | {"maybe": random(3, 7, WIDTH)}
    lookup = next(step for step in encoder.proto.graph.node if step.input[1:] == ["ids"])
    lookup.CopyFrom(node("OptionalGetElement", "maybe", lookup.output))
    declared = onnx.helper.make_optional_type_proto(tensor("f", [3, 7, WIDTH]))
    encoder.proto.graph.input.add(name="maybe", type=declared)
    result, rows = interpret(encoder, inputs)
    assert rows == RIGHT["mask"].sum()
    assert_same([result], onnxruntime_outputs(encoder.proto, inputs), atol=1e-4)


def zeroed(proto, inputs):
    return onnxruntime_outputs(proto, inputs)[0] * (inputs["mask"] != 0)[..., None].astype(np.float32)


def test_skip_padding_gives_zeros(target):
    proto = Encoder(head="tokens").proto
    program = graphkiln.compile(proto, target, skip_padding=True)
    for inputs in (RIGHT, AWKWARD):
        assert_same(program.run(inputs)["y"], zeroed(proto, inputs), atol=1e-4)


@cases({"masking": "relative"}, {"masking": "causal"}, {"layer": "contrib"}, {"shape": [3, 7]})
def test_zeroed_rows_are_skipped(options):
    encoder = Encoder(head="tokens", **options)
    result, rows = interpret(encoder, RIGHT, zeroed=True)
    assert rows == RIGHT["mask"].sum()
    assert_same(result, zeroed(encoder.proto, RIGHT), atol=1e-4)


def test_rows_that_cannot_be_skipped_are_zeroed_too():
    encoder = Encoder(head="tokens", product="dynamic_bytes")
    plain, _ = interpret(encoder, RIGHT)
    assert_same(interpret(encoder, RIGHT, zeroed=True)[0], np.where(RIGHT["mask"][..., None], plain, 0))


def test_skip_padding_needs_a_mask(target):
    with pytest.raises(GraphkilnError, match="skip_padding needs an attention mask"):
        graphkiln.compile(Encoder("unmasked", "tokens").proto, target, skip_padding=True)


def test_the_command_line_zeroes_padding(tmp_path):
    path, proto = tmp_path / "model.onnx", Encoder(head="tokens").proto
    onnx.save(proto, path)
    options = ModelOptions(str(path), target="ref", skip_padding=True)
    assert_same(options.compile().run(RIGHT)["y"], zeroed(proto, RIGHT), atol=1e-4)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["verify", str(path), "--target", "ref", "--against", "ref", "--skip-padding"])


def test_skip_padding_is_cached_apart_and_saved(tmp_path):
    proto = Encoder(head="tokens").proto
    program = graphkiln.compile(proto.SerializeToString(), skip_padding=True)
    assert graphkiln.compile(proto.SerializeToString()).run(RIGHT)["y"].all()
    program.save(tmp_path / "model.kiln")
    for copy in (
        graphkiln.load(tmp_path / "model.kiln", recompile=True),
        pickle.loads(pickle.dumps(program)),
    ):
        assert_same(copy.run(RIGHT)["y"], zeroed(proto, RIGHT), atol=1e-4)
