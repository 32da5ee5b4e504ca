"""`--dataloader-type single`: workers pass compact rows, and the thread that calls `next` expands them."""

import copy
import dataclasses
import io
import itertools
import multiprocessing
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
from media_support import captioned, image_recipe, levels_in, write_tar
from support import assert_same, take
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Subset, default_collate
from trainer_support import flags_for

import megatron_mmdata as mm
from megatron_mmdata.batch.builder import Builder
from megatron_mmdata.loader import parcel
from megatron_mmdata.plugin import dataset as deferred
from megatron_mmdata.plugin.dataset import RowDataset
from megatron_mmdata.plugin.rows import Rows
from megatron_mmdata.stream.reader import Reader

pytestmark = [pytest.mark.megatron, pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")]
COUNTS = (8, 0, 0)
SIDE = 640
"""One picture of this size is too large for the pipe."""


def loaded(dataset, workers=1, batch_size=2, **options):
    return DataLoader(dataset, batch_size, num_workers=workers, timeout=120 if workers else 0, **options)


def as_dict(batch):
    return Rows(tokens=batch.input_ids, pixels=batch.media["pixel_values"])


def pictures(folder, convert=None, side=8, rows=8):
    path = write_tar(folder / "a.tar", captioned(range(10, 10 + rows)))
    recipe = image_recipe(path, {"size": side}, packing="none", layout="bshd")
    return recipe, RowDataset(mm.Stream(recipe), rows, mm.Topology(), convert, True, False)


def text(folder, **flags):
    """Return the provider's dataset, and the tokens of its micro-batches as a Loader gives them."""
    args = flags_for(folder, **flags)
    dataset = mm.provider(COUNTS, args=args)[0]
    return dataset, [batch.input_ids.view(2, -1) for batch in take(dataset.stream, 4, micro_batch_size=2)]


@pytest.fixture
def expansions(monkeypatch):
    """The threads in which this process has expanded a micro-batch. A forked worker that expands one fails."""
    threads, expand, trainer = [], Builder.expand, os.getpid()

    def noted(*arguments, **named):
        assert os.getpid() == trainer, "a worker expanded a micro-batch"
        threads.append(threading.current_thread())
        return expand(*arguments, **named)

    monkeypatch.setattr(Builder, "expand", noted)
    return threads


@pytest.fixture
def pinned(monkeypatch):
    """The tensors that were pinned. Torch is told of a GPU, so that it runs its own pin-memory thread."""
    tensors = []

    def pin(tensor):
        assert tensor.is_cpu, "only a tensor on the host can be pinned"
        tensors.append(tensor.clone())
        return tensors[-1]

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    return tensors


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("convert", [None, as_dict])
def test_bytes_are_pinned_and_the_consumer_expands_them(tmp_path, expansions, pinned, convert, workers):
    recipe, dataset = pictures(tmp_path, convert, SIDE)
    batches = list(loaded(dataset, workers, pin_memory=True))
    assert not expansions
    assert not any(tensor.is_floating_point() for tensor in pinned)
    assert [tuple(each.shape) for each in pinned if each.dtype == torch.uint8] == [(2, SIDE, SIDE, 3)] * 4
    found = [batch if convert else as_dict(batch) for batch in batches]
    assert all(len(rows) == 2 for rows in found) and expansions == [threading.current_thread()] * 4
    for rows, expected in zip(found, take(recipe, 4, micro_batch_size=2), strict=True):
        torch.testing.assert_close(dict(rows), as_dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 1])
def test_only_what_a_dataloader_gives_is_on_the_trainers_device(tmp_path, monkeypatch, pinned, workers):
    monkeypatch.setattr(deferred, "trainer_device", lambda: torch.device("meta"))
    _, dataset = pictures(tmp_path, as_dict)
    rows = next(iter(loaded(dataset, workers, pin_memory=True)))
    assert rows["tokens"].is_meta and rows["pixels"].is_meta and rows["pixels"].shape == (2, 3, 8, 8)
    assert dataset[0]["pixels"].is_cpu
    for collate in (first_and_last, with_a_sum):
        assert next(iter(loaded(dataset, workers, pin_memory=True, collate_fn=collate)))["tokens"].shape[0] == 2


def first_and_last(rows):
    return {"tokens": torch.stack([rows[0]["tokens"], rows[-1]["tokens"]])}


def with_a_sum(rows):
    stacked = default_collate(rows)
    stacked["sum"] = stacked["tokens"].sum()
    return stacked


def test_a_torch_that_pins_a_dicts_values_gets_them_on_the_host(tmp_path, monkeypatch):
    assert deferred.torch_lets_dicts_pin_themselves()
    monkeypatch.setattr(deferred, "torch_lets_dicts_pin_themselves", lambda: False)
    monkeypatch.setattr(deferred, "trainer_device", lambda: torch.device("meta"))
    dataset, expected = text(tmp_path)
    rows = next(iter(loaded(dataset)))
    assert type(rows) is Rows and torch.equal(rows["tokens"], expected[0])


def assigned(rows):
    rows["labels"] = None
    del rows["position_ids"]
    return rows


def stored(rows):
    torch.save(rows, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


FIRST_USES = [
    *(len, bool, list, dict, repr, assigned, stored, copy.copy, copy.deepcopy),
    lambda rows: isinstance(rows, dict),
    lambda rows: "tokens" in rows,
    lambda rows: rows == {},
    lambda rows: rows != {},
    lambda rows: {**rows},
    lambda rows: (lambda **named: named)(**rows),
    lambda rows: rows | {"tokens": 1},
    lambda rows: {"tokens": 1} | rows,
    lambda rows: rows.__ior__({"tokens": 1}),
    lambda rows: (rows.update(tokens=1), rows),
    lambda rows: (rows.clear(), rows),
    lambda rows: (rows.pop("labels"), rows),
    lambda rows: rows.popitem(),
    lambda rows: rows.setdefault("tokens", 1),
    lambda rows: rows.get("tokens"),
    lambda rows: rows.copy(),
    lambda rows: list(rows.keys()),
    lambda rows: list(rows.values()),
    lambda rows: list(rows.items()),
    lambda rows: list(reversed(rows)),
    lambda rows: type(rows)(rows.items()),
    lambda rows: tree_map_only(torch.Tensor, torch.Tensor.double, rows),
    lambda rows: pickle.loads(ForkingPickler.dumps(rows)),
    lambda rows: mm.get_batch(iter([rows]), "hf", device="cpu")[0],
]


def test_whatever_a_script_does_first_it_finds_a_dict(tmp_path):
    dataset, _ = text(tmp_path)
    loader = DataLoader(dataset, batch_sampler=[[0, 1]] * len(FIRST_USES), num_workers=1, timeout=120)
    for use, rows in zip(FIRST_USES, loader, strict=True):
        plain = default_collate([dataset[0], dataset[1]])
        assert repr(use(rows)) == repr(use(plain))


def test_whatever_a_script_does_first_it_finds_a_batch(tmp_path):
    recipe, dataset = pictures(tmp_path)
    [expected] = take(recipe, 1, micro_batch_size=2)
    uses = [copy.copy, copy.deepcopy, stored, dataclasses.replace, lambda batch: batch.to("cpu")]
    uses += [lambda batch: mm.Batch(**vars(batch)), lambda batch: pickle.loads(ForkingPickler.dumps(batch))]
    loader = DataLoader(dataset, batch_sampler=[[0, 1]] * len(uses), num_workers=1, timeout=120)
    for use, batch in zip(uses, loader, strict=True):
        assert isinstance(batch, mm.Batch)
        used = use(batch)
        assert_same(used, expected)
        assert type(used) is mm.Batch and used.documents == expected.documents


@pytest.mark.parametrize("kind", ["single", "external"])
def test_nothing_on_the_way_builds_the_documents_names(tmp_path, monkeypatch, pinned, kind):
    args = flags_for(tmp_path, mmdata_style="batch", dataloader_type=kind, dataloader_inter_document_masking=False)
    monkeypatch.setattr(Reader, "names", lambda _, rows: [f"asked by {os.getpid()} at {moment}"])
    moment = "the start"
    data = mm.provider(COUNTS, args=args)[0]
    batch = next(iter(loaded(data, pin_memory=True)) if kind == "single" else data)
    early = copy.copy(batch)
    mm.get_batch(iter([batch]), "hf", device="cpu")
    late = copy.copy(batch)
    moment = "the end"
    assert batch.documents == early.documents == late.documents == [f"asked by {os.getpid()} at the end"]


def test_a_rerun_gets_the_rows_that_the_first_run_got(tmp_path, monkeypatch, expansions):
    from megatron.core import rerun_state_machine as reruns

    machine = SimpleNamespace(get_mode=lambda: reruns.RerunMode.VALIDATE_RESULTS)
    monkeypatch.setattr(reruns, "get_rerun_state_machine", lambda: machine)
    dataset, expected = text(tmp_path)
    expansions.clear()
    iterator = reruns.RerunDataIterator(iter(loaded(dataset)))
    for _ in range(2):
        for tokens in expected:
            rows = next(iterator)
            assert torch.equal(rows["tokens"], tokens)
            rows["cu_seqlens"] = None
        iterator.rewind()
    assert len(expansions) >= len(expected)


def test_a_scheduler_gets_a_plain_list_that_the_trainer_made(tmp_path, expansions):
    flags = {"sequence_packing_scheduler": "dp_balanced", "calculate_per_token_loss": True}
    dataset = mm.provider(COUNTS, args=flags_for(tmp_path, **flags))[0]
    for collate in (dataset.collate_fn, lambda documents: documents):
        documents = next(iter(loaded(dataset, collate_fn=collate)))
        assert type(documents) is list
        torch.testing.assert_close(documents, dataset[0] + dataset[1], rtol=0, atol=0)


class OpenedInTheWorker:
    def __init__(self, folder):
        self._folder = folder

    def __len__(self):
        return 8

    def __getitems__(self, rows):
        return text(self._folder)[0].__getitems__(rows)


def test_a_dataloader_of_ones_own_gets_the_same_rows(tmp_path):
    dataset, expected = text(tmp_path)
    unpickled = pickle.loads(pickle.dumps(dataset))
    loaders = [
        loaded(unpickled, multiprocessing_context="spawn"),
        loaded(Subset(unpickled, range(8))),
        loaded(OpenedInTheWorker(tmp_path)),
        loaded(unpickled, collate_fn=first_and_last),
        loaded(unpickled, collate_fn=with_a_sum),
        map(default_collate, loaded(unpickled, collate_fn=list)),
    ]
    del dataset
    for loader in loaders:
        assert [rows["tokens"].tolist() for rows in loader] == [tokens.tolist() for tokens in expected]
    backwards = next(iter(loaded(unpickled, collate_fn=lambda rows: default_collate(rows[::-1]))))
    assert torch.equal(backwards["tokens"], expected[0].flip(0))


def test_a_worker_never_overwrites_pixels_that_the_trainer_holds(tmp_path):
    """Every other batch stays compact until the end, and the rest give their memory back at once."""
    recipe, dataset = pictures(tmp_path, side=SIDE, rows=40)
    held, levels = {}, {}
    for row, batch in enumerate(loaded(dataset, batch_size=1)):
        if row % 2:
            held[row] = batch
        else:
            levels[row] = levels_in(batch)
    levels |= {row: levels_in(batch) for row, batch in held.items()}
    assert levels == dict(enumerate(map(levels_in, take(recipe, 40))))


def sent(value):
    return pickle.loads(ForkingPickler.dumps(parcel.packed(value)))


def test_shared_memory_is_used_again_only_after_its_receiver_has_dropped_it():
    levels = itertools.count()

    def send():
        return [sent(torch.full((2 * parcel.MAX_PIPED_BYTES,), next(levels), dtype=torch.uint8))]

    held = send()
    child = multiprocessing.get_context("fork").Process(target=held.clear)
    child.start()
    child.join(60)
    addresses = {send()[0].data_ptr() for _ in range(5)}
    assert len(addresses) == 1 and held[0].data_ptr() not in addresses and not held[0].any()


@pytest.mark.parametrize("memory_is_full", [False, True])
@pytest.mark.parametrize("size", [0, 3, 1 << 22])
def test_any_tensors_and_values_arrive_as_they_were(monkeypatch, size, memory_is_full):
    def refuse(_):
        raise RuntimeError("unable to allocate shared memory")

    monkeypatch.setattr(parcel, "_kept_blocks", [])
    if memory_is_full:
        monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)
    tensors = [torch.arange(size) % 3 == 0, torch.tensor(1.5, dtype=torch.bfloat16), torch.arange(6).view(2, 3).T]
    arrived = sent({"tensors": tensors, "values": [b"\xff", (1, None), range(2)]})
    torch.testing.assert_close(arrived["tensors"], tensors, rtol=0, atol=0)
    assert arrived["values"] == [b"\xff", (1, None), range(2)]
