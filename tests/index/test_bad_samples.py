"""`max_bad` stops a source that has lost much of its data, and no source that has lost a line."""

import contextlib
import json

import pytest
from support import recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.index.catalog import Catalog


def lines(path, good, bad, line="{broken"):
    path.parent.mkdir(exist_ok=True)
    texts = [json.dumps({"text": f"{path.stem} {number}"}) for number in range(good)]
    path.write_text("\n".join(texts + [line] * bad) + "\n")
    return path


@pytest.mark.parametrize(("good", "bad"), [(2, 1), (27, 3), (90, 10), (1980, 20)])
def test_a_few_bad_samples_are_left_out(tmp_path, good, bad):
    assert len(texts_of(recipe_for(lines(tmp_path / "a.jsonl", good, bad)))) == good


@pytest.mark.parametrize(("good", "bad"), [(2, 10), (10, 2), (40, 10), (900, 11), (1979, 21)])
def test_more_stop_the_start(tmp_path, good, bad):
    path = lines(tmp_path / "a.jsonl", good, bad)
    with pytest.raises(mm.DataError, match=rf"{bad} of its {good + bad} samples are bad.*\n.*line {good + 1}"):
        mm.Stream(recipe_for(path))
    assert len(texts_of(recipe_for(path, max_bad=0.9))) == good


@pytest.mark.parametrize("form", ["jsonl", "parquet", "ids", "chat"])
def test_a_null_is_a_bad_sample(tmp_path, form):
    if form == "jsonl":
        path = lines(tmp_path / "a.jsonl", 80, 20, '{"text": null}')
    else:
        chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
        name, value = {"parquet": ("text", "a"), "ids": ("input_ids", [1, 2]), "chat": ("messages", chat)}[form]
        path = write_parquet(tmp_path / "a.parquet", **{name: [value] * 80 + [None] * 20})
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    with pytest.raises(mm.DataError, match=r"20 of its 100 samples are bad.*\n.* is null"):
        mm.Stream(recipe_for(path, chat_template=template))


def test_empty_strings_stop_a_start_only_if_they_are_most_of_it(tmp_path):
    assert len(texts_of(recipe_for(lines(tmp_path / "a.jsonl", 65, 35, '{"text": ""}')))) == 65
    with pytest.raises(mm.DataError, match=r"900 of its 1000 samples are empty.*Check `text`"):
        mm.Stream(recipe_for(lines(tmp_path / "b.jsonl", 100, 900, '{"text": ""}')))


def test_what_a_map_drops_does_not_count_and_what_it_fails_on_does(tmp_path):
    code = "def drops(r): return r if r['text'].endswith('7') else None\ndef fails(r): return drops(r) or r['nope']"
    (tmp_path / "prep.py").write_text(code)
    lines(tmp_path / "a.jsonl", 100, 0)

    def recipe(function):
        source = {"path": "a.jsonl", "map": f"prep:{function}"}
        return mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "bytes", "sources": [source]}, folder=tmp_path)

    assert len(texts_of(recipe("drops"))) == 10
    with pytest.raises(mm.DataError, match=r"90 of its 100 samples are bad.*\n.*KeyError"):
        mm.Stream(recipe("fails"))


@pytest.mark.parametrize(("bad_units", "max_bad", "stops"), [(16, 0.08, True), (1, 0.01, False)])
def test_the_first_units_condemn_a_large_source_only_beyond_chance(tmp_path, bad_units, max_bad, stops):
    """In both cases the 32 units have more than `max_bad`, and their bad samples are less than that of the whole."""
    for number in range(200):
        lines(tmp_path / "d" / f"{number:03}.jsonl", *((1, 19) if number < bad_units else (20, 0)))
    recipe = recipe_for(tmp_path / "d", max_bad=max_bad)
    catalog = Catalog(recipe.index_spec())
    shards = catalog.find(recipe.sources[0], "train")
    shards.need(range(32))
    refusal = pytest.raises(mm.DataError, match="304 of 640 samples that have been indexed are bad")
    with refusal if stops else contextlib.nullcontext():
        catalog.check(shards, "train")
