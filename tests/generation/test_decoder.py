import json
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln import Decoder, InputError, ModelError
from graphkiln.generation.sampling import Sampler
from graphkiln.generation.steps import Step
from tests import language_models as models
from tests.language_models import CONTEXT, WORDS, greedy
from tests.onnx_models import graph, node, parse, tensor

PROMPT = [3, 1, 4, 1, 5]
END = greedy(PROMPT, 3)[-1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.write_decoder(tmp_path_factory.mktemp("decoder"), eos_token_id=END)


@pytest.fixture(scope="module")
def decoder(folder):
    return Decoder(folder)


def generated(decoder, prompt, count=6, **options):
    return list(decoder.generate(prompt, max_new_tokens=count, **{"stop": ()} | options))


def lengths_read(decoder, prompt, count, **model):
    with mock.patch.object(Step, "inputs", autospec=True, side_effect=Step.inputs) as spy:
        assert generated(decoder, prompt, count) == greedy(prompt, count, **model)
    return [len(call.args[1]) for call in spy.call_args_list]


def test_it_gives_the_greedy_tokens_up_to_a_stop(decoder):
    expected = greedy(PROMPT, 12)
    assert generated(decoder, np.array([PROMPT]), 12) == expected
    assert generated(decoder, PROMPT, 12, stop=None) == expected[: expected.index(END) + 1]
    assert generated(decoder, PROMPT, 12, stop=expected[0]) == expected[:1]
    assert generated(decoder, PROMPT, 0) == []


def test_a_long_prompt_is_read_in_pieces_and_ends_with_the_context(decoder):
    prompt = np.random.default_rng(0).integers(WORDS, size=CONTEXT - 2).tolist()
    assert lengths_read(decoder, prompt, 2) == [512, 86, 1]
    assert generated(decoder, prompt, 9) == greedy(prompt, 3)


def test_what_a_prompt_shares_with_the_last_text_is_not_read_again(decoder):
    text = PROMPT + generated(decoder, PROMPT, 3)
    assert lengths_read(decoder, [*text, 7, 8], 2) == [3, 1]
    assert lengths_read(decoder, [*PROMPT[:3], 9], 1) == [1]
    assert lengths_read(decoder, PROMPT[:3], 1) == [1]


def test_a_recurrent_state_is_reused_only_by_a_continuation(tmp_path):
    decoder = Decoder(models.write_recurrent_decoder(tmp_path))
    assert lengths_read(decoder, PROMPT, 1, recurrent=True) == [5]
    assert lengths_read(decoder, [*PROMPT, 2, 6], 2, recurrent=True) == [2, 1]
    assert lengths_read(decoder, PROMPT, 2, recurrent=True) == [5, 1]


def test_generators_run_side_by_side(decoder):
    prompts = PROMPT, [*PROMPT[:4], 0], [2]
    together = zip(*(decoder.generate(x, max_new_tokens=5, stop=()) for x in prompts), strict=True)
    assert np.transpose(list(together)).tolist() == [greedy(x, 5) for x in prompts]


def test_only_the_last_row_of_logits_is_computed(decoder):
    step = decoder._later
    profile = step.program.profile(step.inputs([1] * 200, 0) | decoder._empty, 1)
    assert sum(kernel.operations for kernel in profile.kernels) < 2 * 200 * models.WIDTH * WORDS


@pytest.mark.parametrize("merged", [True, False])
def test_an_encoder_takes_its_own_inputs(tmp_path, merged):
    decoder = Decoder(models.write_encoder_decoder(tmp_path, merged))
    for source in [2, 7], [9]:
        assert generated(decoder, PROMPT, inputs={"input_ids": [source]}) == greedy(PROMPT, 6, source)
    with pytest.raises(InputError, match=r"has an encoder.*input_ids"):
        generated(decoder, PROMPT)
    with pytest.raises(InputError, match="'input_ids' must be"):
        generated(decoder, PROMPT, inputs={"input_ids": [[1], [2, 3]]})
    (tmp_path / "encoder_model.onnx").unlink()
    with pytest.raises(ModelError, match="no encoder is beside it"):
        Decoder(tmp_path)


def test_an_encoder_may_give_the_keys_that_the_decoder_attends_to(tmp_path):
    nodes = [
        node("Gather", "words input_ids", "hidden"),
        node("ReduceSum", "hidden one", "present_key_cross_0"),
    ]
    ids, cross = (
        {"input_ids": models.TOKENS["input_ids"]},
        {"past_key_cross_0": tensor("f", [1, 1, models.WIDTH])},
    )
    models.save(tmp_path / "encoder_model.onnx", nodes, ids, ["hidden", "present_key_cross_0"])
    nodes = models.layer(models.PAST, extra="past_key_cross_0")
    models.save(tmp_path / "model.onnx", nodes, models.TOKENS | models.CACHE | cross, models.OUTPUTS)
    assert generated(Decoder(tmp_path), PROMPT, inputs={"input_ids": [[2, 7]]}) == greedy(PROMPT, 6, [2, 7])


def write_with_mask(folder, before, layer):
    inputs = models.TOKENS | models.CACHE | {"attention_mask": tensor(np.int64, ["batch", "total"])}
    models.save(folder / "model.onnx", [*before, *layer], inputs, models.OUTPUTS)
    return folder


def test_the_text_is_read_again_when_its_length_changes_the_tables(tmp_path):
    def table(name, value):
        return graph([node("Constant", [], name, value=value)], {}, [name])

    places = models.WEIGHTS["places"]
    before = [
        node("Size", "attention_mask", "length"),
        node("Constant", [], "limit", value=np.array(8)),
        node("Greater", "length limit", "is_long"),
        node(
            "If",
            "is_long",
            "table",
            then_branch=table("long", places),
            else_branch=table("short", -places[:8]),
        ),
    ]
    layer = models.layer(models.PAST)
    layer[1].input[0] = "table"
    decoder = Decoder(write_with_mask(tmp_path, before, layer))
    tokens = generated(decoder, PROMPT, 16)
    assert tokens[4:] == greedy(PROMPT + tokens[:4], 12)
    assert generated(decoder, PROMPT, 16) == tokens


def test_a_model_that_takes_several_tokens_only_at_the_start_reads_them_all_at_once(tmp_path):
    layer = models.layer(models.PAST, extra="nothing")
    before = [
        node("Mul", "input_ids attention_mask", "both"),
        node("ReduceMin", "both", "least"),
        node("Less", "least least", "never"),
        node("CastLike", "never half", "nothing"),
    ]
    decoder = Decoder(write_with_mask(tmp_path, before, layer))
    assert generated(decoder, PROMPT) == greedy(PROMPT, 6)
    assert lengths_read(decoder, [*PROMPT, 9, 9, 9], 2)[-2:] == [8, 1]


def test_a_second_process_compiles_nothing(folder):
    Decoder(folder)
    code = f"""import sys, graphkiln
tokens = graphkiln.Decoder(sys.argv[1]).generate({PROMPT}, max_new_tokens=1)
print(*tokens, {{"onnx", "llvmlite"}} & {{*sys.modules}})"""
    printed = subprocess.check_output([sys.executable, "-c", code, folder / "model.onnx"], text=True)
    assert printed.split() == [str(greedy(PROMPT, 1)[0]), "set()"]
    assert len(graphkiln.compile(folder / "model.onnx").outputs["logits"].shape) == 3


def test_suppressed_tokens_are_never_picked(tmp_path):
    settings = {"suppress_tokens": list(range(2, WORDS)), "begin_suppress_tokens": [0]}
    (models.write_decoder(tmp_path) / "generation_config.json").write_text(json.dumps(settings), "utf-8-sig")
    tokens = generated(Decoder(tmp_path), PROMPT, 20, temperature=50, seed=0)
    assert (tokens[0], set(tokens)) == (1, {0, 1})


def test_a_seed_repeats_a_sample(decoder):
    first, again, other = (generated(decoder, PROMPT, 20, temperature=9, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((1, None, None), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, None), np.array([1, 16, 4, 9]) / 30),
        ((1, 2, None), [0, 4 / 7, 0, 3 / 7]),
        ((1, 9, 0.8), [0, 4 / 9, 2 / 9, 3 / 9]),
        ((1, 3, 0.42), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_probabilities(options, expected):
    pick, logits = Sampler(*options, 0), np.log([0.1, 0.4, 0.2, 0.3])
    shares = np.bincount([pick(logits) for _ in range(2000)], minlength=4) / 2000
    np.testing.assert_allclose(shares, expected, rtol=0.25)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([1, WORDS], {}, "id 23 is out of range"),
        ([-1], {}, "id -1 is out of range"),
        ([1] * (CONTEXT + 1), {}, "601 tokens is past the model's context of 600"),
        ("text", {}, "integer token ids"),
        ([[1], [2]], {}, "one sequence"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"inputs": {"x": 1}}, "has none"),
        ([1], {"inputs": np.ones(3)}, "must be a dict"),
    ],
)
def test_bad_arguments_are_refused_at_once(decoder, prompt, options, message):
    with pytest.raises(InputError, match=message):
        decoder.generate(prompt, **{"max_new_tokens": 1} | options)


def test_a_context_that_is_not_stated_is_still_named(tmp_path):
    (models.write_decoder(tmp_path) / "config.json").unlink()
    with pytest.raises(InputError, match="past the model's context"):
        generated(Decoder(tmp_path), [1] * (CONTEXT + 1))
    (tmp_path / "config.json").write_text(json.dumps({"max_seq_len": 6}))
    assert generated(Decoder(tmp_path), PROMPT) == greedy(PROMPT, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", "not a decoder: it has no input 'input_ids'"),
        (
            "(int64[b, n] input_ids) => (int64[b, n] logits) { logits = Neg(input_ids) }",
            "not a decoder with a",
        ),
        (None, "no decoder under a usual name"),
    ],
)
def test_a_model_that_is_no_decoder_is_refused(tmp_path, text, message):
    if text:
        onnx.save(parse(text), tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=message):
        Decoder(tmp_path)
