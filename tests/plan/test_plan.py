import bisect
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from plan_support import shrink_blocks
from support import (
    X,
    documents_of,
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
from megatron_mmdata import _native
from megatron_mmdata.plan import windows
from megatron_mmdata.plan.blend import integer_weights, normalize


@pytest.mark.parametrize(
    "size", sorted({2**bits + step for bits in (0, 1, 2, 4, 8, 12, 16, 18) for step in (-1, 0, 1)})
)
def test_the_shuffle_is_a_bijection(size):
    order = _native.permutation(size, 7, 0, size)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(_native.permutation(size, 7, size // 3, size // 2), order[size // 3 :][: size // 2])
    if size > 4000:
        places, limit = np.arange(size), 5 / size**0.5
        assert abs(np.mean(order % 2 == places % 2) - 0.5) < limit
        assert abs(np.corrcoef(order, places)[0, 1]) < limit and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < limit


@pytest.mark.parametrize(
    "shuffle", [lambda key: _native.permutation(4, key, 0, 4), lambda key: _native.shuffled(4, key)]
)
def test_every_small_order_is_as_likely(shuffle):
    counts = Counter(tuple(shuffle(key)) for key in range(12000))
    assert len(counts) == 24 and sum((count - 500) ** 2 / 500 for count in counts.values()) < 60


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@pytest.mark.parametrize("align", [1, 4])
def test_each_token_is_a_label_once_an_epoch(tmp_path, packing, align):
    documents = numbered([0, 1, 15, 16, 17, 160, *random_lengths(60, 40)])
    recipe = ids_recipe(tmp_path, documents, shards=3, packing=packing, align=align)
    rows = len(mm.Stream(recipe, once=True))
    epochs = take(recipe, 3, micro_batch_size=rows)
    for batch in epochs:
        trained = batch.labels != X
        assert sorted(batch.labels[trained].tolist()) == [token for document in documents for token in document[1:]]
        assert (batch.labels[trained] == batch.input_ids[trained] + 1).all()  # never padding, nor the next document
        assert sorted(token for ids in segments(batch) for token in ids) == [t for d in documents for t in d]
    assert len({tuple(batch.input_ids[0].tolist()) for batch in epochs}) == 3


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@pytest.mark.parametrize("shuffle", ["corpus", "shards"])
def test_epochs_of_many_blocks_and_windows(tmp_path, monkeypatch, packing, shuffle):
    shrink_blocks(monkeypatch, window_segments=20)
    documents = numbered(random_lengths(300, 24))
    recipe = ids_recipe(tmp_path, documents, shards=11, packing=packing, shuffle=shuffle)
    rows = take(recipe, 1300)
    tokens, everything = [token for row in rows for ids in segments(row) for token in ids], sum(documents, [])  # noqa: RUF017
    for epoch in range(3):
        assert sorted(tokens[epoch * len(everything) :][: len(everything)]) == everything
    stream = mm.Stream(recipe)
    for row in [1299, 0, *random.Random(0).sample(range(1300), 200)]:
        assert stream[row].input_ids.tolist() == rows[row].input_ids.tolist()


def test_every_part_of_every_document_is_found(tmp_path):
    """Long runs of empty documents, and documents of hundreds of parts."""
    rng = random.Random(0)
    lengths = [rng.choice([0, 0, 1, 4, 5, 9]) for _ in range(3000)] + [0] * 2000 + [4 * 64, 4 * 700 + 1, 0, 3]
    offsets = np.cumsum([0, *lengths])
    shards = [_native.Shard(np.zeros(offsets[-1], np.uint8), offsets, number) for number in range(2)]
    window = _native.Block(shards, (0, 2**32), 4, _native.Overlong.split, False).in_order(0)
    parts = [
        (number, start, min(4, size - start)) for number, size in enumerate(lengths) for start in range(0, size, 4)
    ]
    assert [window.segments(row)[0] for row in range(len(window))] == [(s, *part) for s in range(2) for part in parts]


def test_best_fit_is_best_fit_decreasing_under_shuffle_shards(tmp_path):
    lengths, rooms = random_lengths(600, 5000), []
    for length in sorted(lengths, reverse=True):
        place = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(place) if place < len(rooms) else 9000) - length)
    recipe = ids_recipe(tmp_path, [[7] * length for length in lengths], seq_length=9000, shuffle="shards")
    assert sorted(9000 - batch.tokens for batch in one_pass(recipe)) == rooms


def test_concat_fills_every_row_but_one(tmp_path):
    filled = sorted(
        batch.tokens for batch in one_pass(ids_recipe(tmp_path, numbered(random_lengths(99, 40)), packing="concat"))
    )
    assert set(filled[1:]) == {16}


def test_overlong_documents(tmp_path, caplog):
    short, long = numbered([16, 17])
    assert documents_of(ids_recipe(tmp_path, [short, long], overlong="truncate")) == [short, long[:16]]
    assert documents_of(ids_recipe(tmp_path, [short, long], overlong="drop")) == [short]
    assert "are longer than `seq_length` (16): 1 left out" in caplog.text
    masked = ids_recipe(tmp_path, [[1, *long, 2], long], objective="mlm", overlong="truncate")
    assert documents_of(masked) == [[1, *long[:14], 2], long[:16]]
    with pytest.raises(mm.DataError, match="`overlong` is drop"):
        mm.Stream(ids_recipe(tmp_path, [long], overlong="drop"))


def test_mlm_keeps_cls_and_sep_on_what_it_cuts(tmp_path):
    write_parquet(tmp_path / "a.parquet", ["abcdefg"])
    settings = {"seq_length": 5, "tokenizer": "bytes", "objective": "mlm", "sources": "a.parquet"}
    truncate = mm.Recipe.from_dict(settings | {"overlong": "truncate"}, folder=tmp_path)
    assert documents_of(truncate) == [[258, *b"abc", 259]]
    split = mm.Recipe.from_dict(settings | {"overlong": "split"}, folder=tmp_path)
    assert documents_of(split) == [[258, *part, 259] for part in (b"abc", b"def", b"g")]


@pytest.mark.parametrize("seed", range(12))
def test_every_prefix_of_a_blend_is_within_two_rows(seed):
    rng = random.Random(seed)
    weights = [[rng.random() ** 4 + 1e-4 for _ in range(51)], [1] * 33, [1.618**n for n in range(14)]][min(seed % 6, 2)]
    shares = np.array(weights) / sum(weights)
    mixture, counts = _native.Blend(integer_weights(normalize(weights))), np.zeros(len(weights))
    for row in range(5000):
        [(source, its_row, _)] = mixture.ranges(row, 1)
        assert its_row == counts[source]
        counts[source] += 1
        assert np.abs(counts - shares * (row + 1)).max() < 2
    for source, its_row, _ in mixture.ranges(10**13, 50):
        assert abs(its_row - Fraction(shares[source]) * 10**13) < 55


def two_sources(folder, weights=(None, None), **keys):
    write_parquet(folder / "a.parquet", ids=numbered([16] * 10, 1000))
    write_parquet(folder / "b.parquet", ids=numbered([8] * 60, 5000))
    sources = [{"path": f"{name}.parquet", "weight": weight} for name, weight in zip("ab", weights, strict=True)]
    return mm.Recipe.from_dict(ids_settings(folder, [], sources=sources, **keys), folder=folder)


def test_weights_change_the_shares_and_not_a_sources_own_order(tmp_path):
    def rows_of_a(weights):
        return [
            ids for batch in take(two_sources(tmp_path, weights), 400) if (ids := batch.input_ids[0].tolist())[0] < 5000
        ]

    by_rows, weighted, alone = rows_of_a((None, None)), rows_of_a((7, 3)), rows_of_a((1, 0))
    assert (len(by_rows), len(weighted), len(alone)) == (100, 280, 400)
    assert by_rows == weighted[:100] and weighted == alone[:280] == rows_of_a((0.7, 0.3))
    assert len(documents_of(two_sources(tmp_path, (1, 0)))) == 70


def test_splits_are_disjoint_and_do_not_depend_on_the_seed(tmp_path):
    documents = numbered([3] * 4000)

    def splits(**keys):
        recipe = ids_recipe(tmp_path, documents, shards=4, **{"split": {"valid": 0.1, "test": 0.05}, **keys})
        return [documents_of(recipe, split) for split in ("train", "valid", "test")]

    train, valid, test = splits()
    assert sorted(train + valid + test) == documents and 330 < len(valid) < 470 and 150 < len(test) < 250
    assert splits(seed=9, seq_length=32) == [train, valid, test]
    assert splits(split={"valid": 0.2, "test": 0.05})[2] == test


def test_a_source_may_be_a_split(tmp_path):
    write_parquet(tmp_path / "held.parquet", ids=[[5, 6]])
    sources = [{"path": "ids", "weight": 2}, {"path": "held.parquet", "split": "valid"}]
    recipe = ids_recipe(tmp_path, [[7, 8]], sources=sources)
    assert (documents_of(recipe), documents_of(recipe, "valid")) == ([[7, 8]], [[5, 6]])
    with pytest.raises(mm.RecipeError, match="no test split"):
        mm.Stream(recipe, "test")
    with pytest.raises(mm.DataError, match="no document in the test split"):
        mm.Stream(ids_recipe(tmp_path, [[7, 8]], split={"test": 1e-9}), "test")


def test_a_far_row_of_a_small_source_is_at_hand(tmp_path):
    documents = numbered([16] * 5)
    [batch] = take(ids_recipe(tmp_path, documents), 1, consumed=10**15, micro_batch_size=5)
    assert sorted(segments(batch)) == documents


def test_a_resume_does_not_plan_again_what_came_before(tmp_path, monkeypatch, packed_windows):
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", 100)
    recipe = ids_recipe(tmp_path, numbered(random_lengths(40_000, 14)), shards=3)

    def resume():
        packed_windows.clear()
        return take(recipe, 1, consumed=30_000)[0].input_ids.tolist(), len(set(packed_windows))

    row, planned = resume()
    assert planned > 600 and resume() == (row, 1)
    [file] = tmp_path.rglob("*.rows")
    file.write_bytes(file.read_bytes()[:99] + b"\xff" + file.read_bytes()[100:] + bytes(8))
    assert resume() == (row, planned) and resume() == (row, 1)
