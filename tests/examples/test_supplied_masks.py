"""Pre-tokenized rows, and the values that go with a document."""

import io

import numpy as np
import pytest
from media_support import write_tar
from record_support import FORMATS, decoded, read, sequences, write
from support import X
from tokenizer_support import GPT2, transformers

IDS = list(b"abcde")
CASES = {
    "labels": ({"labels": [X, X, X, *b"de"]}, "abc«de»"),
    "loss_mask": ({"loss_mask": [0.0, 0.0, 0.0, 1.0, 1.0]}, "abc«de»"),
    "two masks": (
        {"completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [False, True, True, False, True]},
        "ab«c»d«e»",
    ),
    "padding on the right": ({"attention_mask": [1, 1, 1, 0, 0], "labels": [X, X, *b"cde"]}, "ab«c»"),
    "padding on the left": ({"attention_mask": [0, 0, 1, 1, 1]}, "«cde»"),
    "a class": ({"labels": 3}, "«abcde»"),
    "plain text's shifted labels": ({"labels": [*b"bcde", X]}, "«abcde»"),
    "seq_lengths": ({"seq_lengths": [2, 3], "completion_mask": [0, 1, 0, 0, 1]}, "a«b»|cd«e»"),
    "padded seq_lengths": ({"seq_lengths": [2, 2], "attention_mask": [0, 1, 1, 1, 1]}, "«bc»|«de»"),
    "position_ids": ({"position_ids": [0, 1, 0, 1, 2]}, "«ab»|«cde»"),
    "filled position_ids": ({"position_ids": [0, 1, 2, 0, 0], "labels": [X, X, 99, X, X]}, "ab«c»"),
    "numbered attention": ({"attention_mask": [1, 1, 2, 2, 0]}, "«ab»|«cd»"),
    # Bridge trains on input_ids[start + 1 : end] where loss_mask[start : end - 1] is set.
    "Bridge's packs": ({"seq_start_id": [0, 2], "loss_mask": [1, 1, 0, 1, 0]}, "a«b»|cd«e»"),
}


@pytest.mark.parametrize("name", CASES)
def test_masks_from_every_format(tmp_path, name):
    beside, expected = CASES[name]
    for form in FORMATS:
        documents = read(write(tmp_path / form, [{"input_ids": IDS, **beside}] * 2, form))
        assert decoded(documents) == [expected] * 2, form
        assert documents.all_trained == (expected.count("«") == 1 and expected[0] == "«")


def test_a_mask_that_leaves_nothing_out_changes_nothing(tmp_path):
    bare = read(write(tmp_path, [{"input_ids": IDS}], "parquet"))
    record = {"input_ids": IDS, "attention_mask": [1] * 5, "labels": [X, *IDS[1:]], "position_ids": list(range(5))}
    masked = read(write(tmp_path, [record], "parquet"))
    assert (masked.tokens.tobytes(), masked.all_trained, masked.breaks) == (bare.tokens.tobytes(), True, [])


@pytest.mark.parametrize(
    ("beside", "cause"),
    [
        ({"labels": [X, X, *b"de", X]}, "shifted by one"),
        ({"labels": [3, 4, 3, 4, 3]}, "neither its ids"),
        ({"labels": [X] * 5}, "no token to train on"),
        ({"loss_mask": [1, 1]}, "5 ids, but its `loss_mask` has 2"),
        ({"loss_mask": [1, 0.5, 1, 1, 1]}, "weights for single tokens"),
        ({"loss_mask": [1, None, 1, 1, 1]}, "not a list of numbers"),
        ({"labels": ["n/a", X, *IDS[2:]]}, "not a list of numbers"),
        ({"seq_lengths": [2, 2]}, "do not add up"),
        ({"seq_start_id": [0, 9]}, "does not rise"),
    ],
)
def test_a_mask_that_does_not_fit_spoils_its_record_alone(tmp_path, beside, cause):
    for form in ("jsonl", "structs"):
        good, bad = decoded(read(write(tmp_path, [{"input_ids": IDS}, {"input_ids": IDS, **beside}], form)))
        assert good == "«abcde»" and cause in bad


def test_the_key_mask(tmp_path):
    record = {"ids": IDS, "mine": [0, 0, 0, 0, 1], "wide": [X, *IDS[1:]], "labels": [X, X, *IDS[2:]]}
    for form in ("jsonl", "parquet"):
        path = write(tmp_path, [record], form)
        found = {mask: read(path, {"mask": mask, "unused_fields": "ignore"}) for mask in ("mine", "wide", "none")}
        assert [decoded(each)[0] for each in found.values()] == ["abcd«e»", "«abcde»", "«abcde»"]
        assert "the mask `labels`, which leaves out more" in decoded(read(path, {"mask": "wide"}))[0]
    assert "lines up with ids" in decoded(read(write(tmp_path, [{"text": "ab", "m": [0, 1]}]), {"mask": "m"}))[0]


def test_masks_that_a_map_function_returns(tmp_path):
    (tmp_path / "masking.py").write_text(
        "import numpy, torch\n"
        "def f(row):\n"
        "  ids = torch.tensor(list(row['text'].encode()))\n"
        "  return {'input_ids': ids, 'loss_mask': ids > 98, 'attention_mask': numpy.arange(len(ids)) < 4}\n"
    )
    assert decoded(read(write(tmp_path, [{"text": "abcde"}]), {"map": "masking:f"}, folder=tmp_path)) == ["ab«cd»"]


def test_what_transformers_pads_and_flattens_comes_back(tmp_path):
    library, texts = transformers(), ["One two three.", "Four", "Five six"]
    tokenizer = library.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>", padding_side="left")
    expected, padded = tokenizer(texts)["input_ids"], tokenizer(texts, padding=True)
    rows = [{key: values[n] for key, values in padded.items()} for n in range(3)]
    found = sequences(read(write(tmp_path, rows, "parquet"), tokenizer=GPT2))
    assert [[token for token, _ in sequence] for [sequence] in found] == expected
    flat = library.DataCollatorWithFlattening(return_tensors="np")([{"input_ids": ids} for ids in expected])
    [found] = sequences(read(write(tmp_path, [{key: flat[key][0].tolist() for key in flat}]), tokenizer=GPT2))
    assert [[token for token, _ in sequence] for sequence in found] == expected


def test_a_prompt_and_its_completion_are_tokenized_as_one_text(tmp_path):
    """As in TRL, a token that reaches across the joint belongs to the completion."""
    theirs, joints = transformers().AutoTokenizer.from_pretrained(GPT2), [("It is", " blue."), ("It is ", "blue.")]
    path = write(tmp_path, [{"prompt": prompt, "completion": completion} for prompt, completion in joints])
    for [found] in sequences(read(path, tokenizer=GPT2)):
        assert [token for token, _ in found] == theirs("It is blue.<|endoftext|>")["input_ids"]
        assert theirs.decode([token for token, trained in found if trained]) == " blue.<|endoftext|>"


@pytest.mark.parametrize("form", FORMATS)
def test_kept_fields_and_weights(tmp_path, form):
    records = [
        {"text": "a", "w": 2, "vector": [1, 2], "meta": {"kind": "x"}},
        {"text": "b", "w": 0.5, "vector": [3, 4], "meta": {"kind": None}},
        {"text": "c", "w": -1, "vector": [5, 6], "meta": {"kind": "z"}},
    ]
    path = write(tmp_path, records, form)
    documents = read(path, {"keep": ["vector", "meta.kind"], "loss_weight": "w"})
    vectors = [
        np.frombuffer(each.blob.read(), each.dtype).tolist() if isinstance(each, tuple) else each
        for each in documents.kept["vector"]
    ]
    assert (vectors, documents.kept["meta.kind"]) == ([[1, 2], [3, 4], None], ["x", None, None])
    assert documents.weights[:2] == [2, 0.5] and "`loss_weight` 'w' is -1" in documents.bad[2]
    assert read(path, {"loss_weight": "0.25"}).weights == [0.25] * 3


def test_kept_members_of_a_tar(tmp_path):
    def npy(values, **options):
        np.save(file := io.BytesIO(), values, **options)
        return file.getvalue()

    arrays = [npy(np.eye(2, dtype=np.float32)), npy(np.array([{}], object), allow_pickle=True)]
    members = [
        (f"{n}.{key}", data)
        for n in (0, 1)
        for key, data in (("txt", "a"), ("npy", arrays[n]), ("json", '{"label": 7}'))
    ]
    documents = read(write_tar(tmp_path / "a.tar", members), {"keep": ["npy", "json.label"]})
    assert documents.kept["npy"][0][:2] == ("<f4", (2, 2)) and documents.kept["json.label"][0] == 7
    assert list(documents.bad) == [1]
