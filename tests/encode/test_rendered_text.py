"""Text that a template has rendered gets its special tokens, and text that mentions one does not."""

import json

import pytest
from support import X, one_pass, recipe_for, write_parquet
from tokenizer_support import GPT2, SMOL, tokenizer_file, transformers

import megatron_mmdata as mm

CHAT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
RENDERED = [CHAT, CHAT.strip(), f"\n{CHAT}", "Be kind." + CHAT, "<|im_start|>user\nHi", "<filename>a.py\nx = 1"]
RENDERED += ["Q: 1+1? A: 2 <|im_end|>", "It is done. <|im_end|>"]
MENTIONS = [
    "The token <|im_start|> opens a turn, and <|im_end|> closes it.",
    "<|im_start|> opens a turn, and <|im_end|> closes it.",
    "<|endoftext|>, which GPT-2 has, ends a text.",
    f"ChatML looks like this:\n{CHAT}That is all.",
    "GPT-2 ends each text with <|endoftext|>",
    "<html><b>No token at all</b></html>",
]


def rows_of(recipe):
    rows = one_pass(recipe)
    return sorted((row.input_ids[0].tolist(), row.labels[0].tolist()) for row in rows)


def ids_of(path, tokenizer, source=None, **keys):
    recipe = recipe_for(path, tokenizer, source, packing="none", pad="tight", seq_length=256, **keys)
    return [ids for ids, _ in rows_of(recipe)]


def test_each_text_is_judged_alone_on_every_path(tmp_path):
    theirs = transformers().AutoTokenizer.from_pretrained(SMOL)
    texts = [*RENDERED, *MENTIONS]
    expected = [[*theirs.encode(text, split_special_tokens=text in MENTIONS), 0] for text in texts]
    assert ids_of(write_parquet(tmp_path / "a.parquet", [None, *texts, ""]), SMOL, max_bad=1) == sorted(expected)
    # A record with no text sends its batch down the general path.
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in [*texts, 5]))
    assert ids_of(tmp_path / "a.jsonl", SMOL, max_bad=1) == sorted(expected)
    collator = mm.Collator(SMOL)
    assert [collator([text])["input_ids"][0].tolist() for text in texts] == expected
    as_letters = [[*theirs.encode(text, split_special_tokens=True), 0] for text in texts]
    assert ids_of(tmp_path / "a.jsonl", SMOL, {"special_strings": "text"}, max_bad=1) == sorted(as_letters)


@pytest.mark.parametrize("source", [{}, {"special_strings": "tokens"}])
def test_no_delimiter_is_doubled(tmp_path, source):
    [ids] = ids_of(write_parquet(tmp_path / "a.parquet", [CHAT]), SMOL, source, eos=True)
    assert ids.count(2) == 2 and ids[-2:] == [2, 198]
    [ids] = ids_of(write_parquet(tmp_path / "b.parquet", ["Q: 1+1? A: 2<|endoftext|>"]), GPT2, source)
    assert ids.count(50256) == 1 and ids[-2:] == [362, 50256]
    llama = tokenizer_file("llama", tmp_path)
    texts = ["<s>[INST] a [/INST] b </s>", "<s>[INST] a [/INST] b", "USER: a ASSISTANT: b</s>\n"]
    for ids in ids_of(write_parquet(tmp_path / "c.parquet", texts), llama, source, bos=True):
        assert (ids[0], ids.count(1), ids.count(2)) == (1, 1, 1)


def test_html_that_strikes_words_out_is_text(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["<s>$20</s> now $10", "It was <s>$20</s>."])
    assert all(1 not in ids and ids.count(2) == 1 for ids in ids_of(path, tokenizer_file("llama", tmp_path)))


@pytest.mark.parametrize("answer", ["Hello", "Hello<|im_end|>"])
def test_the_answer_to_a_rendered_prompt_ends_its_turn(tmp_path, answer):
    prompt = CHAT[: CHAT.index("Hello")]
    path = write_parquet(tmp_path / "a.parquet", prompt=[prompt], completion=[answer])
    [(ids, labels)] = rows_of(recipe_for(path, SMOL, pad="tight"))
    assert ids == transformers().AutoTokenizer.from_pretrained(SMOL).encode(CHAT.strip())
    assert [label for label in labels if label != X] == ids[-2:]
