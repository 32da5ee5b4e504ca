import gc
import json
import pickle
import random
import threading
import time

import pytest
import torch
from support import (
    assert_same,
    ids_recipe,
    ids_settings,
    numbered,
    one_pass,
    random_lengths,
    segments,
    take,
    write_parquet,
)

import megatron_mmdata as mm
from megatron_mmdata.loader.batcher import Batcher, Prefetcher

DOCUMENTS = numbered(random_lengths(30, 20))


@pytest.fixture
def settings(tmp_path):
    write_parquet(tmp_path / "more.parquet", ids=numbered(random_lengths(9, 12), 5000))
    sources = [{"path": "ids", "weight": 0.7}, {"path": "more.parquet", "weight": 0.3}]
    return ids_settings(tmp_path, DOCUMENTS, shards=2, sources=sources, objective="mlm")


@pytest.fixture
def recipe(tmp_path, settings):
    return mm.Recipe.from_dict(settings, folder=tmp_path)


def rows_of(batch):
    columns = [
        getattr(batch, name).view(len(batch.rows), -1).tolist() for name in ("input_ids", "labels", "position_ids")
    ]
    return dict(zip(batch.rows, zip(*columns, strict=True), strict=True))


def test_rows_are_the_same_however_they_are_read(recipe):
    stream, rng = mm.Stream(recipe), random.Random(0)
    for _ in range(25):
        dp, size, workers, start = rng.randint(1, 5), rng.randint(1, 4), rng.randint(0, 3), rng.randrange(200)
        for rank in range(dp):
            topology = mm.Topology(dp_rank=rank, dp_size=dp, tp_rank=1, tp_size=2, pp_rank=1, pp_size=3)
            batches = take(recipe, 5, topology=topology, micro_batch_size=size, workers=workers, consumed=start)
            for step, batch in enumerate(batches):
                first = start + (step * dp + rank) * size
                assert rows_of(batch) == {row: rows_of(stream[row])[row] for row in range(first, first + size)}


def test_ten_samples_at_dp_4_with_3_workers(tmp_path):
    documents = numbered([16] * 10)
    recipe = ids_recipe(tmp_path, documents)
    ranks = [take(recipe, 10, topology=mm.Topology(dp_rank=rank, dp_size=4), workers=3) for rank in range(4)]
    assert sorted(ids for batches in ranks for batch in batches for ids in segments(batch)) == sorted(documents * 4)


def test_resume_at_every_step_from_the_last_resume(recipe):
    state = None
    for expected in take(recipe, 45):  # past the last row of an epoch of each source
        with mm.Loader(recipe, state=state, workers=3) as loader:
            assert state is None or loader.state_dict() == state
            assert_same(next(loader), expected)
            state = json.loads(json.dumps(loader.state_dict()))  # with batches read ahead
    assert state["consumed"] == 45


def test_a_batch_size_that_ramps_up_repeats_and_skips_nothing(recipe):
    state, seen = None, {}
    for dp, size in [(1, 1), (2, 1), (2, 3), (4, 2), (3, 1)]:
        loaders = [
            mm.Loader(recipe, state=state, micro_batch_size=size, topology=mm.Topology(dp_rank=rank, dp_size=dp))
            for rank in range(dp)
        ]
        for loader in loaders * 3:
            rows = rows_of(next(loader))
            assert not rows.keys() & seen.keys()
            seen |= rows
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert seen == rows_of(take(recipe, 1, micro_batch_size=60)[0])


@pytest.mark.parametrize("pad", ["fixed", "tight"])
def test_five_samples_once_at_dp_4(tmp_path, pad):
    documents = numbered([3, 4, 5, 6, 7])
    recipe = ids_recipe(tmp_path, documents, packing="none", pad=pad, split={"valid": 1})
    ranks = [one_pass(recipe, split="valid", topology=mm.Topology(dp_rank=r, dp_size=4), workers=2) for r in range(4)]
    assert [[batch.rows for batch in batches] for batches in ranks] == [
        [(0,), (4,)],
        *([(r,), (-1,)] for r in (1, 2, 3)),
    ]
    assert sorted(ids for batches in ranks for batch in batches for ids in segments(batch)) == documents
    filler = ranks[3][1]
    assert filler.input_ids.numel() == filler.cu_seqlens[-1] > 0 == filler.loss_mask.sum()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "`seed` was 1234, and is 1"),
        ({"seq_length": 32}, "`seq_length` was 16"),
        ({"mlm": {"probability": 0.2}}, "`mlm.probability`"),
        ({"align": 2}, "`align` was 1"),
        ({"packing": "concat"}, "`packing` was best_fit"),
        ({"tokenizer": {"vocab_size": 9000, "mask_id": 4}}, "`tokenizer`"),
        ({"sources": "ids"}, "source 'more.parquet' is gone"),
        ({"sources": ["ids", "more.parquet"]}, "source 'ids': `weight` was 0.7"),
    ],
)
def test_a_changed_recipe_is_refused(tmp_path, settings, recipe, change, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Loader(mm.Recipe.from_dict(settings | change, folder=tmp_path), state=mm.Loader(recipe).state_dict())


def test_changed_shards_are_named(tmp_path, recipe):
    state = mm.Loader(recipe).state_dict()
    write_parquet(tmp_path / "ids" / "0000.parquet", ids=[[5]])
    (tmp_path / "ids" / "0001.parquet").rename(tmp_path / "ids" / "0002.parquet")
    with pytest.raises(mm.RecipeError) as caught:
        mm.Loader(recipe, state=state)
    for part in ("0000.parquet gives other documents", "0001.parquet is gone", "0002.parquet is new"):
        assert part in str(caught.value)


def test_what_leaves_the_stream_alone_is_accepted(tmp_path, settings, recipe):
    state = mm.Loader(recipe, consumed=7).state_dict()
    assert str(tmp_path) not in json.dumps(state)
    write_parquet(tmp_path / "ids" / "0000.parquet", ids=DOCUMENTS[::2], options={"compression": "zstd"})
    sources = [source | {"weight": round(source["weight"] * 10)} for source in reversed(settings["sources"])]
    same = settings | {"sources": sources, "max_bad": 0, "index_dir": "elsewhere", "packing": "best_fit"}
    assert_same(next(mm.Loader(mm.Recipe.from_dict(same, folder=tmp_path), state=state)), mm.Stream(recipe)[7])


def test_align_is_kept_on_resume(recipe):
    state = mm.Loader(recipe, topology=mm.Topology(cp_size=2), consumed=3).state_dict()
    assert_same(next(mm.Loader(recipe, state=state)), mm.Stream(recipe, align=4)[3])
    with pytest.raises(mm.RecipeError, match="`align` is 4, as settled when this run first started"):
        mm.Loader(recipe, state=state, topology=mm.Topology(cp_size=4))


def test_bad_arguments(recipe):
    state = mm.Loader(recipe).state_dict()
    for options, message in [
        ({"micro_batch_size": 0}, "micro_batch_size is 0"),
        ({"consumed": -1}, "consumed is -1"),
        ({"split": "val"}, "train, valid, test"),
        ({"device": "gpu"}, "cpu, cuda"),
        ({"state": {"step": 1}}, "not a loader's"),
        ({"state": state, "consumed": 4}, "only one"),
        ({"state": state | {"fingerprint": {"version": 99}}}, "Upgrade"),
        ({"broadcast": True, "topology": mm.Topology(tp_size=2)}, "tp process group"),
    ]:
        with pytest.raises(mm.RecipeError, match=message):
            mm.Loader(recipe, **options)
    with pytest.raises(mm.RecipeError, match="dp_rank is 2, but dp_size is 2"):
        mm.Topology(dp_rank=2, dp_size=2)


def test_a_batch_that_is_held_is_never_overwritten(recipe):
    with mm.Loader(recipe) as loader:
        views = [next(loader).input_ids[0, 1:] for _ in range(300)]
    stream = pickle.loads(pickle.dumps(mm.Stream(recipe)))
    assert [view.tolist() for view in views] == [stream[row].input_ids[0, 1:].tolist() for row in range(300)]


def loading_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("mmdata-load")}


def test_threads_end_on_close_and_when_the_loader_is_forgotten(recipe):
    others = loading_threads()
    with mm.Loader(recipe, workers=3) as loader:
        next(loader)
        assert 0 < len(loading_threads() - others) <= 3
    assert not loading_threads() - others
    with pytest.raises(mm.MMDataError, match="closed"):
        next(loader)
    next(mm.Loader(recipe))
    gc.collect()
    deadline = time.monotonic() + 30
    while loading_threads() - others and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not loading_threads() - others


def test_a_middle_stage_may_ask_for_lengths_alone(recipe):
    topology = mm.Topology(pp_rank=1, pp_size=3, cp_rank=1, cp_size=2)
    [full], [lean] = (take(recipe, 1, topology=topology, stage_only=only) for only in (False, True))
    assert lean.input_ids.shape == lean.labels.shape == (1, 0)
    for name in ("cu_seqlens", "cu_seqlens_padded", "position_ids"):
        assert getattr(lean, name).tolist() == getattr(full, name).tolist()


@pytest.mark.parametrize("per_task", [1, 16])
def test_reading_ahead_keeps_the_order_and_raises_at_the_right_item(per_task):
    failures = dict.fromkeys([0, 13, 14, 61, 99], True)

    def make(number):
        assert number < 100
        if failures.get(number):
            raise KeyError(number)
        return number

    prefetcher, raised = Prefetcher(make, 2, 100, per_task), []
    for number in range(100):
        try:
            assert prefetcher.get(number) == number
        except KeyError as error:
            raised.append((number, *error.args))
            failures[number] = False
            assert prefetcher.get(number) == number
    prefetcher.close()
    assert raised == [(number, number) for number in failures]


def test_a_micro_batch_may_be_any_rows(recipe):
    stream, rows = mm.Stream(recipe), [70, 3, 4, 500, 3]
    batch = Batcher(stream, mm.Topology(), device=torch.device("cpu"), whole_rows=False).prepare(rows)
    assert batch.rows == tuple(rows)
    for name in ("input_ids", "labels", "position_ids"):
        assert torch.equal(getattr(batch, name), torch.cat([getattr(stream[row], name) for row in rows], 1))
