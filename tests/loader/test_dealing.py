"""`Loader(global_batch_size=...)`. Costs are worked out again from the tensors that the ranks got."""

import json
import random
from argparse import Namespace
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from media_support import IMAGE_ID, captioned, flat, image_recipe, write_tar
from support import assert_same, ids_recipe, ids_settings, numbered, random_lengths, segments, take, write_bin

import megatron_mmdata as mm
from megatron_mmdata.keys import digest_of
from megatron_mmdata.plan import windows


def ranks_of(recipe, dp, count, **options):
    """[micro-batch][rank]."""
    found = [take(recipe, count, topology=mm.Topology(dp_rank=rank, dp_size=dp), **options) for rank in range(dp)]
    return list(zip(*found, strict=True))


def rows_in(micro_batches):
    return [row for ranks in micro_batches for batch in ranks for row in batch.rows]


def slowest(micro_batches, cost, per_step):
    """Over the mean, if the ranks meet at each step and at each micro-batch."""
    costs = np.array([list(map(cost, ranks)) for ranks in micro_batches], float)
    by_step = costs.reshape(-1, per_step, costs.shape[1]).sum(1)
    return [each.max(1).mean() / each.mean() for each in (by_step, costs)]


def of_8b(batch):
    return batch.slots + float(batch.cu_seqlens.diff().double().square().sum()) / 57_000


@pytest.fixture
def small(tmp_path):
    return ids_recipe(tmp_path, numbered(random_lengths(300, 24)))


def test_long_documents_are_even_in_each_step_and_each_micro_batch(tmp_path):
    lengths = np.random.default_rng(0).lognormal(8.5, 1.3, 3000).astype(int) + 1
    write_bin(tmp_path / "a", [np.full(length, 7) for length in lengths], np.uint16)
    recipe = mm.Recipe.from_dict({"seq_length": 131072, "tokenizer": {"vocab_size": 9}, "sources": tmp_path / "a.bin"})
    stream = mm.Stream(recipe)
    costs = [of_8b(stream[row]) for row in range(256)]

    def slowest_of(**options):
        rows = [
            [batch.rows[0] for batch in take(stream, 8, topology=mm.Topology(dp_rank=rank, dp_size=32), **options)]
            for rank in range(32)
        ]
        return slowest(list(zip(*rows, strict=True)), costs.__getitem__, 8)

    (step, _), (dealt, dealt_at_each) = slowest_of(), slowest_of(global_batch_size=256)
    assert step > 1.2 and dealt < 1.02 and dealt_at_each < 1.1
    with mm.Loader(stream, topology=mm.Topology(dp_size=32), global_batch_size=256, workers=0) as loader:
        next(loader)
        assert [loader.stats()[key] for key in ("imbalance", "imbalance_undealt")] == pytest.approx([dealt, step], 1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_a_step_has_the_same_rows_and_resumes_from_any_micro_batch(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", 16)
    rng = random.Random(seed)
    dp, size, per_step, once = rng.randint(1, 3), rng.randint(1, 3), rng.randint(2, 3), seed % 3 == 0
    keys = {"layout": rng.choice(["thd", "bshd"]), "pad": rng.choice(["fixed", "tight"])}
    keys["sources"] = [{"path": "ids", "name": name, "weight": rng.randint(1, 9)} for name in "abc"]
    keys["phases"] = [{"from_row": rng.randint(1, 20), "seq_length": 32}] if seed % 2 and not once else []
    stream = mm.Stream(ids_recipe(tmp_path, numbered(random_lengths(30, 20, seed)), **keys), once=once)
    batch_size, count = dp * size * per_step, None if once else 3 * per_step
    options = {"micro_batch_size": size, "global_batch_size": batch_size, "cost": mm.Cost(pair=1)}
    dealt, plain = ranks_of(stream, dp, count, **options), ranks_of(stream, dp, count, micro_batch_size=size)
    assert len(dealt) == len(plain)
    for first in range(0, len(plain), per_step):
        assert sorted(rows_in(dealt[first : first + per_step])) == sorted(rows_in(plain[first : first + per_step]))
    for batch in (batch for ranks in dealt for batch in ranks):
        assert segments(batch) == [ids for row in batch.rows if row >= 0 for ids in segments(stream[row])]
    with mm.Loader(stream, topology=mm.Topology(dp_rank=dp - 1, dp_size=dp), **options) as loader:
        for taken in range(min(len(dealt), 2 * per_step)):
            state, left = json.loads(json.dumps(loader.state_dict())), None if once else count - taken
            assert rows_in(ranks_of(stream, dp, left, state=state, **options)) == rows_in(dealt[taken:])
            rest = sorted(row for row in rows_in(dealt[taken:]) if row >= 0)
            assert sorted(rows_in(ranks_of(stream, 1, None if once else len(rest), state=state))) == rest
            assert_same(next(loader), dealt[taken][-1])


def test_what_cannot_resume_exactly_is_refused(small):
    options = {"topology": mm.Topology(dp_size=2), "global_batch_size": 12, "cost": mm.Cost(pair=1)}
    with mm.Loader(small, **options) as loader:
        next(loader)
        within = loader.state_dict()
        for _ in range(5):
            next(loader)
        between = loader.state_dict()
    assert between["rest_of_step"] == []
    assert sorted(rows_in(ranks_of(small, 4, 2, state=between, global_batch_size=8))) == list(range(12, 20))
    assert sorted(rows_in(ranks_of(small, 4, 2, consumed=2, global_batch_size={2: 8}))) == list(range(2, 10))
    for changes, message in [
        ({"state": within, "topology": mm.Topology(dp_size=3)}, "within a step"),
        ({"state": within | {"rest_of_step": [3, 3]}}, "damaged"),
        ({"consumed": 2}, r"no step .* begins.*\{2: 12\}"),
        ({"global_batch_size": 7}, "multiple of 2"),
        ({"global_batch_size": {}}, "whole number"),
        ({"global_batch_size": None}, "Pass `global_batch_size` too"),
        ({"cost": 3}, "Give a Cost"),
        ({"cost": lambda *_: float("nan")}, "returned nan"),
    ]:
        with pytest.raises(mm.RecipeError, match=message):
            take(small, 1, **options | changes)


def test_a_ramp_up_changes_the_size_at_the_next_step(small):
    dealt = rows_in(ranks_of(small, 2, 14, global_batch_size={0: 4, 6: 8, 15: 12}, cost=mm.Cost(pair=1)))
    assert dealt != list(range(28))
    assert [sorted(dealt[:end]) for end in (4, 8, 16, 28)] == [list(range(end)) for end in (4, 8, 16, 28)]


def test_the_deal_is_pinned_since_show_works_it_out_again(small):
    dealt = ranks_of(
        replace(small, shuffle="shards"), 4, 16, micro_batch_size=2, global_batch_size=64, cost=mm.Cost(pair=1)
    )
    assert digest_of(rows_in(dealt))[:16] == "3e8a28550e338490"


def test_whole_micro_batches_and_a_cost_of_ones_own(small):
    def documents(batch):
        return len(batch.documents) ** 2

    options = {"global_batch_size": 64, "cost": lambda lengths, _: len(lengths) ** 2}
    assert slowest(ranks_of(small, 4, 32, **options), documents, 16)[0] < 1.05
    assert slowest(ranks_of(small, 4, 32), documents, 16)[0] > 1.15
    whole = ranks_of(small, 4, 8, micro_batch_size=2, whole_micro_batches=True, **options)
    assert sorted(batch.rows for ranks in whole for batch in ranks) == [(row, row + 1) for row in range(0, 64, 2)]
    assert rows_in(whole) != list(range(64))


def test_padded_rows_of_like_length_go_together(tmp_path):
    recipe = ids_recipe(tmp_path, numbered(random_lengths(64, 16)), layout="bshd", pad="tight", packing="none")
    dealt, plain = (ranks_of(recipe, 2, 8, micro_batch_size=4, global_batch_size=size) for size in (64, None))
    assert sum(batch.slots for ranks in dealt for batch in ranks) < 0.75 * sum(b.slots for r in plain for b in r)


def test_the_encoders_work_is_counted_in_split_documents_too(tmp_path):
    rng, seen = random.Random(0), []
    (tmp_path / "a.png").write_bytes(captioned([9])[0][1])
    texts = ["".join(rng.choices(["<image>", "some words "], [1, 3], k=rng.randint(1, 16))) for _ in range(200)]
    lines = [json.dumps({"text": text, "image": ["a.png"] * text.count("<image>")}) for text in texts]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    stream = mm.Stream(image_recipe(tmp_path / "a.jsonl", overlong="split"))

    def placeholders(batch):
        return int((batch.input_ids == IMAGE_ID).sum())

    take(stream, 1, topology=mm.Topology(dp_size=2), global_batch_size=128, cost=lambda *row: seen.append(row) or 1)
    assert seen == [([len(ids) for ids in segments(stream[n], pad=257)], placeholders(stream[n])) for n in range(128)]
    assert slowest(ranks_of(stream, 8, 16, global_batch_size=64), placeholders, 8)[0] < 1.1
    assert slowest(ranks_of(stream, 8, 16), placeholders, 8)[0] > 1.25


@pytest.mark.parametrize("run", [2, 8])
def test_buckets_hold(tmp_path, run):
    path = write_tar(tmp_path / "a.tar", captioned(range(20), (30, 31)) + captioned(range(95, 115), (90, 20)))
    buckets = {"buckets": [[8, 8], {"size": [4, 16], "tokens": 5}], "bucket_run": run}
    recipe = image_recipe(path, buckets, packing="none", pad="tight")
    dealt = ranks_of(recipe, 2, 16, micro_batch_size=2, global_batch_size=32)
    assert sorted(rows_in(dealt)) == list(range(64)) != rows_in(dealt)
    shapes = [{batch.media["pixel_values"].shape for batch in ranks} for ranks in dealt]
    assert set.union(*shapes) == {(2, 3, 8, 8), (2, 3, 4, 16)} and (run == 2 or max(map(len, shapes)) == 1)


@pytest.mark.parametrize("seed", range(12))
def test_a_state_from_any_batch_of_a_step_with_buckets_resumes(tmp_path, seed):
    rng = random.Random(seed)
    # The first is a step of 256 rows on 8 ranks, which joins rows from many runs of one bucket.
    dp, size, per_rank = (
        (8, 2, 16) if seed == 0 else (rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 4]), rng.randint(2, 6))
    )
    members = []
    for number in range(rng.randint(60, 90)):
        picture = flat(number, rng.choice([(30, 31), (90, 20), (20, 90)]))
        members += [(f"{number}.png", picture), (f"{number}.txt", "x" * rng.randint(1, 50))]
    shapes = [[8, 8], {"size": [4, 16], "tokens": 5}, [16, 4]][: 2 + seed % 2]
    buckets = {"buckets": shapes, "bucket_run": 16 if seed == 0 else dp * size * rng.choice([1, 2, 4])}
    keys = {"packing": "none", "pad": "tight", "layout": rng.choice(["thd", "bshd"])}
    recipe = image_recipe(write_tar(tmp_path / "a.tar", members), buckets, **keys)
    stream = mm.Stream(recipe, once=seed % 3 == 2)
    options = {"micro_batch_size": size, "global_batch_size": dp * size * per_rank, "workers": 0}
    options |= {"topology": mm.Topology(dp_rank=rng.randrange(dp), dp_size=dp), "whole_micro_batches": seed == 7}

    expected = [batch.rows for batch in take(stream, 2 * per_rank + 1, **options)]
    state = None
    for taken in range(len(expected)):  # each Loader saves again within the step that it has resumed
        with mm.Loader(stream, state=state, **options) as loader:
            assert next(loader).rows == expected[taken]
            state = json.loads(json.dumps(loader.state_dict()))
            assert [batch.rows for batch in islice(loader, 2)][: len(expected) - taken - 1] == expected[taken + 1 :][:2]


def test_larger_micro_batches_that_would_mix_buckets_are_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", captioned(range(20), (30, 31)) + captioned(range(95, 115), (90, 20)))
    recipe = image_recipe(path, {"buckets": [[8, 8], [4, 16]], "bucket_run": 2}, packing="none")
    shapes = [batch.media["pixel_values"].shape for batch in take(recipe, 8)]
    other = next(row for row in range(8) if shapes[row] != shapes[0])
    with mm.Loader(recipe, consumed=8, workers=0) as loader:
        state = loader.state_dict() | {"consumed": 6}
    assert take(recipe, 1, state=state | {"rest_of_step": [1, 0]}, micro_batch_size=2)[0].rows == (1, 0)
    with pytest.raises(mm.RecipeError, match="would mix buckets"):
        take(recipe, 1, state=state | {"rest_of_step": [0, other]}, micro_batch_size=2)


def test_pairs_hold(tmp_path):
    rng = random.Random(0)
    pairs = [{"prompt": f"{n} ", "chosen": "a" * rng.randint(1, 20), "rejected": "b" * 9} for n in range(99)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    recipe = mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "bytes", "sources": tmp_path / "a.jsonl"})
    dealt = ranks_of(recipe, 2, 4, micro_batch_size=2, global_batch_size=16, cost=mm.Cost(pair=1))
    assert rows_in(dealt) != list(range(16))
    for batch in (batch for ranks in dealt for batch in ranks):
        texts = [bytes(ids[:-1]).split() for ids in segments(batch, pad=257)]
        assert 2 * len(batch.pairs) == len(texts)
        assert all(texts[a][0] == texts[b][0] and texts[b][1] == b"b" * 9 for a, b in batch.pairs.tolist())


def test_a_step_in_many_windows_packs_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", 16)
    settings = ids_settings(tmp_path, numbered(random_lengths(900, 16)))
    stream = mm.Stream(mm.Recipe.from_dict(settings, folder=tmp_path))
    with mm.Loader(stream, topology=mm.Topology(dp_size=2), global_batch_size=256, cost=mm.Cost(pair=1)) as loader:
        rows = [next(loader).rows for _ in range(100)]
        found = [stream.plan.locate(each)[0].range[0] for each in rows]
        assert 8 < len(set(map(id, found))) < 40


def test_a_models_cost():
    llama = {"hidden_size": 4096, "num_layers": 32, "num_attention_heads": 32, "num_query_groups": 8, "swiglu": True}
    llama |= {"ffn_hidden_size": 14336, "vocab_size": 128256}
    full, usual = mm.Cost.of_model(Namespace(**llama)), mm.Cost()
    assert (full.pair, full.media_token) == pytest.approx((usual.pair, usual.media_token), 0.02)
    windowed = mm.Cost.of_model(llama, window_size=(1023, 0), window_attn_skip_freq=4)
    assert (windowed.pair, windowed.window_pair) == pytest.approx((full.pair / 4, full.pair * 3 / 4))
    assert windowed.window == 1024
    with pytest.raises(mm.RecipeError, match="hidden_size"):
        mm.Cost.of_model(num_layers=2)


def test_a_sliding_window_makes_long_documents_cheaper(small):
    def near_pairs(batch):
        return sum(min(place + 1, 3) for length in batch.cu_seqlens.diff().tolist() for place in range(length))

    cost = mm.Cost(pair=0, window_pair=100, window=3)
    dealt = ranks_of(small, 4, 4, global_batch_size=16, cost=cost)
    with mm.Loader(small, topology=mm.Topology(dp_size=4), global_batch_size=16, cost=cost) as loader:
        assert loader.stats()["imbalance"] == pytest.approx(slowest(dealt, near_pairs, 4)[0], 1e-3)
