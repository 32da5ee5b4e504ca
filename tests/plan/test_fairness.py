"""Every step is a fair sample of its source. benchmarks/fairness.py measures the same through whole streams."""

import hashlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_mmdata import _native
from megatron_mmdata.plan.blend import Schedule, blends_of
from megatron_mmdata.plan.blocks import MAX_UNITS, Blocks, Shuffle
from megatron_mmdata.plan.estimates import SourceSize, estimate_run, fairness_of
from megatron_mmdata.plan.supply import Gate

UNIT = 2 << 20
SIZES = {
    "equal": lambda rng: rng.normal(UNIT, UNIT / 30, 3000),
    "unequal": lambda rng: UNIT * rng.lognormal(0, 0.7, 3000),
    "tiny": lambda rng: np.full(3000, 900),
    "empty": lambda rng: np.where(rng.random(4000) < 0.4, 0, UNIT),
    "by topic": lambda rng: np.repeat(UNIT * rng.choice([0.05, 0.3, 1, 1.4], 16), 250),
}


def blocks_of(sizes, key=0, shuffle=None, units=None):
    """The gate has no index, and raises if it is asked for one."""
    gate = Gate(SimpleNamespace(documents=[None] * len(sizes), sizes=[int(size) for size in sizes]))
    return Blocks(gate, shuffle or Shuffle.of_corpus(UNIT), key, units or [[0, len(sizes)]])


def epoch_of(blocks, epoch, first=0):
    numbers = itertools.takewhile(lambda block: blocks.has(epoch, block), itertools.count(first))
    return [list(blocks.get(epoch, block)) for block in numbers]


@pytest.mark.parametrize("shape", SIZES)
def test_every_block_has_the_mix_of_its_source(shape):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        sizes = SIZES[shape](rng)
        topics = np.searchsorted(rng.dirichlet(np.full(16, 4)).cumsum() * len(sizes), np.arange(len(sizes)) + 0.5)
        mix = np.bincount(topics, sizes) / sizes.sum()
        first, second = (epoch_of(blocks_of(sizes, seed), epoch) for epoch in range(2))
        distances = [
            np.abs(np.bincount(topics[block], sizes[block], 16) / sizes[block].sum() - mix).sum() / 2
            for block in first + second
        ]
        assert distances[0] < 0.08 and max(distances[min(3, len(first) - 1) :]) < 0.025
        assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(len(sizes)))
        assert first[-1] != second[-1]


def test_blocks_double_up_to_a_bound_and_only_the_first_epoch_starts_small():
    def lengths(sizes, epoch=0):
        return [len(block) for block in epoch_of(blocks_of(sizes), epoch)]

    assert lengths([UNIT] * 2500) == [96, 192, 384, 576, 576, 676]
    assert lengths([UNIT] * 2500, epoch=1) == [576, 576, 576, 772]
    assert lengths([UNIT] * 191) == [191] and lengths([100] * 1023) == [1023] and lengths([100] * 1024) == [512, 512]
    assert lengths([2 << 30] * 400) == [96, 96, 96, 112]
    assert max(lengths([1 << 40] + [UNIT] * 20_000)) < 2 * MAX_UNITS


@pytest.mark.parametrize("share_read", [0.0, 0.5, 0.9])
def test_added_units_are_spread_over_all_that_is_left_of_the_epoch(share_read):
    sizes = [UNIT] * 4000
    before = blocks_of(sizes, units=[[0, 3000]])
    begun = set(before.get(0, 2))
    after, _ = blocks_of(sizes).going_on_from(before.mark(0, 2), share_read)
    blocks = epoch_of(after, 0, first=2)
    assert sorted(itertools.chain(before.get(0, 0), before.get(0, 1), *blocks)) == list(range(4000))
    unread = [[1 - share_read if unit in begun else 1 for unit in block] for block in blocks]
    expected = 1000 / sum(map(sum, unread))
    for block, amounts in zip(blocks, unread, strict=True):
        assert sum(unit >= 3000 for unit in block) / sum(amounts) == pytest.approx(expected, abs=0.02)


def packed(lengths, seq_length, mixes_lengths, key=0, packing="best_fit", align=1, max_documents=None):
    offsets = np.cumsum([0, *lengths])
    shard = _native.Shard(np.zeros(offsets[-1], np.uint8), offsets)
    block = _native.Block([shard], (0, 2**32), seq_length, _native.Overlong.truncate, False)
    return block.window(0, len(block), _native.Packing[packing], align, key, 0, max_documents, mixes_lengths)


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("seq_length", [32_768, 131_072])
def test_any_run_of_rows_has_as_even_a_number_of_documents_as_a_global_shuffle(seq_length, packing):
    lengths = np.random.default_rng(0).lognormal(6, 1, 2 * seq_length).astype(int) + 1
    window = packed(lengths, seq_length, True, packing=packing)
    counts = np.array([window.segment_count(row, 1) for row in range(len(window))])
    assert window.tokens(len(window)) / len(window) / seq_length > 0.999
    for rows in (1, 3, 8, 32):
        by_chance = np.bincount(lengths.cumsum() // (rows * seq_length))[:-1].std()
        assert np.convolve(counts, np.ones(rows), "valid").std() < 1.5 * by_chance
    # No data-parallel rank is left with the rows of long documents, whose attention costs most.
    steps = counts[: len(counts) // 64 * 64].reshape(-1, 8, 8)
    assert steps.mean(axis=1).std() < 1.3 * counts.std() / 8**0.5


@pytest.mark.parametrize("seed", range(30))
def test_mixed_rows_hold_each_document_once_and_are_no_more_than_those_of_best_fit_decreasing(seed):
    rng = np.random.default_rng(seed)
    seq_length = int(rng.choice([16, 64, 1024]))
    lengths = rng.integers(rng.integers(1, 8), rng.integers(8, seq_length + 2), rng.integers(1, 900))
    limits = {"align": int(rng.choice([1, 8])), "max_documents": [None, 1, 3][seed % 3]}
    window = packed(lengths, seq_length, True, **limits)
    rows = [window.segments(row) for row in range(len(window))]
    assert sorted((document, length) for row in rows for _, document, _, length in row) == list(enumerate(lengths))
    for row in rows:
        assert sum(length + -length % limits["align"] for *_, length in row) <= seq_length
        assert 0 < len(row) <= (limits["max_documents"] or seq_length)
    assert len(packed(lengths, seq_length, True, 1, **limits)) == len(rows)
    assert len(rows) <= len(packed(lengths, seq_length, False, **limits))


def test_the_estimate_of_fairness_tells_the_two_shuffles_apart():
    corpus = fairness_of(blocks_of([UNIT] * 4000), 10_000)
    assert (corpus.units, corpus.first_block_units) == (4000, 96)
    mix = np.full(16, 1 / 16)
    by_chance = np.abs(np.random.default_rng(0).multinomial(10_000, mix, 200) / 10_000 - mix).sum(axis=1).mean() / 2
    assert corpus.global_shuffle == pytest.approx(by_chance, rel=0.1)
    assert by_chance < corpus.once_grown < 1.5 * by_chance < corpus.first_step < 0.07
    assert fairness_of(blocks_of([UNIT] * 256, shuffle=Shuffle.of_shards()), 10_000).once_grown > 0.2


def test_the_estimate_of_a_run_follows_limits_and_lengths():
    blends = blends_of([(0, {"a": 1, "b": 1})], {"a": None, "b": None})
    sizes = {"a": SourceSize(100, 1000, max_epochs=2), "b": SourceSize(500, 4000)}
    assert estimate_run(Schedule(blends, {0: 10, 200: 20}, False, 1), sizes, 1000) == {
        "a": {"rows": 150, "tokens": 2000, "epochs": 2.0},
        "b": {"rows": 850, "tokens": 12_800, "epochs": 3.2},
    }


def test_the_order_of_units_and_of_rows_never_changes():
    """Saved runs rest on these. The inputs come from the extension's own random numbers, which never change either."""
    sizes = (_native.draws(1, 0, 3000, 3 * UNIT) >> _native.draws(2, 0, 3000, 4)).tolist()
    before = blocks_of(sizes, 7, units=[[0, 2500]])
    after, _ = blocks_of(sizes, 7, units=[[0, 40], [50, 3000]]).going_on_from(before.mark(0, 1), 0.25)
    orders = [epoch_of(before, 0), epoch_of(before, 1), epoch_of(after, 0, first=1)]
    lengths = 1 + (_native.draws(3, 0, 5000, 3000) >> _native.draws(4, 0, 5000, 6)).astype(int)
    for seq_length, packing in itertools.product((512, 8192), ("best_fit", "concat")):
        window = packed(lengths, seq_length, True, 5, packing, align=4)
        orders.append([window.segments(row) for row in range(len(window))])
    digests = [hashlib.sha256(repr(order).encode()).hexdigest()[:8] for order in orders]
    assert digests == ["b2809d25", "80b90e60", "db5f0374", "51b5635e", "aa627434", "0dc044f8", "9d3d0f14"]
