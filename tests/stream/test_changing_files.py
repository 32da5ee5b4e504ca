"""Files that join or leave a source under a run, and a stage that goes on after another."""

import json
import pickle
import shutil

import pytest
import torch
from changing_support import Corpus, joined, run, tokens_of
from support import assert_same, take

import megatron_mmdata as mm
from megatron_mmdata.plugin.checkpoint import TRACKER, Record, iteration_folder, write_record

FILES = [f"web/{number}.jsonl" for number in range(4)]
SHUFFLES = pytest.mark.parametrize("shuffle", ["corpus", "shards"])


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


@SHUFFLES
@pytest.mark.parametrize("added", ["new/0.jsonl", "web/10.jsonl"])
def test_added_files_join_the_epoch(corpus, shuffle, added):
    """The second is in the source's own folder, and sorts between its files."""
    old = joined(corpus.write(*FILES))
    first, state = run(corpus.recipe(shuffle=shuffle), rows=30)
    [new] = corpus.write(added)
    recipe = corpus.recipe(phases=[{"from_row": 35, "add": {"web": added}}])
    before, state = run(recipe, state, rows=5)
    middle, state = run(recipe, state, rows=20)
    rest, state = run(recipe, state, tokens=len(old + new) - len(first + before + middle))
    assert set(before) <= set(old)
    assert joined([first, before, middle, rest]) == old + new
    assert sorted(run(recipe, state, tokens=len(old + new))[0]) == old + new


def test_added_files_leave_validation_alone_and_hold_out_their_share(corpus):
    corpus.write(*FILES)
    keys = {"split": {"valid": 0.3}}
    [expected] = take(corpus.recipe(**keys), 1, split="valid", micro_batch_size=40)
    [new] = corpus.write("web/10.jsonl")
    recipe = corpus.recipe(phases=[{"from_row": 5, "add": {"web": "web/10.jsonl"}}], **keys)
    assert_same(take(recipe, 1, split="valid", micro_batch_size=40)[0], expected)
    trained = {token for batch in take(recipe, None, once=True) for token in tokens_of(batch)}
    assert 0.5 < len(trained & set(new)) / len(new) < 0.9


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([], "shard 4.jsonl is new.*under `phases`, from row 30"),
        ([{"from_row": 29, "add": {"web": "web/4.jsonl"}}], "shard 4.jsonl is new"),
        ([{"from_row": 30, "add": {"web": "web/{3..4}.jsonl"}}], "`add` names shard 3.jsonl"),
        ([{"from_row": 30, "add": {"web": "web/*.jsonl"}}], "Let `add` name only the new files"),
    ],
)
def test_files_cannot_join_rows_that_were_taken(corpus, phases, message):
    corpus.write(*FILES)
    _, state = run(corpus.recipe(), rows=30)
    corpus.write("web/4.jsonl")
    with pytest.raises(mm.RecipeError, match=f"(?s){message}"):
        run(corpus.recipe(phases=phases), state, rows=1)


@SHUFFLES
@pytest.mark.parametrize("path", ["web", "web/{0..3}.jsonl"])
@pytest.mark.parametrize(
    "keys",
    [
        {"exclude": ["web/1.jsonl"]},
        {"phases": [{"from_row": 30, "exclude": ["web/1.jsonl"]}]},
        {"exclude": [{"file": "names.txt"}]},
    ],
)
def test_a_shard_is_taken_down_with_its_index(corpus, shuffle, path, keys):
    ids = corpus.write(*FILES)
    sources = [{"name": "web", "path": path}]
    first, state = run(corpus.recipe(sources, shuffle=shuffle), rows=30)
    (corpus.folder / "names.txt").write_text("web/1.jsonl\n")
    (corpus.folder / FILES[1]).unlink()
    corpus.move_to_a_new_node()

    kept = joined([ids[0], *ids[2:]])
    unread = sorted(set(kept) - set(first))
    middle, state = run(corpus.recipe(sources, **keys), state, rows=10)
    rest, state = run(corpus.recipe(sources, **keys), state, tokens=len(unread) - len(middle))
    assert sorted(middle + rest) == unread
    assert sorted(run(corpus.recipe(sources, **keys), state, tokens=len(kept))[0]) == kept


def test_a_shard_that_is_excluded_from_the_start_need_not_be_there(corpus, caplog):
    ids = corpus.write(*FILES)
    recipe = corpus.recipe(exclude=["web/1.jsonl"])
    kept = joined([ids[0], *ids[2:]])
    seen, state = run(recipe, tokens=len(kept))
    assert sorted(seen) == kept and not caplog.records
    later, _ = run(recipe, state, rows=9)
    (corpus.folder / FILES[1]).unlink()
    assert run(recipe, state, rows=9)[0] == later and not caplog.records
    assert run(recipe, tokens=len(kept))[0] == seen and "taken to have been deleted" in caplog.text


def test_mistakes_about_a_shard_stop_the_run(corpus):
    corpus.write(*FILES)
    recipe = corpus.recipe(phases=[{"from_row": 20, "exclude": ["web/1.jsonl"]}])
    _, state = run(recipe, rows=30)
    with pytest.raises(mm.RecipeError, match=r"no longer has shard 1\.jsonl, which left at row 20"):
        run(corpus.recipe(), state, rows=1)
    with pytest.raises(mm.RecipeError, match=r"'web/11\.jsonl', which names no sample"):
        run(corpus.recipe(exclude=["web/1.jsonl", "web/11.jsonl"]), state, rows=1)
    for slip in ("web/web/2.jsonl", "web/002.jsonl", "web/2.JSONL", "web/2.jsonl.gz", "web/2"):
        with pytest.raises(mm.RecipeError, match=r"Write web/2\.jsonl"):
            mm.Stream(corpus.recipe(exclude=[slip]))
    with pytest.raises(mm.RecipeError, match="would move held-out documents"):
        mm.Stream(corpus.recipe(phases=recipe.phases, split={"valid": 0.1, "by": "range"}))
    (corpus.folder / FILES[1]).unlink()
    with pytest.raises(mm.DataError, match="only a saved state tells"):
        mm.Loader(recipe, consumed=30)


def save(state, folder, form):
    """Stores a state in one of the forms that `start_after` takes, and returns its path."""
    path = folder / "stage"
    if form == "json":
        path.write_text(json.dumps(state))
    elif form == "torch":
        torch.save(state, path)
    else:
        write_record(iteration_folder(path, 7), Record().with_stream(0, json.loads(state["fingerprint"])))
        (path / TRACKER).write_text("7\n")
    return str(iteration_folder(path, 7) if form == "checkpoint" else path)


@pytest.mark.parametrize(
    ("form", "before", "after"),
    [
        ("json", {}, {}),
        ("torch", {"shuffle": "shards"}, {"seed": 5}),
        ("run", {}, {"seq_length": 64, "packing": "concat"}),
        ("checkpoint", {"packing": "concat"}, {"seq_length": 16}),
    ],
)
def test_a_stage_goes_on_where_each_source_stood(corpus, form, before, after):
    web = joined(corpus.write(*FILES))
    corpus.write("code/0.jsonl")
    sources = [{"path": "web", "weight": 2}, {"path": "code", "weight": 1}]
    first, state = run(corpus.recipe(sources, **before), rows=45)
    first = [token for token in first if token <= web[-1]]

    recipe = corpus.recipe(start_after=save(state, corpus.folder, form), **after)
    copy = pickle.dumps(mm.Stream(recipe))
    second, state = run(recipe, rows=10)
    (shutil.rmtree if form in ("run", "checkpoint") else type(corpus.folder).unlink)(corpus.folder / "stage")
    assert tokens_of(pickle.loads(copy)[0]) == second[: pickle.loads(copy)[0].tokens]
    more, state = run(recipe, state, rows=5)

    third = corpus.recipe(start_after=save(state, corpus.folder, "json"))
    rest, _ = run(third, tokens=len(web) - len(first + second + more))
    assert joined([first, second, more, rest]) == web


def test_a_stage_may_have_other_files(corpus):
    ids = corpus.write(*FILES)
    ids += corpus.write("new/0a.jsonl")
    first, state = run(corpus.recipe(phases=[{"from_row": 10, "add": {"web": "new"}}]), rows=40)
    ids += corpus.write("web/00.jsonl")
    (corpus.folder / FILES[2]).unlink()
    del ids[2]

    recipe = corpus.recipe([{"name": "web", "path": ["new", "web"]}], start_after=save(state, corpus.folder, "json"))
    unread = sorted(set(joined(ids)) - set(first))
    second, state = run(recipe, rows=10)
    rest, _ = run(recipe, state, tokens=len(unread) - len(second))
    assert sorted(second + rest) == unread


def test_a_stage_holds_out_what_the_earlier_one_has(corpus):
    corpus.write(*FILES)
    earlier = corpus.recipe(split={"valid": 0.2, "by": "position"})
    recipe = corpus.recipe(split={"valid": 0.2}, start_after=save(run(earlier, rows=5)[1], corpus.folder, "json"))
    assert_same(*(take(each, 1, split="valid", micro_batch_size=20)[0] for each in (earlier, recipe)))


def test_a_stage_that_cannot_go_on_is_refused(corpus):
    corpus.write(*FILES, "code/9.jsonl")
    _, state = run(corpus.recipe(["web", "code"]), rows=20)
    path = save(state, corpus.folder, "json")
    for sources, keys, message in [
        (["web"], {"split": {"valid": 0.1}}, "`split.valid` was 0.0, and is 0.1"),
        ([{"name": "other", "path": "web"}], {}, "has none of those names"),
        ([{"name": "other", "path": "web"}, "code"], {}, "give it `name: web`"),
        (["web"], {"start_after": "missing"}, "has no mmdata_stream.json"),
        (["web"], {"start_after": FILES[0]}, "cannot be read as a saved state"),
    ]:
        with pytest.raises(mm.RecipeError, match=message):
            mm.Stream(corpus.recipe(sources, **{"start_after": path, **keys}))
    with pytest.raises(mm.RecipeError, match="`start_after` is new"):
        run(corpus.recipe(["web", "code"], start_after=path), state, rows=1)

    file = corpus.folder / FILES[0]
    file.write_text(file.read_text().replace("[10", "[11"))
    with pytest.raises(mm.RecipeError, match=r"shard 0\.jsonl gives other documents"):
        mm.Stream(corpus.recipe(start_after=path))
