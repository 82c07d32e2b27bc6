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
from tests.onnx_models import parse
from tests.targets.gpu.harness import on_device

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
    for rows in (3, 1, 1, 1, 1, 1, 2, 1):
        addresses.add(text.step(rows))
        work.append(" ".join(sorted(cuda.work())))
    assert work == ["launch"] * 3 + ["capture replay", "replay", "replay", "launch", "replay"]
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
    text.step()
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


def test_state_that_is_given_as_an_array_comes_back_as_one():
    step = graphkiln.compile(parse(ATTENDING), target="gpu").with_feedback({"past": "present"})
    x = normal(1, 2, 1, 16)
    results = step({"x": x, "past": x, "mask": normal(2), "at": np.array([0])})
    assert isinstance(results["present"], np.ndarray)
    np.testing.assert_array_equal(results["present"], np.concatenate([x, x], 2))


def test_a_decoder_replays_one_graph_for_this_text_and_the_next(cuda, tmp_path):
    decoder = graphkiln.Decoder(models.write_decoder(tmp_path), target="gpu")
    for prompt in PROMPT, [*PROMPT[:2], 7, 7]:
        assert list(decoder.generate(prompt, max_new_tokens=5, stop=())) == greedy(prompt, 5)
    assert cuda.log.count("capture") == 1
    assert cuda.log.count("replay on first") == 2 + 4


def test_a_decoder_with_an_encoder(tmp_path):
    decoder = graphkiln.Decoder(models.write_encoder_decoder(tmp_path, True), target="gpu")
    tokens = decoder.generate(PROMPT, max_new_tokens=4, stop=(), inputs={"input_ids": [[2, 7]]})
    assert list(tokens) == greedy(PROMPT, 4, [2, 7])
