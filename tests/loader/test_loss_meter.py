"""The LossMeter in a loop of one's own, against sums in plain Python."""

import math
from collections import defaultdict

import pytest
import torch
from support import TESTS, numbered, random_lengths, recipe_for, torchrun, write_parquet
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_mmdata as mm
from megatron_mmdata.loader import loss_meter
from megatron_mmdata.loader.loss_record import provisional_name, read_losses
from megatron_mmdata.loader.mailbox import Mailbox

WEIGHTS = {"web": 1.0, "c": 0.25, "go": 2.0}
MEMBERS = {"web": ["web"], "c": ["c"], "go": ["go"], "code": ["c", "go"]}
FIRST_IDS = {"web": 10_000, "c": 20_000, "go": 30_000}


def blend(folder, lengths=None, weights=WEIGHTS, **keys):
    """No id comes twice, so a label says which source and document it is from."""
    sources = []
    for seed, name in enumerate(FIRST_IDS):
        documents = numbered((lengths or {}).get(name) or random_lengths(30, 20, seed), FIRST_IDS[name])
        if not (folder / f"{name}.parquet").exists():
            write_parquet(folder / f"{name}.parquet", input_ids=documents)
        sources.append({"name": name, "path": f"{name}.parquet", "loss_weight": weights[name]})
    tokenizer = {"vocab_size": 40_000, "pad_id": 0, "mask_id": 4}
    sources = [sources[0], {"name": "code", "sources": sources[1:]}]
    return mm.Recipe.from_dict({"seq_length": 32, "tokenizer": tokenizer, "sources": sources, **keys}, folder=folder)


def losses_of(labels):
    """An untrained slot's loss may be anything."""
    return torch.where(labels >= 0, labels // 10_000 + labels % 7 / 4, math.nan)


def plain_means(batches):
    losses = defaultdict(list)
    for labels in (batch.labels[batch.labels >= 0] for batch in batches):
        for label, loss in zip(labels.tolist(), losses_of(labels).tolist(), strict=True):
            source = list(FIRST_IDS)[label // 10_000 - 1]
            for name in (name for name in MEMBERS if source in MEMBERS[name]):
                losses[name].append((loss, WEIGHTS[source]))
    return {name: sum(loss * w for loss, w in each) / sum(w for _, w in each) for name, each in losses.items()}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"pad": "tight", "align": 4},
        {"layout": "bshd", "packing": "none"},
        {"layout": "bshd", "packing": "concat"},
        {"objective": "mlm", "exclude": ["web.parquet:3", "c.parquet:4"]},
    ],
)
def test_each_call_has_the_means_since_the_last(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(loss_meter, "MAX_OPEN_MICRO_BATCHES", 2)
    with mm.Loader(blend(tmp_path, **keys), micro_batch_size=8, once=True, workers=0) as loader:
        meter, batches = mm.LossMeter(loader), list(loader)
    assert meter.by_source() == {} and -1 in batches[-1].rows
    for some in (batches[:1], batches[1:]):
        for number, batch in enumerate(some):
            losses = losses_of(batch.labels).requires_grad_()
            if number % 2:
                meter.add(mm.get_batch(external_batch=batch)[1], losses.flatten())
            else:
                meter.add(batch, losses)
        assert meter.by_source() == pytest.approx(plain_means(some))
    assert set(plain_means(batches[1:])) == set(MEMBERS)


def test_what_cannot_be_measured_is_refused(tmp_path):
    recipe = blend(tmp_path, layout="bshd")
    with mm.Loader(recipe, micro_batch_size=2, workers=0) as loader:
        meter, batch = mm.LossMeter(loader), next(loader)
    for wrong in (batch.loss_mask.T, batch.loss_mask.sum(), batch.loss_mask[:, 1:]):
        with pytest.raises(mm.RecipeError, match=r"and the labels \[2, 32\]. Give `add` a loss for each label"):
            meter.add(batch, wrong)
    with pytest.raises(mm.RecipeError, match="the second value that `get_batch` returns"):
        meter.add({"labels": batch.labels}, batch.loss_mask)
    with pytest.raises(mm.RecipeError, match="Give it a Loader"):
        mm.LossMeter(recipe)
    with pytest.raises(mm.RecipeError, match="is a URL"):
        mm.LossMeter(loader, "s3://bucket/run")


def test_adding_reads_no_value_and_makes_no_shape_that_depends_on_one(tmp_path):
    """A tensor on the meta device has no values, so any such operation raises."""
    topology = mm.Topology(cp_rank=1, cp_size=2)
    with mm.Loader(blend(tmp_path), micro_batch_size=2, workers=0, topology=topology, whole_rows=True) as loader:
        meter, batch = mm.LossMeter(loader, tmp_path), next(loader).to("meta")
    called = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    with Spy():
        meter.add(batch, torch.empty(1, 32, device="meta"))
    assert "index_add_" in called


@pytest.mark.parametrize(("source", "loss"), [("web", 7.0), ("go", 7.0), ("web", math.inf), ("c", math.nan)])
def test_a_garbage_document_is_worse_than_a_fragment_and_than_long_documents_of_a_hard_source(tmp_path, source, loss):
    """The garbage is document 0. Of the source `go`, it is the only one."""
    lengths = {"web": [60, 3, *[100] * 20], "c": [1000] * 4, "go": [60]}
    recipe = blend(tmp_path, lengths, dict.fromkeys(WEIGHTS, 1.0), seq_length=1024)
    with mm.Loader(recipe, once=True, workers=0) as loader:
        meter = mm.LossMeter(loader, tmp_path / "run")
        for batch in loader:
            labels = batch.labels
            losses = torch.where(labels // 10_000 == 2, 4.0, 1.0)
            losses[(labels > 10_060) & (labels < 10_063)] = 20.0
            losses[(labels >= FIRST_IDS[source]) & (labels < FIRST_IDS[source] + 60)] = loss
            meter.add(batch, losses)
        meter.end_step(1)
        worst = read_losses(tmp_path / "run").step(1).worst
        assert worst[0].name == f"{source}/{source}.parquet:0"
        assert worst[0].loss == pytest.approx(loss, nan_ok=True)
        assert "web/web.parquet:1" in [each.name for each in worst]
        assert [loader.stream[each.row].documents[each.position] for each in worst] == [each.name for each in worst]


def test_recording_reads_no_file_to_number_a_line(tmp_path, monkeypatch):
    """Only the first block's units are indexed, so the lines before most of them have not been counted."""
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{number:030}"}}\n' for number in range(3000)))
    recipe = recipe_for(tmp_path / "a.jsonl", source={"unit_bytes": 100})
    stream = mm.Stream(recipe, indexing="on_demand")
    meter = mm.LossMeter(stream, tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr("megatron_mmdata.index.units.count_part")
        for row in range(5):
            meter.add(stream[row], stream[row].loss_mask)
        meter.end_step(1)
    unnamed = [each for each in read_losses(tmp_path).step(1).worst if not each.is_named]
    segments = [stream.reader.segments([each.row])[each.position] for each in unnamed]
    expected = [provisional_name("a.jsonl", "a.jsonl", segment.document) for segment in segments]
    assert unnamed and [each.name for each in unnamed] == expected


def test_looking_up_rows_that_have_been_read_prepares_no_later_ones(tmp_path, monkeypatch):
    """Under `single`, that is the workers' job, and the trainer's process has a Stream that only the meter uses."""
    batch, stream, outlooks = mm.Stream(blend(tmp_path))[0], mm.Stream(blend(tmp_path)), []
    monkeypatch.setattr("megatron_mmdata.index.ahead.Ahead.prepare", lambda _, outlook: outlooks.append(outlook))
    meter = mm.LossMeter(stream, tmp_path)
    meter.add(batch, batch.loss_mask)
    meter.end_step(1)
    assert meter.by_source() and not outlooks
    assert stream[500].rows == (500,) and outlooks


def test_equal_letters_all_arrive_in_a_store_that_is_a_file(tmp_path):
    box = Mailbox(torch.distributed.FileStore(str(tmp_path / "store")), "box", senders=3, remedy="")
    for letter in (b"ab", b"ab", b""):
        assert not box.is_complete(0)
        box.send(0, letter)
    assert box.collect(0) == b"abab"


@pytest.mark.launch
def test_every_layout_of_four_ranks_has_the_figures_of_one_and_a_missing_rank_hangs_none(tmp_path):
    blend(tmp_path)
    output = torchrun(4, TESTS / "ranks/loss_meter.py", tmp_path, fork=True, timeout=200)
    assert output.count("all layouts agree") == 4 and "Call the LossMeter's `by_source`" in output
