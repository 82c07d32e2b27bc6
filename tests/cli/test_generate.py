import json

import pytest

from graphkiln.cli import main
from tests import language_models as models

TEMPLATE = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w9{% endif %}"


def with_tokenizer(folder, template=None):
    vocabulary = {f"w{n}": n for n in range(models.WORDS)}
    description = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    settings = {"chat_template": template, "bos_token": {"content": "w1"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def printed(capsys, status, *words):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(["generate", *words, "-n", "4"])
    return capsys.readouterr()


@pytest.mark.parametrize(("flag", "prompt"), [("--chat", [1, 3, 4, 9]), ("--no-chat", [3, 4])])
def test_it_streams_text_and_reports_its_speed(tmp_path, capsys, flag, prompt):
    out, err = printed(capsys, 0, with_tokenizer(models.write_decoder(tmp_path), TEMPLATE), "w3 w4", flag)
    assert out.split() == [f"w{n}" for n in models.greedy(prompt, 4)]
    assert f"read {len(prompt)} tokens" in err
    assert "generated 4 at" in err


def test_text_goes_to_an_encoder(tmp_path, capsys):
    (models.write_encoder_decoder(tmp_path, False) / "config.json").write_text(
        '{"decoder_start_token_id": 5}'
    )
    out, _ = printed(capsys, 0, with_tokenizer(tmp_path), "w3 w4")
    assert out.split() == [f"w{n}" for n in models.greedy([5], 4, [3, 4])]


def test_a_missing_tokenizer_or_a_broken_template_is_named(tmp_path, capsys):
    assert "tokenizer.json" in printed(capsys, 1, str(models.write_decoder(tmp_path)), "w3").err
    assert "chat template" in printed(capsys, 1, with_tokenizer(tmp_path, "{% if %}"), "w3").err
