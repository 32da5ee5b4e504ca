"""Lists of names and of ids under `exclude`: what they match, what the model then gets, and what a resume allows."""

import json

import pytest
from changing_support import Corpus, joined, run, tokens_of
from media_support import captioned, image_recipe, levels_in, write_tar
from support import X, one_pass, segments, take, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.index.values import hash_values


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


def records_of(corpus, path):
    return [json.loads(line) for line in (corpus.folder / path).read_text().splitlines()]


def write_list(corpus, entries, name="list.txt"):
    (corpus.folder / name).write_text("".join(f"{entry}\n" for entry in entries))


def test_the_hashes_never_change():
    assert hash_values([7, " 7", 7.0, None, "abcdefghi"]).tolist() == [
        *[4593342702317969577] * 3,
        0,
        12777631421988692101,
    ]


@pytest.mark.parametrize("form", ["web/1.jsonl:line {line}", "1.jsonl:line {line}", "{id}"])
@pytest.mark.parametrize("keys", [{}, {"packing": "concat", "layout": "bshd", "eod_mask_loss": False}])
def test_the_tokens_of_listed_documents_are_neither_inputs_nor_labels(corpus, form, keys):
    everything = joined(corpus.write("web/0.jsonl", "web/1.jsonl"))
    chosen = list(enumerate(records_of(corpus, "web/1.jsonl"), 1))[::3]
    write_list(corpus, [form.format(line=line, **record) for line, record in chosen])
    entry = {"file": "list.txt", "field": "id" if form == "{id}" else None}
    batches = one_pass(corpus.recipe(exclude=[entry], **keys))
    excluded = {token for _, record in chosen for token in record["input_ids"]}
    assert joined(map(tokens_of, batches)) == sorted(set(everything) - excluded)
    assert not excluded & {label for batch in batches for label in batch.labels.flatten().tolist()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_may_be_saved_in_any_way(corpus, encoding):
    write_parquet(corpus.folder / "web/0.parquet", id=[7, 8, 9], input_ids=[[10, 11], [12, 13], [14, 15]])
    (corpus.folder / "ids.txt").write_text("7 \r\n\r\n7\r\n1234", encoding)
    (corpus.folder / "names.txt").write_text("web/0.parquet:2\r\nweb/0.parquet:99", encoding)
    recipe = corpus.recipe(exclude=[{"file": "ids.txt", "field": "id"}, {"file": "names.txt"}])
    assert joined(map(tokens_of, one_pass(recipe))) == [12, 13]


def test_a_bare_line_is_excluded_in_every_file(corpus):
    paths = ["web/0.jsonl", "web/1.jsonl"]
    everything = set(joined(corpus.write(*paths)))
    left = set(joined(map(tokens_of, one_pass(corpus.recipe(exclude=["line 90"])))))
    assert sorted(everything - left) == joined(records_of(corpus, path)[89]["input_ids"] for path in paths)


def test_under_mlm_an_excluded_document_is_padding(corpus):
    [ids] = corpus.write("web/0.jsonl", documents=1)
    corpus.write("web/1.jsonl", documents=1)
    keys = {"objective": "mlm", "mlm": {"probability": 1, "mask": 0, "random": 1}, "packing": "none"}
    recipe = corpus.recipe(exclude=["web/1.jsonl:line 1"], tokenizer={"vocab_size": 99, "mask_id": 4}, **keys)
    blank, kept = sorted(one_pass(recipe), key=lambda batch: int(batch.loss_mask.sum()))
    assert not tokens_of(blank) and (blank.labels == X).all() and segments(kept, "labels") == [ids]


def test_the_picture_of_an_excluded_sample_is_not_given(tmp_path):
    path = write_tar(tmp_path / "a.tar", captioned([40, 80, 120]))
    [plain] = one_pass(image_recipe(path), micro_batch_size=4)
    [batch] = one_pass(image_recipe(path, exclude=[plain.documents[0].rpartition(":")[2]]), micro_batch_size=4)
    assert levels_in(batch) == levels_in(plain)[1:]


@pytest.mark.parametrize(
    ("lines", "entry", "message"),
    [
        (["doc-10"], {}, "give it that `field`"),
        (["doc-10"], {"field": "uid"}, "which no source's records have"),
        (["web/0.jsonl:3"], {}, "the key of that file's first record is 'line 1'"),
        ([], {"file": "missing.txt"}, "does not exist"),
    ],
)
def test_a_list_that_can_match_nothing_is_refused(corpus, lines, entry, message):
    corpus.write("web/0.jsonl")
    write_list(corpus, lines)
    with pytest.raises(mm.RecipeError, match=message):
        mm.Stream(corpus.recipe(exclude=[{"file": "list.txt", **entry}]))


@pytest.mark.parametrize("field", [None, "id"])
def test_a_state_has_only_the_digest_of_a_list_and_allows_what_lies_ahead(corpus, field):
    corpus.write("web/0.jsonl", "web/1.jsonl")
    rows = take(corpus.recipe(), 30)
    entries = [[f"doc-{ids[0]}" for ids in segments(row)] if field else list(row.documents) for row in rows]
    taken, also_taken, ahead = entries[3][0], entries[19][0], entries[20][0]
    listed = [taken, *(f"web/0.jsonl:line {number}" for number in range(1000, 6000))]
    entry = {"file": "list.txt", "field": field}
    write_list(corpus, listed)
    _, state = run(corpus.recipe(exclude=[entry]), rows=20)
    assert len(json.dumps(state)) < len(json.dumps(run(corpus.recipe(), rows=20)[1])) + 200

    def resume(lines, **keys):
        write_list(corpus, lines)
        return run(corpus.recipe(**{"exclude": [entry], **keys}), state, rows=1)[0]

    assert resume(sorted(listed * 2)) == tokens_of(rows[20])
    assert resume([*listed, ahead]) == tokens_of(rows[20])[len(segments(rows[20])[0]) :]
    write_list(corpus, [also_taken], "more.txt")
    resume(listed, phases=[{"from_row": 20, "exclude": [entry | {"file": "more.txt"}]}])
    with pytest.raises(mm.RecipeError, match=f"`exclude` masks '{rows[19].documents[0]}' in a row already taken"):
        resume([*listed, also_taken])
    with pytest.raises(mm.RecipeError, match=r"list\.txt no longer begins with the 5,001 entries"):
        resume(listed[1:])
    with pytest.raises(mm.RecipeError, match="no longer masks"):
        resume(listed, exclude=[], phases=[{"from_row": 10, "exclude": [entry]}])
