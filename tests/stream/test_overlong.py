"""`overlong: auto` decides for each document, and loses nothing in silence."""

import json
import random
from collections import Counter

import pytest
from media_support import IMAGE_ID, flat, image_recipe
from support import X, documents_of, one_pass, recipe_for, take, write_parquet

import megatron_mmdata as mm

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eod>{% endfor %}"
EOD = 256
rng = random.Random(0)


def letters(alphabet, count):
    return "".join(rng.choices(alphabet, k=count))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*words):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(words)]}


def labels_of(recipe):
    return Counter(label for row in one_pass(recipe) for label in row.labels[0].tolist() if label != X)


@pytest.mark.parametrize(("tokenizer", "alphabet", "unit"), [("bytes", "abcdef", 1), ("codon", "ACGT", 3)])
def test_mlm_text_is_split_and_each_part_has_cls_and_sep(tmp_path, tokenizer, alphabet, unit):
    path = write_parquet(tmp_path / "a.parquet", [letters(alphabet, unit * length) for length in (5, 30, 31, 200)])
    whole, parts = (documents_of(recipe_for(path, tokenizer, objective="mlm", seq_length=n)) for n in (256, 32))
    assert {(ids[0], ids[-1]) for ids in parts} == {(whole[0][0], whole[0][-1])}
    assert Counter(token for ids in parts for token in ids[1:-1]) == Counter(
        token for ids in whole for token in ids[1:-1]
    )


def test_proteins_are_cropped_anew_in_each_epoch(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [letters("ACDEFGHIKLMNPQRSTVWY", 300)])
    keys = {"objective": "mlm", "mlm": {"probability": 0}}
    [whole] = documents_of(recipe_for(path, "protein", seq_length=512, **keys))
    crops = [row.input_ids[0].tolist() for row in take(recipe_for(path, "protein", seq_length=32, **keys), 20)]
    assert all(crop[0] == 0 and crop[-1] == 2 and bytes(crop[1:-1]) in bytes(whole) for crop in crops)
    assert len(set(map(tuple, crops))) > 15 and len(documents_of(recipe_for(path, "protein", **keys))) == 1


def test_books_are_split_though_chats_lie_beside_them(tmp_path):
    book = letters("abcdef", 500)
    write_lines(tmp_path / "books.jsonl", [{"text": book}])
    write_lines(tmp_path / "chats.jsonl", [chat("q", "x")])
    expected = Counter([*book.encode()[1:], EOD, ord("x"), EOD])
    assert labels_of(recipe_for(tmp_path / "*.jsonl", chat_template=TEMPLATE)) == expected


def test_stored_ids_are_split_unless_they_have_a_prompt(tmp_path):
    ids = list(range(1, 101))
    records = [{"input_ids": ids, "labels": ids}, {"input_ids": ids, "labels": [X] * 5 + ids[5:]}]
    assert labels_of(recipe_for(write_lines(tmp_path / "a.jsonl", records), {"vocab_size": 999})) == Counter(ids[1:])


def test_a_chat_is_cut_only_after_a_whole_answer(tmp_path, caplog):
    records = [chat("q", "one", "r", "two", "s", "z" * 60), chat("q", "y" * 70), *[chat("q", "a")] * 8]
    documents = documents_of(recipe_for(write_lines(tmp_path / "a.jsonl", records), chat_template=TEMPLATE))
    assert len(documents) == 9 and documents[-1] == [*b"u:q", EOD, *b"a:one", EOD, *b"u:r", EOD, *b"a:two", EOD]
    assert "1 cut short, 1 left out" in caplog.text


LOSSY = {
    "long prompts": (chat("q" * 70, "a"), "lose their meaning"),
    "long answers": ({"prompt": "why", "completion": "a" * 70}, "lose their meaning"),
    "pairs": ({"prompt": "q", "chosen": "a" * 40 + "b", "rejected": "a" * 40 + "c"}, "lose their meaning"),
    "later turns": (chat("q", "a", "r", "b" * 70), "lose their ends"),
}


@pytest.mark.parametrize("name", LOSSY)
def test_a_start_stops_if_too_much_would_be_lost(tmp_path, name):
    record, consequence = LOSSY[name]
    short = json.loads(json.dumps(record).replace("q" * 70, "q").replace("b" * 70, "b").replace("a" * 30, ""))
    path = write_lines(tmp_path / "a.jsonl", [record] * 95 + [short] * 5)
    with pytest.raises(mm.DataError, match=f"95 of its 100 samples do not fit .*{consequence}") as refusal:
        mm.Stream(recipe_for(path, chat_template=TEMPLATE))
    sequences = 2 if name == "pairs" else 1
    assert len(documents_of(recipe_for(path, source={"overlong": "drop"}, chat_template=TEMPLATE))) == 5 * sequences
    enough = int(str(refusal.value).partition("Raise `seq_length` (")[2].split()[0])
    assert len(documents_of(recipe_for(path, chat_template=TEMPLATE, seq_length=enough, max_bad=0))) == 100 * sequences


def test_shards_that_the_start_has_not_counted_are_counted_when_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_mmdata.stream.overlong.SAMPLE_SHARDS", 1)
    write_lines(tmp_path / "0.jsonl", [chat("q", "a")] * 20)
    write_lines(tmp_path / "1.jsonl", [chat("q" * 70, "a")] * 20)
    with pytest.raises(mm.DataError, match="20 of its 40 samples"):
        take(recipe_for(tmp_path / "*.jsonl", chat_template=TEMPLATE), 1)


def test_a_page_is_split_between_pictures_and_a_caption_stays_with_its_picture(tmp_path):
    (tmp_path / "a.png").write_bytes(flat(1))
    page = write_lines(tmp_path / "page.jsonl", [{"text": "a" * 30 + "<image>" + "b" * 50, "images": ["a.png"]}])
    assert labels_of(image_recipe(page, seq_length=32)) == {ord("a"): 29, ord("b"): 50, EOD: 1}
    captions = [{"text": text, "image": "a.png"} for text in ["c" * 40, "d" * 400, *"e" * 8]]
    documents = documents_of(image_recipe(write_lines(tmp_path / "captions.jsonl", captions), seq_length=32))
    assert len(documents) == 9 and documents[0] == [IMAGE_ID] * 3 + [ord("c")] * 29


def test_concat_does_not_part_an_answer_from_its_prompt_unasked(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a")])
    with pytest.raises(mm.RecipeError, match="`packing: concat` would part"):
        mm.Stream(recipe_for(path, chat_template=TEMPLATE, packing="concat"))
    assert len(documents_of(recipe_for(path, chat_template=TEMPLATE, packing="concat", overlong="split"))) == 1
