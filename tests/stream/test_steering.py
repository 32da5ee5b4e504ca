"""Phases, exclusions, what a resume allows, and the statistics."""

import json
from collections import Counter

import pytest
import torch
from media_support import IMAGE, captioned, flat, image_recipe, levels_in, write_tar
from support import PAD, X, assert_same, ids_settings, numbered, random_lengths, segments, take, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.plan import windows
from megatron_mmdata.plugin.dataset import RowDataset

FIRST = {"a": 1000, "b": 20_000, "c": 40_000}
DOCUMENTS = {name: numbered(random_lengths(150, 14, first), first) for name, first in FIRST.items()}


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", 40)
    for name, documents in DOCUMENTS.items():
        write_parquet(tmp_path / f"{name}.parquet", ids=documents)

    def make(weights=None, **keys):
        weights = weights or {"a": 3, "b": 1}
        sources = [{"name": name, "path": f"{name}.parquet", "weight": weight} for name, weight in weights.items()]
        return mm.Recipe.from_dict(ids_settings(tmp_path, [], sources=sources, **keys), folder=tmp_path)

    return make


def source_of(row):
    return max(name for name, first in FIRST.items() if row.input_ids[0, 0] >= first)


def id_of(document):
    [(name, number)] = [(name, found.index(document)) for name, found in DOCUMENTS.items() if document in found]
    return f"{name}/{name}.parquet:{number}"


PHASES = [{"from_row": 101, "weights": {"a": 1, "c": 2}}, {"from_row": 301, "weights": {"b": 0, "c": 1}}]


def test_each_source_goes_on_where_it_stood(make):
    recipe = make({"a": 3, "b": 1, "c": 0}, phases=PHASES)
    rows = take(recipe, 501)
    for rows_of_phase, shares in (
        (rows[:101], (75, 25, 0)),
        (rows[101:301], (50, 50, 100)),
        (rows[301:], (100, 0, 100)),
    ):
        counts = Counter(map(source_of, rows_of_phase))
        assert [counts[name] for name in "abc"] == pytest.approx(shares, abs=2)
    for name, documents in DOCUMENTS.items():
        own = [row.input_ids.tolist() for row in rows if source_of(row) == name]
        assert own == [row.input_ids.tolist() for row in take(make({name: 1}), len(own))]
        seen = [document for row in rows if source_of(row) == name for document in segments(row)]
        assert sorted(seen[: len(documents)]) == documents
    for one, other in zip(rows[:101], take(make(), 101), strict=True):
        assert_same(one, other)
    [across] = take(recipe, 1, consumed=98, micro_batch_size=6)
    assert segments(across) == [document for row in rows[98:104] for document in segments(row)]


def test_a_source_may_join_sources_that_have_no_weights(make):
    recipe = make({"a": None, "b": None, "c": 0}, phases=[{"from_row": 50, "weights": {"a": 0, "b": 0, "c": 1}}])
    rows = take(recipe, 60)
    assert list(map(source_of, rows)) == [*map(source_of, take(make({"a": None, "b": None}), 50)), *"c" * 10]


def test_phases_leave_the_valid_split_alone(make):
    plain, phased = make(split={"valid": 0.2}), make({"a": 3, "b": 1, "c": 0}, phases=PHASES, split={"valid": 0.2})
    assert_same(*(take(recipe, 1, split="valid", micro_batch_size=400)[0] for recipe in (plain, phased)))


@pytest.mark.parametrize(
    ("weights", "phases", "message"),
    [
        (None, [{"from_row": 5, "weights": {"z": 1}}], "'z', which is no training source.*weight: 0"),
        (None, [{"from_row": 5}, {"from_row": 5}], r"phases\[1\].from_row.*in order"),
        (None, [{"from_row": 5, "weights": {"a": 0, "b": 0}}], "`weight` 0 from row 5"),
        (None, [{"from_row": 5, "weights": [1, 2]}], "mapping"),
        ({"a": None, "b": None}, [{"from_row": 5, "weights": {"a": 1}}], "'b' has no weight before or from row 5"),
    ],
)
def test_wrong_phases(make, weights, phases, message):
    with pytest.raises(mm.RecipeError, match=message):
        make(weights, phases=phases)


@pytest.mark.parametrize(
    "keys", [{}, {"packing": "concat"}, {"objective": "mlm", "mlm": {"probability": 1, "mask": 0, "random": 0}}]
)
@pytest.mark.parametrize("keeps_inputs", [None, True])
def test_exclude_blanks_documents_and_moves_nothing(make, keys, keeps_inputs):
    keys = keys | {"exclude_keeps_inputs": keeps_inputs}
    always, later = DOCUMENTS["a"][::3], DOCUMENTS["b"][::2]
    phases = [{"from_row": 205, "exclude": list(map(id_of, later))}]
    [plain] = take(make(**keys), 1, micro_batch_size=700)
    [batch] = take(make(exclude=list(map(id_of, always)), phases=phases, **keys), 1, micro_batch_size=700)
    assert batch.cu_seqlens.equal(plain.cu_seqlens)
    masked = [{token for document in each for token in document} for each in (always, later)]
    tokens = enumerate(plain.input_ids[0].tolist())
    is_excluded = torch.tensor(
        [token in masked[0] or (token in masked[1] and slot >= 205 * 16) for slot, token in tokens]
    )
    assert batch.input_ids.equal(plain.input_ids if keeps_inputs else plain.input_ids.masked_fill(is_excluded, PAD))
    assert batch.labels.equal(plain.labels.masked_fill(is_excluded, X)) and batch.loss_mask.bool().equal(
        batch.labels != X
    )


@pytest.mark.parametrize("name", ["0007", "a.tar:0007", "web/a.tar:0007"])
def test_exclude_takes_a_samples_key(tmp_path, name):
    write_tar(tmp_path / "a.tar", [(f"{key}.txt", key) for key in ("7", "0007", "1007", "00070")])
    settings = {"seq_length": 8, "tokenizer": "bytes", "packing": "none", "sources": [{"name": "web", "path": "a.tar"}]}
    rows = take(mm.Recipe.from_dict(settings | {"exclude": name}, folder=tmp_path), 4)
    assert [list(row.documents) for row in rows if not row.loss_mask.any()] == [["web/a.tar:0007"]]


@pytest.mark.parametrize("name", ["7", "a/a.parquet:150", "a/b.parquet:1", "a.parquet:x"])
def test_an_exclusion_that_names_nothing_is_refused(make, name):
    with pytest.raises(mm.RecipeError, match=r"names no sample.*mmdata show"):
        mm.Stream(make(exclude=[name]))


def test_a_resume_allows_exactly_the_changes_that_lie_ahead(make):
    rows = take(make(), 60)
    state = json.loads(json.dumps(mm.Loader(make(), consumed=50).state_dict()))
    taken, ahead = id_of(segments(rows[49])[-1]), id_of(segments(rows[50])[0])

    def resume(weights=None, state=state, **keys):
        return mm.Loader(make(weights, **keys), state=state).state_dict()

    joined = resume({"a": 3, "b": 1, "c": 0}, phases=[{"from_row": 50, "weights": {"c": 1}}])
    assert resume(state=joined) == state  # a change that has not begun may be taken back
    resume(phases=[{"from_row": 20, "weights": {"a": 75, "b": 25}}])
    resume(state=resume(exclude=[ahead]))
    resume(phases=[{"from_row": 50, "exclude": [taken]}])
    with pytest.raises(mm.RecipeError, match="source 'c' is new"):
        resume({"a": 3, "b": 1, "c": 0}, phases=[{"from_row": 49, "weights": {"c": 1}}])
    with pytest.raises(mm.RecipeError, match=r"the phase from row 49 is new\n.*`phases`, from row 50"):
        resume(phases=[{"from_row": 49, "weights": {"a": 1}}])
    with pytest.raises(mm.RecipeError, match=f"`exclude` masks '{taken}' in a row already taken"):
        resume(exclude=[ahead, taken])
    with pytest.raises(mm.RecipeError, match=f"no longer masks '{taken}'"):
        resume(state=mm.Loader(make(exclude=[taken]), consumed=50).state_dict())
    with pytest.raises(mm.RecipeError, match="source 'c' is gone"):
        resume(state=joined | {"consumed": 51})


@pytest.mark.parametrize("packing", ["best_fit", "none"])
def test_stats_count_all_ranks_since_the_first_row(make, packing):
    recipe = make({"a": 3, "b": 1, "c": 0}, phases=PHASES, packing=packing)
    rows = take(recipe, 904)
    with mm.Loader(recipe, consumed=888, micro_batch_size=4, topology=mm.Topology(dp_rank=1, dp_size=2)) as loader:
        filled = sum(int((next(loader).input_ids != 0).sum()) for _ in range(2))
        stats = json.loads(json.dumps(loader.stats()))
    assert stats["fill"] == filled / 128 and stats["wait_seconds"] > 0 and stats["bad"] == 0
    assert stats["tokens"] == sum(int((row.input_ids != 0).sum()) for row in rows)
    for name, source in stats["sources"].items():
        own = [document for row in rows if source_of(row) == name for document in segments(row)]
        assert (source["rows"], source["tokens"]) == (Counter(map(source_of, rows))[name], sum(map(len, own)))
        assert source["epochs"] == pytest.approx(len(own) / 150, abs=0.06)


def test_a_whole_epoch_is_exactly_one(make):
    with mm.Loader(make(), once=True, micro_batch_size=7) as loader:
        assert loader.stats()["sources"]["a"]["epochs"] == 0
        list(loader)
        for name, source in loader.stats()["sources"].items():
            assert (source["epochs"], source["tokens"]) == (1, sum(map(len, DOCUMENTS[name])))


def test_bad_samples_are_counted_also_behind_a_dataloader(tmp_path):
    """One is found by the index, and two only when they are decoded."""
    cut = flat(5, (64, 64), "JPEG")[:-30]
    pictures = [flat(1), b"no picture", cut, cut, flat(2)]
    members = [member for n, data in enumerate(pictures) for member in ((f"{n}.jpg", data), (f"{n}.txt", "abc"))]
    recipe = image_recipe(write_tar(tmp_path / "a.tar", members), packing="none", max_bad=0.9)
    with mm.Loader(recipe, micro_batch_size=4, workers=0) as loader:
        assert loader.stats()["bad"] == 1
        next(loader)
        assert loader.stats()["bad"] == loader.stats()["sources"]["a.tar"]["bad"] == 3
    dataset = RowDataset(mm.Stream(recipe), 4, mm.Topology(), None, whole_rows=True, stage_only=False)
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=2, num_workers=2, timeout=60))
    assert dataset.found_bad() == {"a.tar": 2}
    for batch, expected in zip(batches, take(recipe, 2, micro_batch_size=2), strict=True):
        assert_same(batch, expected)


def test_phases_with_buckets_begin_at_a_run_and_lose_no_picture(tmp_path):
    write_tar(tmp_path / "a.tar", captioned(range(8), (30, 31)) + captioned(range(100, 104), (90, 20)))
    write_parquet(tmp_path / "b.parquet", ["text"])
    image = IMAGE | {"buckets": [[8, 8], [4, 16]], "bucket_run": 4}
    sources = [{"path": "a.tar", "weight": 1}, {"path": "b.parquet", "weight": 0}]

    def recipe(pause):
        phases = [{"from_row": pause, "weights": {"a.tar": 0, "b.parquet": 1}}]
        phases += [{"from_row": 16, "weights": {"a.tar": 1, "b.parquet": 0}}]
        settings = {"seq_length": 16, "tokenizer": "bytes", "packing": "none", "image": image, "sources": sources}
        return mm.Recipe.from_dict(settings | {"phases": phases}, folder=tmp_path)

    levels = [levels_in(batch) for batch in take(recipe(8), 7, micro_batch_size=4)]
    assert [len(each) for each in levels] == [4, 4, 0, 0, 4, 4, 4]
    seen = sum(levels, [])  # noqa: RUF017
    assert sorted([level for level in seen if level < 100][:8]) == list(range(8))
    assert sorted([level for level in seen if level >= 100][:4]) == list(range(100, 104))
    with pytest.raises(mm.RecipeError, match=r"multiple of `image.bucket_run`: 4 or 8"):
        recipe(6)


def test_a_refusal_lists_a_dozen_changes_and_counts_the_rest(tmp_path):
    for number in range(16):
        write_parquet(tmp_path / "data" / f"{number:02}.parquet", ids=[[5, 6]])
    recipe = mm.Recipe.from_dict({"seq_length": 8, "tokenizer": "bytes", "sources": "data"}, folder=tmp_path)
    state = mm.Loader(recipe, workers=0).state_dict()
    for number in range(1, 16):
        (tmp_path / "data" / f"{number:02}.parquet").unlink()

    changes = mm.Stream(recipe).changes_since(json.loads(state["fingerprint"]), 1)
    assert [(change.source, change.key) for change in changes] == [("data", "shards")] * 15
    with pytest.raises(mm.RecipeError, match=r"shard 12\.parquet is gone\n  and 3 more\n"):
        mm.Loader(recipe, state=state)
