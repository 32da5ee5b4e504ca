"""Work that holds the GIL goes to helper processes, as units, batches or slices, and the index has the same bytes."""

import gzip
import json
import os
import sys
import time
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_support import write_tokenizer
from PIL import Image
from worker_support import Corpus, files_in, helpers

import megatron_mmdata as mm
from megatron_mmdata.encode.record_map import RecordMap, TransientError
from megatron_mmdata.errors import MMDataError
from megatron_mmdata.formats import records
from megatron_mmdata.formats.records import Records
from megatron_mmdata.index import crew, lending, spread
from megatron_mmdata.runtime import process

pytestmark = pytest.mark.timeout(200)
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def index_with(cores, folder, keys, monkeypatch):
    """Returns the index's files, and the calls that helpers have answered. Each batch waits until they are ready."""
    lent, run_in, run = [], lending.Lender._run_in, lending.Lender.run

    def run_once_ready(self, encoder, call):
        self.is_wanted = True
        deadline = time.monotonic() + 100
        while len(self.helpers) < cores - 1:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return run(self, encoder, call)

    def run_and_note(self, helper, encoder, call):
        result = run_in(self, helper, encoder, call)
        lent.append((encoder.source.name, call.func.__name__))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(process, "cores", lambda: cores)
        patch.setattr(process, "node_cores", lambda: list(range(1000, 1000 + cores)))  # No other test has these seats.
        patch.setattr(crew, "BUSY_FRACTION", 100)
        patch.setattr(crew._RankCrew, "_seconds_left", lambda _: 100)
        patch.setattr(lending.Lender, "run", run_once_ready)
        patch.setattr(lending.Lender, "_run_in", run_and_note)
        mm.Stream(mm.Recipe.from_dict(keys | {"index_dir": f"index{cores}"}, folder=folder), indexing="all")
    assert not helpers()
    return {name: data for name, data in files_in(folder / f"index{cores}").items() if name.endswith(".index")}, lent


@pytest.mark.launch
def test_single_files_of_every_kind_are_spread_and_keep_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BATCH_ROWS", 20)
    monkeypatch.setattr(spread, "SLOW_BATCH_SECONDS", 0)
    monkeypatch.setattr(spread, "SLICE_SECONDS", 1e-9)
    Image.new("RGB", (16, 16), "red").save(tmp_path / "a.png")
    np.save(tmp_path / "large.npy", np.arange(500))

    def chat(number, question="Why?"):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": f"Because of {number}."}]

    chats = [{"messages": chat(n) if n != 33 else "none", "v": [n, 1.5], "w": "large.npy"} for n in range(100)]
    (tmp_path / "chats.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, chats)).encode()))
    (tmp_path / "llava.json").write_text(
        json.dumps([{"messages": chat(n, "<image>?"), "image": "a.png"} for n in range(99)])
    )
    picture = (tmp_path / "a.png").read_bytes()
    pq.write_table(
        pa.table({"image": [picture] * 100, "text": [f"red {n}" for n in range(100)]}), tmp_path / "a.parquet"
    )
    rows = [{"text": f"row {n}", **({"split": "valid"} if n == 30 else {})} for n in range(60)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main = types.ModuleType("__main__")  # A notebook's has no file.
    exec("WORD = 'set up'\nf = lambda r: None if '7' in r['text'] else {'text': r['text'] + WORD}", vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)
    sources = [
        {"name": "chats", "path": "chats.jsonl.gz", "keep": ["v", "w"]},
        {"name": "llava", "path": "llava.json"},
        {"name": "cells", "path": "a.parquet"},
        {"name": "mapped", "path": "rows.jsonl", "map": "__main__:f"},
    ]
    keys = {"seq_length": 128, "tokenizer": str(write_tokenizer(tmp_path)), "chat_template": TEMPLATE, "max_bad": 0.1}
    keys |= {"image": {"size": 16, "tokens": 4}, "sources": sources}
    monkeypatch.setattr(lending.Lender, "_wait_for_a_core", wait_for_a_helper)
    expected, _ = index_with(1, tmp_path, keys, monkeypatch)
    files, lent = index_with(3, tmp_path, keys, monkeypatch)
    assert files == expected and len(files) == len(sources)
    assert set(lent) == {("mapped", "map_records"), *((source["name"], "encode") for source in sources)}


def wait_for_a_helper(lender, may_lend, wait_for_a_core=lending.Lender._wait_for_a_core):
    """Leaves this process no core of its own, so that the test does not depend on who is free."""
    lender._cores = len(lender.helpers)
    return wait_for_a_core(lender, may_lend)


@pytest.mark.launch
def test_helpers_take_whole_units_while_there_are_any(tmp_path, monkeypatch):
    corpus = Corpus(tmp_path, files=30)
    monkeypatch.setenv("SECONDS_A_RECORD", "0.01")
    files, lent = index_with(2, tmp_path, corpus.settings, monkeypatch)
    [by_helper] = [texts for pid, texts in corpus.take_notes().items() if pid != os.getpid()]
    assert len(by_helper) > 3 * len(lent) and len(files) == 30


def copy_of(source, tmp_path, monkeypatch, set_up=lambda module: None):
    """Returns the map of a module that the program has imported, after it has run on one record."""
    (tmp_path / "prep.py").write_text(source)
    (tmp_path / "words.py").write_text("WORD = 'as written'")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        __import__("words").WORD = "set up"
        set_up(__import__("prep"))
        record_map = RecordMap("prep:f", str(tmp_path), None)
        record_map.apply(Records([{"text": "a"}], 1.0))
        record_map.copier.obstacle()
        return record_map.copier
    finally:
        del sys.modules["prep"], sys.modules["words"]


def mapped_by(copy, tmp_path):
    return RecordMap("prep:f", str(tmp_path), None, copy).apply(Records([{"text": "rare"}], 1.0)).rows


@pytest.mark.parametrize(
    "source",
    [
        "import words\ndef f(r): return {'text': words.WORD if r['text'] == 'rare' else ''}",
        "import words, functools\n@functools.cache\ndef g(t): return words.WORD\ndef f(r): return {'text': g(1)}",
        "import words\nmemo = {}\ndef f(r): return {'text': memo.setdefault(r['text'], words.WORD)}",
        "import words\nclass F:\n  def __call__(self, r): return {'text': words.WORD}\nf = F()",
    ],
)
def test_a_copy_has_what_the_program_has_set_up_in_its_modules(tmp_path, monkeypatch, source):
    assert mapped_by(copy_of(source, tmp_path, monkeypatch).copy(), tmp_path) == [{"text": "set up"}]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import threading\nlock = threading.Lock()\ndef f(r):\n  with lock: return r", "lock"),
        ("def f(r):\n  import words\n  return r", "f imports a module"),
        ("def f(r): return {**r, 'more': (x for x in 'ab')}", "generator"),
        ("def rare(r): return None\ndef f(r): return globals().get(r['text'], dict)(r)", "f calls `globals`"),
    ],
)
def test_a_map_that_no_copy_could_stand_for_stays_in_the_program(tmp_path, monkeypatch, source, cause):
    copier = copy_of(source, tmp_path, monkeypatch)
    assert cause in copier.obstacle() and not copier.is_ready()


def test_a_copy_that_lacks_the_state_of_a_library_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("string.digits", "set up")
        copy = copy_of("import string\ndef f(r): return {'text': string.digits}", tmp_path, patch).copy()
    with pytest.raises(MMDataError, match="other results in a new process"):
        mapped_by(copy, tmp_path)


def test_a_copy_that_counts_its_records_is_refused(tmp_path, monkeypatch):
    source = "seen = [0]\ndef f(r):\n  seen[0] += 1\n  return r if seen[0] < 1000 else None"
    with pytest.raises(MMDataError, match="changes a variable"):
        mapped_by(copy_of(source, tmp_path, monkeypatch).copy(), tmp_path)


def test_a_copy_does_not_blame_a_record_for_its_exception(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("string.rare", "set up", raising=False)
        source = "import string\ndef f(r): return {'text': string.rare} if r['text'] == 'rare' else r"
        copy = copy_of(source, tmp_path, patch).copy()
    with pytest.raises(TransientError, match="AttributeError"):
        mapped_by(copy, tmp_path)
