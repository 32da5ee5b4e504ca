"""The message that steps wait for data. The watch is given made-up times, and the stages a clock that work moves on."""

import itertools
import time
import types

import pytest
from media_support import movie, noise, saved, write_tar
from support import write_parquet

import megatron_mmdata as mm
from megatron_mmdata.loader.bottleneck import BottleneckWatch
from megatron_mmdata.plugin.dataset import RowDataset

SLOW_CODE = """
import time
import types

def slowly(ids, rng):
    time.perf_counter.skip(0.5)
    return ids

def quickly(ids, rng):
    return ids
"""


class Clock:
    """A Clock is `time.perf_counter` with skips, so that no test has to sleep."""

    def __init__(self):
        self._real, self._skipped = time.perf_counter, 0.0

    def __call__(self):
        return self._real() + self._skipped

    def skip(self, seconds):
        self._skipped += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", Clock())
    return time.perf_counter


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "paces.py").write_text(SLOW_CODE)
    path = write_parquet(tmp_path / "a.parquet", text=[f"This is page {number}." for number in range(400)])
    sources = [
        {"path": str(path), "name": "quick", "weight": 3, "transform": "paces:quickly"},
        {"path": str(path), "name": "slow", "weight": 1, "transform": "paces:slowly"},
    ]
    return mm.Recipe.from_dict({"seq_length": 32, "tokenizer": "bytes", "sources": sources}, folder=tmp_path)


def messages(caplog):
    return [record.getMessage() for record in caplog.records if "waiting for data" in record.getMessage()]


def test_one_message_names_the_slow_stage_and_source(recipe, clock, caplog):
    with mm.Loader(recipe, micro_batch_size=4, workers=0) as loader:
        for _ in itertools.islice(loader, 60):
            clock.skip(0.5)
    [message] = messages(caplog)
    assert "`transform`" in message and "source 'slow'" in message and "`map`" in message


def test_a_loader_that_keeps_up_says_nothing(recipe, clock, caplog):
    with mm.Loader(recipe, micro_batch_size=4, workers=0) as loader:
        for _ in itertools.islice(loader, 60):
            clock.skip(30)
    assert not messages(caplog)


@pytest.mark.parametrize(
    ("waits", "step", "options", "is_told"),
    [
        ([1] * 20, 1, {}, True),
        ([0] * 5000 + [1] * 100, 1, {}, True),  # a slowdown after a long good start
        ([0] * 4 + [100] + [0] * 20, 1, {}, False),  # one stall
        ([100] + [0] * 20, 1, {}, False),  # the start
        ([1] * 20, 0, {}, False),  # no training
        ([1] * 20, 1, {"dp_rank": 1}, False),
        ([1] * 20, 0.01, {"is_in_worker": True}, True),
        ([1] * 20, 1, {"is_in_worker": True}, False),  # a worker that has time to rest
    ],
)
def test_when_the_user_is_told(recipe, caplog, waits, step, options, is_told):
    topology = mm.Topology(dp_rank=options.get("dp_rank", 0), dp_size=2)
    watch = BottleneckWatch(mm.Stream(recipe), topology, 1, is_in_worker="is_in_worker" in options)
    now = 0.0
    for wait in waits:
        watch.note(now, now + wait)
        now += wait + step
    assert len(messages(caplog)) == is_told


def test_video_is_named_though_pictures_are_more_and_larger(tmp_path, clock, caplog):
    pytest.importorskip("av")
    (tmp_path / "paces.py").write_text(SLOW_CODE)
    pictures = write_tar(tmp_path / "pictures.tar", [("a.png", saved(noise(90, 90), "PNG")), ("a.txt", "hi")])
    clips = write_tar(tmp_path / "clips.tar", [("a.mp4", movie(4)), ("a.txt", "hi")])
    settings = {
        "seq_length": 16,
        "tokenizer": "bytes",
        "sources": [{"path": str(pictures), "weight": 3}, {"path": str(clips), "weight": 1}],
        "image": {"size": 16, "tokens": 4},
        "video": {"frames": 2, "augment": "paces:slowly"},
    }
    with mm.Loader(mm.Recipe.from_dict(settings, folder=tmp_path), micro_batch_size=4, workers=0) as loader:
        for _ in itertools.islice(loader, 12):
            clock.skip(0.1)
    [message] = messages(caplog)
    assert "the video of source 'clips.tar'" in message and "keyframes" in message


def test_a_dataloaders_worker_speaks_if_it_never_rests(recipe, clock, caplog, monkeypatch):
    dataset = RowDataset(mm.Stream(recipe), 1000, mm.Topology(), None, whole_rows=False, stage_only=False)
    worker = types.SimpleNamespace(id=0, num_workers=2, dataset=dataset)
    monkeypatch.setattr("torch.utils.data.get_worker_info", lambda: worker)
    for first in range(0, 80, 4):
        dataset.__getitems__(list(range(first, first + 4)))
    [message] = messages(caplog)
    assert "workers were busy" in message and "source 'slow'" in message
