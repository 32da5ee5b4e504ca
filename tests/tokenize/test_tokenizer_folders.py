"""Chats have the ids of Transformers' loading of a tokenizer's whole folder."""

import json
import os
import random

import numpy as np
import pytest
from chat_support import THOROUGH, TOOLS, encoder_for, small_tokenizer, turns_from
from support import one_pass, recipe_for
from tokenizer_support import RULES, needs_version_0, transformers

import megatron_mmdata as mm
from megatron_mmdata.tokenize import engines
from megatron_mmdata.tokenize.base import UNTRAINED, Alignment
from megatron_mmdata.tokenize.load import load_tokenizer

TEMPLATE = (
    "{{ bos_token }}{{ boi_token }}{% for m in messages %}<turn>{{ m.role }} <note> "
    "{% if m.role == 'user' %}{{ m.content }} <end>{% else %}{% generation %}{{ m.content }} <end>{% endgeneration %}"
    "{% endif %}{% endfor %}{{ eos_token }}"
)
MESSAGES = [{"role": "user", "content": "Why <note>?"}, {"role": "assistant", "content": "So."}]
NAMED = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}


def listed(*tokens):
    return {"added_tokens_decoder": {str(number): token for number, token in enumerate(tokens, 3000)}}


FOLDERS = {
    "added_tokens_decoder": {
        "tokenizer_config.json": NAMED
        | listed({"content": "<turn>", "special": True}, {"content": "<note>"}, {"content": "<end>", "lstrip": True})
    },
    "other flags": {
        "tokenizer_config.json": NAMED
        | {"added_tokens_decoder": {"1": {"content": "<|im_start|>", "special": True, "rstrip": True}}}
        | {"chat_template": "<|im_start|>  " + TEMPLATE}
    },
    "named only": {
        "tokenizer_config.json": NAMED
        | {"additional_special_tokens": ["<turn>"], "boi_token": "<boi>", "eos_token": "<end>", "bos_token": "<go>"}
    },
    "extra_special_tokens": {"tokenizer_config.json": NAMED | {"extra_special_tokens": {"boi_token": "<turn>"}}},
    "added_tokens.json": {
        "tokenizer_config.json": NAMED | {"additional_special_tokens": ["<end>"]},
        "added_tokens.json": {"<end>": 3001, "<note>": 3000},
    },
    "special_tokens_map.json": {
        "tokenizer_config.json": NAMED | {"bos_token": "<|endoftext|>"},
        "special_tokens_map.json": {"bos_token": "<go>", "eos_token": {"content": "<end>", "lstrip": True}},
    },
    "an ignored map": {"tokenizer_config.json": NAMED | listed(), "special_tokens_map.json": {"bos_token": "<go>"}},
    "template files": {
        "tokenizer_config.json": NAMED,
        "chat_template.jinja": "file " + TEMPLATE,
        "additional_chat_templates/tool_use.jinja": "{{ tools | tojson }}" + TEMPLATE,
    },
    "listed templates": {
        "tokenizer_config.json": NAMED
        | {
            "chat_template": [
                {"name": "tool_use", "template": "{{ tools | tojson }}" + TEMPLATE},
                {"name": "default", "template": TEMPLATE},
            ]
        }
    },
}


def write(folder, files):
    for name, content in {"tokenizer.json": small_tokenizer(), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def first_row(folder, record):
    if not (path := folder.parent / "a.jsonl").exists():
        path.write_text(json.dumps(record))
    [row] = one_pass(recipe_for(path, str(folder), {"unused_fields": "ignore"}, pad="tight", seq_length=1024))
    return row


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("kind", FOLDERS)
def test_ids_and_labels_are_those_of_auto_tokenizer(tmp_path, kind, tools):
    theirs = transformers().AutoTokenizer.from_pretrained(folder := write(tmp_path / "model", FOLDERS[kind]))
    expected = theirs.apply_chat_template(MESSAGES, tools=tools, return_assistant_tokens_mask=True)
    row = first_row(folder, {"messages": MESSAGES, "tools": tools})
    assert row.input_ids[0].tolist() == expected["input_ids"]
    assert (row.labels[0, :-1] >= 0).tolist() == list(map(bool, expected["assistant_masks"][1:]))


def test_plain_text_has_the_added_tokens_too(tmp_path):
    theirs = transformers().AutoTokenizer.from_pretrained(folder := write(tmp_path / "m", FOLDERS["added_tokens.json"]))
    assert first_row(folder, {"text": "a <note>"}).input_ids[0].tolist() == theirs.encode("a <note><|endoftext|>")


def test_a_changed_template_for_tools_is_noticed(tmp_path):
    folder, record = write(tmp_path / "model", FOLDERS["template files"]), {"messages": MESSAGES, "tools": TOOLS}
    before = first_row(folder, record).input_ids.shape[1]
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0] | tojson }}" + TEMPLATE)
    assert first_row(folder, record).input_ids.shape[1] < before


def test_damaged_added_tokens_are_refused(tmp_path):
    folder = write(tmp_path / "model", {"tokenizer_config.json": {"added_tokens_decoder": {"x": 1}}})
    with pytest.raises(mm.RecipeError, match=r"added or special tokens.*save_pretrained"):
        first_row(folder, {"text": "a"})


def test_think_tags_in_an_answer_are_tokens_even_if_special(tmp_path):
    settings = NAMED | {"additional_special_tokens": ["<think>", "</think>", "<end>"]}
    theirs = transformers().AutoTokenizer.from_pretrained(
        folder := write(tmp_path, {"tokenizer_config.json": settings})
    )
    messages, encoder = [MESSAGES[0], {"role": "assistant", "content": "<think>Hm.</think>So."}], encoder_for(folder)
    [tokens] = encoder.encode([encoder.render(turns_from(messages), None)])
    assert (tokens & ~np.uint32(UNTRAINED)).tolist() == theirs.apply_chat_template(messages, return_dict=False)


PIECES = [
    *"aZs'.,/<>_1  \n\r\t\x1f\x04é中😀\xa0",
    "the",
    "'ll",
    "'S",
    "123",
    "  ",
    "e\u0301",
    "<|im_end|>",
    "<note>",
    "Ab",
]


@needs_version_0
@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
@pytest.mark.parametrize("rules", ["GPT-2", "SmolLM", "Llama 3 and GLM", "Qwen3.5", "DeepSeek-V3", "GPT-4o"])
def test_the_lengths_of_tokens_give_the_offsets_of_the_library(tmp_path, monkeypatch, rules, normalizer):
    """The tokenizer is trained on these texts, so a cut in the wrong place shows."""
    import tokenizers

    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) for _ in range(20_000 if THOROUGH else 1500)]
    settings = {"version": "1.0", "model": {"type": "BPE", "vocab": {}, "merges": []}, "normalizer": normalizer}
    settings["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": RULES[rules]}
    theirs = tokenizers.Tokenizer.from_str(json.dumps(settings))
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3000, special_tokens=["<|im_end|>"], show_progress=False)
    theirs.train_from_iterator([text.replace("\x04", "") for text in texts], trainer)  # some vocabularies lack a byte
    theirs.add_tokens(["<note>"])
    write(tmp_path, {"tokenizer.json": theirs.to_str(), "tokenizer_config.json": {"eos_token": "<|im_end|>"}})
    tokenizer = load_tokenizer(recipe_for(tmp_path, str(tmp_path)).index_spec())

    monkeypatch.setattr(engines, "MAX_ALIGNED_CHARACTERS", 0)  # A text that would need offsets is refused.
    matching, taken = tokenizer.for_indexing().matching_special(), 0
    aligned = [*matching.align(texts[:700]), *matching.align(texts[700:])]
    for text, found, expected in zip(texts, aligned, theirs.encode_batch(texts), strict=True):
        if isinstance(found, Alignment):
            start, end = sorted(rng.sample(range(-2, len(text) + 3), 2))
            assert found.ids.tolist() == expected.ids, text
            assert found.mask([(start, end)]).tolist() == [a < end and b > start for a, b in expected.offsets], text
            special = [(n, *expected.offsets[n]) for n, token in enumerate(expected.tokens) if token == "<|im_end|>"]
            assert [(token.index, token.start, token.end) for token in found.special_tokens()] == special, text
            taken += 1
    assert taken > len(texts) / 3


def test_a_tokenizers_file_is_loaded_again_only_if_it_was_saved_again(tmp_path, monkeypatch):
    path = tmp_path / "words.json"
    path.write_text(small_tokenizer())
    spec = recipe_for(tmp_path / "a.parquet", str(path)).index_spec()
    first = load_tokenizer(spec)
    stat = os.stat

    def stat_after_a_read(file, **options):
        found = stat(file, **options)
        later = (*found[:7], found[7] + 5, *found[8:])
        return os.stat_result(later, {"st_ctime_ns": found.st_ctime_ns, "st_mtime_ns": found.st_mtime_ns})

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat_after_a_read)
        assert load_tokenizer(spec) is first
    changed_at = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed_at:
        path.write_text(small_tokenizer())
    assert load_tokenizer(spec) is not first
