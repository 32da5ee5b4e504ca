import itertools
import math
import sys
from itertools import accumulate, pairwise

import pytest
import torch
from support import PAD, TESTS, X, ids_recipe, numbered, one_pass, random_lengths, run, segments, take, zigzag

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.batch import batch as packed_seq

P = PAD


def cp(rank, size=2, **others):
    return mm.Topology(cp_rank=rank, cp_size=size, **others)


def test_two_documents_at_cp_2(tmp_path):
    recipe = ids_recipe(tmp_path, [[1, 2, 3, 4, 5], [6, 7, 8]], seq_length=12)
    [first], [second] = (take(recipe, 1, topology=cp(rank)) for rank in range(2))
    assert (first.input_ids.tolist(), first.labels.tolist()) == ([[1, 2, P, P, 6, P]], [[2, 3, X, X, 7, X]])
    assert (second.input_ids.tolist(), second.labels.tolist()) == ([[3, 4, 5, P, 7, 8]], [[4, 5, X, X, 8, X]])
    for batch in (first, second):
        assert (batch.cu_seqlens.tolist(), batch.cu_seqlens_padded.tolist(), batch.max_seqlen) == (
            [0, 5, 8],
            [0, 8, 12],
            8,
        )


def plain_batch(rows, layout, pad, align, multiple, seq_length):
    """The batch as the documentation describes it. `rows` holds each row's documents."""

    def rounded(value, unit):
        return math.ceil(value / unit) * unit

    if pad == "tight" and layout == "thd":
        rows = [[document for row in rows for document in row]]
    used = [sum(rounded(len(document), align) for document in row) for row in rows]
    width = rounded(max(1, *used), multiple) if pad == "tight" else seq_length
    ids, labels, real, lengths, slots = [], [], [], [], []
    for row, taken in zip(rows, used, strict=True):
        for document in row:
            gap = rounded(len(document), align) - len(document)
            ids += document + [P] * gap
            labels += document[1:] + [X] * (gap + 1)
            real += [True] * len(document) + [False] * gap
            lengths.append(len(document))
            slots.append(len(document) + gap)
        if rest := width - taken:
            ids, labels, real = ids + [P] * rest, labels + [X] * rest, real + [False] * rest
            lengths.append(rest)
            slots.append(rest)
    positions = [position for size in slots for position in range(size)]
    per_token = {"input_ids": ids, "labels": labels, "position_ids": positions, "attention_mask": real}
    return per_token, [0, *accumulate(lengths)], [0, *accumulate(slots)], width


@pytest.mark.parametrize(
    ("layout", "pad", "packing", "cp_size"),
    list(itertools.product(["thd", "bshd"], ["fixed", "tight"], ["best_fit", "none"], [1, 2, 3])),
)
def test_every_layout_against_a_plain_reference(tmp_path, layout, pad, packing, cp_size):
    align = 2 * cp_size if cp_size > 1 else 1
    keys = {"layout": layout, "pad": pad, "packing": packing, "align": align, "seq_length": 48}
    recipe = ids_recipe(tmp_path, numbered(random_lengths(40, 30)), **keys)
    stream = mm.Stream(recipe, once=True)
    multiple = math.lcm(align, 4 * cp_size)
    for cp_rank in range(cp_size):
        topology = cp(cp_rank, cp_size, tp_size=4, sequence_parallel=True, dp_rank=1, dp_size=2)
        for batch in one_pass(recipe, micro_batch_size=3, topology=topology):
            rows = [segments(stream[row]) if row >= 0 else [] for row in batch.rows]
            expected, real, padded, width = plain_batch(rows, layout, pad, align, multiple, 48)
            assert (batch.cu_seqlens.tolist(), batch.cu_seqlens_padded.tolist()) == (real, padded)
            assert batch.max_seqlen == max(end - start for start, end in pairwise(padded))
            cuts = padded if layout == "thd" else range(0, padded[-1] + 1, width)
            if layout == "thd":
                assert batch.attention_mask is None and expected.pop("attention_mask")
            for name, values in expected.items():
                assert getattr(batch, name).flatten().tolist() == (
                    zigzag(values, cuts, cp_rank, cp_size) if cp_size > 1 else values
                )
                assert len(getattr(batch, name)) == (1 if layout == "thd" else 3)
            assert torch.equal(batch.loss_mask, (batch.labels != X).float())


def test_types(tmp_path):
    [batch] = take(ids_recipe(tmp_path, [[5, 6]], layout="bshd"), 1)
    types = {name: value.dtype for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
    assert types == {
        **dict.fromkeys(("input_ids", "labels", "position_ids"), torch.int64),
        **dict.fromkeys(("cu_seqlens", "cu_seqlens_padded"), torch.int32),
        "loss_mask": torch.float32,
        "attention_mask": torch.bool,
    }
    assert (type(batch.max_seqlen), batch.rows, batch.media, batch.packed_seq_params()) == (int, (0,), {}, None)


def test_a_topology_that_does_not_fit_gets_the_nearest_values(tmp_path):
    for keys, topology, message in [
        ({"seq_length": 18}, cp(0), "`seq_length` 16 or 20"),
        ({"align": 6, "seq_length": 24}, cp(0), "`align` 4 or 8"),
        ({"seq_length": 20}, cp(0, tp_size=4, sequence_parallel=True), "`seq_length` 16 or 24"),
    ]:
        with pytest.raises(mm.RecipeError, match=message):
            mm.Loader(ids_recipe(tmp_path, [[5]], **keys), topology=topology)


@pytest.mark.parametrize("with_engine", [False, True])
def test_transformer_engine_is_told_of_padding(tmp_path, monkeypatch, with_engine):
    pytest.importorskip("megatron.core")
    monkeypatch.setattr(packed_seq, "_has_transformer_engine", lambda: with_engine)

    def sees_padding(params):
        """As Transformer Engine decides: if it is not told, by identity (2.17) or by all but the last entries (2.8)."""
        if getattr(params, "pad_between_seqs", None) is not None:
            return params.pad_between_seqs
        newer = params.cu_seqlens_q_padded is not params.cu_seqlens_q
        older = not torch.equal(params.cu_seqlens_q_padded[:-1], params.cu_seqlens_q[:-1])
        assert older == newer or not with_engine
        return newer

    for lengths, padded in (([4, 3], True), ([4, 4], False)):
        [batch] = take(ids_recipe(tmp_path, numbered(lengths), seq_length=8, objective="mlm"), 1, topology=cp(0))
        params = batch.packed_seq_params()
        assert sees_padding(params) == padded and (params.qkv_format, params.max_seqlen_q) == ("thd", 4)
        assert (params.cu_seqlens_kv[:3].tolist(), params.cu_seqlens_kv_padded[:3].tolist()) == (
            [0, 4, sum(lengths)],
            [0, 4, 8],
        )


@pytest.mark.parametrize("simd", [simd for simd in ("baseline", "avx2") if simd != _native.simd])
def test_every_instruction_set_gives_the_golden_stream(simd):
    """test_golden.py itself runs on the best that this machine has."""
    output = run([sys.executable, "-m", "pytest", "-q", TESTS / "stream" / "test_golden.py"], env={"MMDATA_SIMD": simd})
    assert "passed" in output
