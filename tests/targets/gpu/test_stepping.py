"""State that grows in place on the device, and the one graph that serves its steps."""

from itertools import pairwise

import numpy as np
import pytest

import graphkiln
from graphkiln.errors import InputError
from graphkiln.runtime import stream
from tests import language_models as models
from tests.graphs import assert_close, normal
from tests.language_models import greedy
from tests.onnx_models import model, node, parse, tensor
from tests.targets.gpu.harness import on_device, torch

ATTENDING = """(float[1, 2, t, 16] x, float[1, 2, p, 16] past, float[m] mask, int64[1] at)
    => (float[1, 2, 1, 16] y, float[1, 2, n, 16] present) {
    present = Concat<axis = 2>(past, x)
    mixed = Attention(x, present, present, mask)
    y = Gather<axis = 2>(mixed, at) }"""
PROMPT = [3, 1, 4, 1, 5]


class Text:
    """Steps a stream on the device, and holds it to `ref`."""

    def __init__(self, rows, program=None):
        self.program = program or graphkiln.compile(parse(ATTENDING), target="gpu")
        self.reference, self.past = graphkiln.compile(parse(ATTENDING), target="ref"), normal(1, 2, rows, 16)
        self.stream = self.program.with_feedback({"past": "present"})
        self.first = {"past": on_device(self.past)}

    def step(self, rows=1, at=0, extra=0):
        total = self.past.shape[2] + rows
        given = {"x": normal(1, 2, rows, 16, seed=total), "mask": normal(total + extra), "at": np.array([at])}
        results, self.first = self.stream(given | self.first), {}
        expected = self.reference.run(given | {"past": self.past})
        for name, value in expected.items():
            assert_close(results[name].cpu().numpy(), value)
        self.past = expected["present"]
        return results["present"].data_ptr()


def test_one_graph_serves_every_step_and_the_cache_stays_where_it_is(cuda):
    text, work, addresses = Text(0), [], set()
    for rows in (3, 1, 1, 1, 1, 1, 1, 2, 1):
        addresses.add(text.step(rows))
        work.append(" ".join(sorted(cuda.work())))
    assert work == ["launch"] * 4 + ["capture replay", "replay", "replay", "launch", "replay"]
    assert len(addresses) == 1


def test_a_full_cache_moves_to_twice_the_room(monkeypatch):
    monkeypatch.setattr(stream, "_LEAST_DEVICE_ROWS", 4)
    text = Text(1)
    addresses = [text.step() for _ in range(8)]
    assert [a != b for a, b in pairwise(addresses)].count(True) == 2


def test_programs_share_a_long_cache_whose_later_rows_are_not_yet_there(large_gpu, cuda):
    text = Text(300)
    for _ in range(4):
        text.step()
    assert cuda.log[-2] == "replay on first"
    assert "join_attention" in {source.name for source in cuda.sources}


def test_no_tiling_is_tried_on_rows_that_are_not_yet_there(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    timed = []
    monkeypatch.setattr("graphkiln.targets.gpu.device.Device.seconds", lambda *_: timed.append(1) or 1)
    text = Text(4, graphkiln.compile(parse(ATTENDING), target="gpu", tune=True))
    text.step()
    assert timed
    timed.clear()
    for _ in range(3):
        text.step()
    assert "replay" in cuda.work() and not timed


def test_streams_of_one_program_keep_apart():
    first = Text(2)
    second = Text(9, first.program)
    for _ in range(4):
        first.step()
        second.step()


@pytest.mark.parametrize(
    ("wrong", "message"), [({"at": 1}, "index 1 is out of range"), ({"extra": 9}, "Attention")]
)
def test_a_step_that_fails_leaves_the_state_as_it_was(wrong, message):
    text = Text(2)
    for _ in range(3):
        text.step()
    with pytest.raises(InputError, match=message):
        text.step(**wrong)
    text.step()


class GroupedText:
    """GroupQueryAttention reads the lengths of two sequences from data: the sums of a mask, or inputs."""

    def __init__(self, *, has_mask):
        inputs = {"x": tensor("f", [2, "n", 128])} | {
            x: tensor("f", [2, 2, "p", 16]) for x in ("keys", "values")
        }
        lengths = [
            node("ReduceSum", "mask one", "sums", keepdims=0),
            node("Sub", "sums unit", "last"),
            node("Shape", "mask", "width", start=1),
            node("Cast", "width", "total", to=6),
        ]
        inputs |= (
            {"mask": tensor("i", [2, "m"])}
            if has_mask
            else {"last": tensor("i", [2]), "total": tensor("i", [])}
        )
        operands, outputs = ["x", "", "", "keys", "values", "last", "total"], ["y", "new_keys", "new_values"]
        call = node(
            "GroupQueryAttention", operands, outputs, domain="com.microsoft", num_heads=4, kv_num_heads=2
        )
        proto = model(
            [*lengths * has_mask, call], inputs, outputs, {"one": np.array([1]), "unit": np.int32(1)}
        )
        self.names, self.reference = inputs.keys(), graphkiln.compile(proto, target="ref")
        feedback = {"keys": "new_keys", "values": "new_values"}
        self.stream = graphkiln.compile(proto, target="gpu").with_feedback(feedback)
        self.state = dict.fromkeys(feedback, normal(2, 2, 0, 16))
        self.first = {name: on_device(x) for name, x in self.state.items()}

    def step(self, rows=1, missing=0):
        """The second sequence is shorter than the cache by `missing`."""
        total = self.state["keys"].shape[2] + rows
        mask = np.int32(np.arange(total) < np.array([[total], [total - missing]]))
        known = {"mask": mask, "last": mask.sum(1, np.int32) - 1, "total": np.array(total, np.int32)}
        given = {name: known[name] for name in known & self.names} | {"x": normal(2, rows, 128, seed=total)}
        results, self.first = self.stream(given | self.first), {}
        expected = self.reference.run(given | self.state)
        for name, value in expected.items():
            assert_close(results[name].cpu().numpy(), value)
        self.state = {name: expected[f"new_{name}"] for name in self.state}
        return results["new_keys"]


@pytest.mark.parametrize("has_mask", [True, False])
def test_one_graph_serves_steps_whose_lengths_come_from_data(cuda, has_mask):
    text, work, addresses = GroupedText(has_mask=has_mask), [], set()
    for rows in (3, 1, 1, 1, 1, 1):
        addresses.add(text.step(rows).data_ptr())
        work.append(" ".join(sorted(cuda.work())))
    assert work == ["launch"] * 4 + ["capture replay", "replay"]
    assert len(addresses) == 1


@pytest.mark.parametrize("steps", [1, 5])
def test_a_sequence_that_falls_behind_its_cache_changes_no_earlier_result(steps):
    text = GroupedText(has_mask=True)
    earlier = [text.step(rows) for rows in (3, *[1] * steps)][-1]
    kept = earlier.clone()
    text.step(missing=2)
    text.step()
    assert earlier.equal(kept)


def test_a_step_whose_size_was_guessed_wrong_is_run_again(cuda):
    proto = parse("""(float[1, 16] x, float[p, 16] past, int64[1] end)
        => (float[a, b] y, float[n, 16] present) {
        present = Concat<axis = 0>(past, x)
        zero = Constant<value_ints = [0]>()
        y = Slice(present, zero, end, zero) }""")
    step = graphkiln.compile(proto, target="gpu").with_feedback({"past": "present"})
    rows, first, work = normal(12, 16), {"past": on_device(normal(0, 16))}, []
    for count, end in enumerate([1, 2, 3, 4, 2, 2, 2, 2, 8]):
        y, first = step({"x": rows[count : count + 1], "end": np.array([end])} | first)["y"], {}
        np.testing.assert_array_equal(y.numpy(), rows[:end])
        work.append(cuda.work())
    assert work[3] == work[7] == {"capture", "replay"}
    assert work[4] == work[8] == {"replay", "launch"}


def test_no_kernel_is_pointed_at_state_on_another_gpu(cuda):
    text = Text(2)
    text.program._usual._device.place = torch.device("cpu", 1)  # the stand-in's tensors are never there
    text.step()
    present = text.stream.state["past"]
    assert present.untyped_storage().nbytes() == present.nbytes


def test_a_stream_goes_on_after_memory_is_released(cuda):
    text = Text(2)
    addresses = {text.step() for _ in range(4)}
    text.program.release_memory()
    cuda.work()
    assert {text.step()} == addresses and cuda.work() == {"launch"}


def test_an_empty_result_leaves_state_on_the_device_as_it_was():
    proto = parse("""(float[b, 4] past, bool first) => (float[c, 4] present) {
        present = If(first) <
            then_branch = a () => (float[c, 4] z) { z = Neg(past) },
            else_branch = b () => (float[c, 4] z) { z = Constant<value = float[0, 4] {}>() }> }""")
    step, past = graphkiln.compile(proto, target="gpu").with_feedback({"past": "present"}), normal(1, 4)
    step({"past": on_device(past), "first": np.array(True)})
    step({"first": np.array(False)})
    np.testing.assert_array_equal(step({"first": np.array(True)})["present"].cpu().numpy(), past)


def test_state_that_is_given_as_an_array_comes_back_as_one():
    step = graphkiln.compile(parse(ATTENDING), target="gpu").with_feedback({"past": "present"})
    x = normal(1, 2, 1, 16)
    results = step({"x": x, "past": x, "mask": normal(2), "at": np.array([0])})
    assert isinstance(results["present"], np.ndarray)
    np.testing.assert_array_equal(results["present"], np.concatenate([x, x], 2))


def test_a_decoder_replays_one_graph_for_this_text_and_the_next(cuda, tmp_path):
    decoder = graphkiln.Decoder(models.write_decoder(tmp_path), target="gpu")
    for prompt in PROMPT, [*PROMPT[:2], 7, 7]:
        assert list(decoder.generate(prompt, max_new_tokens=6, stop=())) == greedy(prompt, 6)
    assert cuda.log.count("capture") == 1
    assert cuda.log.count("replay on first") == 2 + 5


def test_a_decoder_with_an_encoder(tmp_path):
    decoder = graphkiln.Decoder(models.write_encoder_decoder(tmp_path, True), target="gpu")
    tokens = decoder.generate(PROMPT, max_new_tokens=4, stop=(), inputs={"input_ids": [[2, 7]]})
    assert list(tokens) == greedy(PROMPT, 4, [2, 7])
