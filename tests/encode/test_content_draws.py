"""A document's draw follows from its record's content, and from nothing else."""

import json

import numpy as np
import pyarrow as pa
import pytest
from media_support import IMAGE, noise, saved, write_tar
from record_support import assistant, read, sharegpt, turn, user, write
from support import write_parquet

from megatron_mmdata import _native

TEXTS = [f"Text number {number}, with é{'.' * number}" for number in range(40)]
PICTURES = [saved(noise(20, 20, seed), "JPEG") for seed in range(12)]


def mix(x):
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16


def hash_of_words(words):
    return mix(sum(mix((word + place * 0x9E3779B9) % 2**32) for place, word in enumerate(words, 1)) % 2**32)


def hash_of_text(data):
    data = data.strip(b" \t\n\r\f\v\0").replace(b"\r", b"").lower()
    return hash_of_words([int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data) + 1, 4)])


def draws(path, source=None, **keys):
    return read(path, source, **keys).draws.tolist()


def draws_of(folder, records, source=None, /, **keys):
    return draws(write(folder, records), source, **keys)


def test_the_native_hashes_are_those_that_saved_runs_rest_on():
    rng = np.random.default_rng(0)
    texts = [rng.bytes(size) for size in range(200)] + [b" \r\n", b"A\r\nZ@[`{"]
    offsets = np.cumsum([0, *map(len, texts)])
    joined = np.frombuffer(b"".join(texts), np.uint8)
    assert _native.hash_texts(joined, offsets).tolist() == list(map(hash_of_text, texts))
    for dtype in (np.uint8, np.uint16, np.uint32, np.uint64):
        assert _native.hash_ids(joined.astype(dtype), offsets).tolist() == list(map(hash_of_words, texts))


def test_a_text_has_one_draw_however_it_is_stored_or_tokenized(tmp_path):
    expected = [hash_of_text(text.encode()) & ~3 for text in TEXTS]
    (tmp_path / "a.txt").write_bytes("\r\n".join(TEXTS).encode())
    (tmp_path / "a.csv").write_text("n,content\n" + "".join(f'1,"{text}"\n' for text in TEXTS))
    (tmp_path / "same.py").write_text("def f(record): return {'text': record['body']}")
    records = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
    found = [
        draws(write(tmp_path, records)),
        draws(write(tmp_path, records, "json")),
        draws(write(tmp_path, records), {"keep": "id"}, bos=1, seed=5),
        draws(write(tmp_path, [{"body": text} for text in TEXTS]), {"map": "same:f"}, folder=tmp_path),
        draws(write_parquet(tmp_path / "a.parquet", TEXTS)),
        draws(write_parquet(tmp_path / "b.parquet", pa.array(TEXTS).dictionary_encode())),
        draws(write_tar(tmp_path / "a.tar", [(f"{n}.txt", f"{text}\n") for n, text in enumerate(TEXTS)])),
        draws(tmp_path / "a.txt", {"sample_by": "line"}),
        draws(tmp_path / "a.csv"),
    ]
    assert found == [expected] * len(found)


def test_a_sequence_has_one_draw_under_any_tokenizer(tmp_path):
    (path := tmp_path / "a.fasta").write_text(">a\nATGgcc\nTAA\n>b\nATGAAATAG\n")
    expected = draws_of(tmp_path, [{"sequence": "ATGGCCTAA"}, {"sequence": "ATGAAATAG"}])
    assert draws(path, tokenizer="dna") == draws(path, tokenizer="codon") == expected


def test_a_conversation_has_one_draw_in_any_shape_and_under_any_template(tmp_path):
    question, answer = "What is it?", "A cat."
    [expected] = draws_of(tmp_path, [{"messages": [user(question), assistant(answer)]}])
    other_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    other_template += "{{ '<assistant>' if add_generation_prompt }}"
    for record, keys in [
        ({"messages": [turn("system", "Be brief."), user(question), assistant(answer)]}, {}),
        ({"conversations": sharegpt(("human", question), ("gpt", answer))}, {"chat_template": other_template}),
        ({"prompt": question, "completion": f" {answer}"}, {}),
        ({"instruction": question, "output": answer}, {}),
    ]:
        assert draws_of(tmp_path, [record], **keys) == [expected]
    pairs = [{"prompt": question, "chosen": answer, "rejected": rejected} for rejected in ("A dog.", "A car.")]
    assert draws_of(tmp_path, pairs) == [expected] * 4


def test_records_that_share_only_a_part_are_drawn_apart(tmp_path):
    for number, picture in enumerate(PICTURES):
        (tmp_path / f"{number}.jpg").write_bytes(picture)
        np.save(tmp_path / f"{number}.npy", np.full(9, number))
    numbers = range(len(PICTURES))
    for records, source, keys in [
        ([{"prompt": "Write a poem.", "completion": f"Poem {n}"} for n in numbers], {}, {}),
        ([{"image": f"{n}.jpg", "text": "cat"} for n in numbers], {}, {"image": IMAGE}),
        ([{"image": f"{n}.jpg", "input_ids": [5]} for n in numbers], {}, {"image": IMAGE}),
        ([{"image": "0.jpg", "text": f"cat {n}"} for n in numbers], {}, {"image": IMAGE}),
        ([{"latent": f"{n}.npy", "text": "cat"} for n in numbers], {"keep": "latent"}, {}),
        ([{"latent": [n, 0.5]} for n in numbers], {"keep": "latent", "text": "none"}, {}),
        ([{"score": n} for n in numbers], {"keep": "score", "text": "none"}, {}),
    ]:
        assert len(set(draws_of(tmp_path, records, source, **keys))) == len(PICTURES), records[0]


def test_a_captioned_picture_has_one_draw_wherever_it_lies(tmp_path):
    members = []
    for number, picture in enumerate(PICTURES):
        members += [(f"{number}.jpg", picture), (f"{number}.txt", "A cat.")]
        (tmp_path / f"other{number}.jpg").write_bytes(picture)
    expected = draws(write_tar(tmp_path / "a.tar", members), image=IMAGE)
    assert draws(write_tar(tmp_path / "a.tgz", members, "w:gz"), image=IMAGE | {"tokens": 5}) == expected
    assert draws(tmp_path / "a.tar", {"caption_prompt": "Describe it."}, image=IMAGE) == expected
    table = write_parquet(tmp_path / "a.parquet", image=PICTURES, text=["A cat."] * len(PICTURES))
    assert draws(table, image=IMAGE) == expected
    records = [{"image": f"other{number}.jpg", "text": "A cat."} for number in range(len(PICTURES))]
    assert draws_of(tmp_path, records, image=IMAGE) == expected


def test_ids_have_one_draw_whether_padded_masked_or_packed(tmp_path):
    one, other = [5, 6, 7], [8, 9]
    expected = draws(write_parquet(tmp_path / "a.parquet", input_ids=[one, other]))
    assert len(set(expected)) == 2
    assert draws_of(tmp_path, [{"input_ids": one}, {"input_ids": other}], tokenizer={"vocab_size": 99999}) == expected
    assert draws_of(tmp_path, [{"input_ids": one + other, "seq_lengths": [3, 2]}]) == expected
    padded = {"input_ids": [*one, 0], "attention_mask": [1, 1, 1, 0], "loss_mask": [0, 0, 1, 0]}
    assert draws_of(tmp_path, [padded]) == expected[:1]


def test_members_share_a_draw_and_chunks_have_their_own(tmp_path):
    [first] = draws_of(tmp_path, [{"text": "one"}])
    assert draws_of(tmp_path, [{"all": ["one", "two", "three"]}], {"one_of": "all"}) == [first] * 3
    chunks = draws_of(tmp_path, [{"text": "aaaabbbbcccc"}, {"text": "ccccXXXXaaaa"}], {"chunk_length": 4}, eos=False)
    assert len(set(chunks)) == 4 and (chunks[3], chunks[5]) == (chunks[2], chunks[0])


TRAIN, VALID, TEST = range(3)


@pytest.mark.parametrize(
    ("field", "marks"),
    [
        ("split", {"train": TRAIN, "validation": VALID, "test": TEST, None: TRAIN, "": TRAIN, "restval": TRAIN}),
        ("Split", {"TEST": TEST, " Dev ": VALID, "val2014": VALID, "test_sft": TEST, "train_val": TRAIN}),
        ("dataSplit", {"held-out": TEST, "testA": TEST, "eval": TEST, "latest": TRAIN, "contest": TRAIN}),
        ("subset", {"valid": VALID, "web-dev": TRAIN, "unit tests": TRAIN, "wiki": TRAIN}),
        ("Usage", {"Training": TRAIN, "PublicTest": TEST}),
        ("is_test", {True: TEST, False: TRAIN}),
        ("is_train", {1: TRAIN, 0: TEST}),
        ("is_valid", {True: TRAIN}),
        ("topic", {"test": TRAIN}),
    ],
)
def test_a_record_names_its_split_in_any_usual_spelling(tmp_path, field, marks):
    (tmp_path / "bare.py").write_text("def f(record): return {'text': record['text']}")
    texts = ["Some text."] * len(marks)
    flat = [{"text": "Some text.", field: value} for value in marks]
    nested = [{"text": "Some text.", "meta": {field: value}} for value in marks]
    members = []
    for number, value in enumerate(marks):
        members += [(f"{number}.txt", "Some text."), (f"{number}.json", json.dumps({field: value}))]
    found = [
        draws_of(tmp_path, flat),
        draws_of(tmp_path, nested),
        draws_of(tmp_path, nested, {"map": "bare:f"}, folder=tmp_path),
        draws_of(tmp_path, [{"messages": [user("q"), assistant("a")], field: value} for value in marks]),
        draws(write_parquet(tmp_path / "a.parquet", text=texts, **{field: list(marks)})),
        draws(write_parquet(tmp_path / "b.parquet", text=texts, meta=[each["meta"] for each in nested])),
        draws(write_tar(tmp_path / "a.tar", members)),
    ]
    assert [[draw & 3 for draw in each] for each in found] == [list(marks.values())] * len(found)


def test_a_folder_within_a_tar_names_a_split(tmp_path):
    keys = {"train/0": TRAIN, "all/val/1": VALID, "test/cats/2": TEST, "web-dev/3": TRAIN, "test": TRAIN}
    path = write_tar(tmp_path / "a.tar", [(f"{key}.txt", "Some text.") for key in keys])
    assert [draw & 3 for draw in draws(path)] == list(keys.values())
