"""A bare tokenizer.model gives the ids of the `sentencepiece` library, with the fast engine and without it."""

import base64
import json
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor
from support import documents_of, recipe_for, write_parquet
from tokenizer_support import PIECES, T5, odd_texts, trained_sentencepiece

import megatron_mmdata as mm
from megatron_mmdata.tokenize import fast
from megatron_mmdata.tokenize.base import as_array
from megatron_mmdata.tokenize.load import load_tokenizer

TIMES = 20 if os.environ.get("MMDATA_THOROUGH") else 1
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
SYMBOLS = {"user_defined_symbols": ["\n", "\n\n", "<b>", "▁▁▁", "in"], "control_symbols": ["[INST]", "<mask>"]}


def load(path):
    return load_tokenizer(recipe_for("unread", str(path)).index_spec())


def assert_same_ids(path, texts, slow_because=None):
    tokenizer = load(path)
    indexing = tokenizer.for_indexing()
    notice = tokenizer.slow_path(fast.WORTH_LOADING_BYTES)
    assert slow_because in notice if slow_because else notice is None
    expected = SentencePieceProcessor(model_file=str(path)).encode(texts, num_threads=1)
    for each in (tokenizer, indexing):
        ids, counts = each.encode(as_array(texts))
        for text, ours, theirs in zip(texts, np.split(ids, counts.cumsum()[:-1]), expected, strict=True):
            assert ours.tolist() == theirs, ascii(text[:300])


def odd():
    pieces = [*PIECES, "<b>", "[INST]", "<unk>", "<0x41>", "[REFERENCE_DOC_1]", " token", "izer", "==", "--"]
    return odd_texts(300 * TIMES, pieces) + [piece * count for piece in " -=\n▁a" for count in range(1, 140, 3)]


@pytest.mark.parametrize(
    ("options", "slow_because"),
    [
        (LIKE_LLAMA, None),
        (LIKE_LLAMA | SYMBOLS, None),
        (LIKE_LLAMA | {"add_dummy_prefix": False, "split_by_whitespace": False, "byte_fallback": False}, None),
        (LIKE_LLAMA | {"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix"),
        (LIKE_LLAMA | {"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"model_type": "bpe"}, "nmt_nfkc"),
        ({"model_type": "unigram", "vocab_size": 300} | SYMBOLS, "Unigram"),
    ],
)
def test_models_of_many_kinds(tmp_path, options, slow_because):
    assert_same_ids(trained_sentencepiece(tmp_path, **options), odd(), slow_because)


@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_mistrals_models(real_data, name):
    if not os.environ.get("MISTRAL_COMMON"):
        pytest.skip("MISTRAL_COMMON is not set")
    pages = [json.loads(line)["text"] for line in (real_data / "c4.jsonl").read_bytes().splitlines()[: 20 * TIMES]]
    assert_same_ids(Path(os.environ["MISTRAL_COMMON"], "mistral_common/data", name), odd() + pages)


def test_t5s_model():
    path = hf_hub_download(T5, "spiece.model")
    assert_same_ids(path, odd()[:100], "Unigram")
    vocabulary = load(path).vocabulary
    assert (vocabulary.size, vocabulary.pad_id, vocabulary.eod_id, vocabulary.unknown_id) == (32_000, 0, 1, 2)
    assert load(path).bos_id() is None


def test_a_folder_with_only_the_file_gives_documents_as_megatron_prepares_them(tmp_path):
    (tmp_path / "model").mkdir()
    library = SentencePieceProcessor(model_file=str(trained_sentencepiece(tmp_path / "model", **LIKE_LLAMA)))
    text = " A text that has </s> in it."
    data = write_parquet(tmp_path / "a.parquet", [text])
    for bos, head in ((None, []), (True, [library.bos_id()])):
        recipe = recipe_for(data, str(tmp_path / "model"), bos=bos)
        assert documents_of(recipe, "train") == [[*head, *library.encode(text), library.eos_id()]]
    tokenizer = load(tmp_path / "model")
    assert tokenizer.vocabulary.pad_id == library.eos_id()
    assert tokenizer.decode([library.bos_id(), *library.encode(text), library.eos_id()]) == f"<s>{text}</s>"


@pytest.mark.parametrize("options", [LIKE_LLAMA, {"model_type": "unigram", "vocab_size": 300}])
def test_a_chat_has_control_pieces_as_tokens_and_trains_on_the_answer(tmp_path, options):
    path = trained_sentencepiece(tmp_path, **options, control_symbols=["[INST]", "[/INST]"])
    library = SentencePieceProcessor(model_file=str(path))
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    turns = [{"role": "user", "content": "é中 a question"}, {"role": "assistant", "content": "an answer 😀"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    recipe = recipe_for(tmp_path / "chats.jsonl", str(path), chat_template=template, seq_length=64, packing="none")
    prompt = [library.bos_id(), library["[INST]"], *library.encode(turns[0]["content"]), library["[/INST]"]]
    answer = [*library.encode(turns[1]["content"]), library.eos_id()]
    with mm.Loader(recipe, workers=0) as loader:
        batch = next(iter(loader))
    assert batch.input_ids[0, : len(prompt + answer)].tolist() == prompt + answer
    assert batch.labels[batch.loss_mask > 0].tolist() == answer


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256)), "tiktoken file.*tokenizer.json"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", "cannot be read as a tokenizer.json or as a SentencePiece model"),
        (b"\n\x0e\n\x05<unk>\x15\0\0", "cannot be read as a tokenizer.json or as a SentencePiece model"),
    ],
)
def test_other_files_of_that_name_are_refused_with_a_remedy(tmp_path, content, message):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(mm.RecipeError, match=message):
        load(tmp_path)
