"""Zeros where data should be, files that change under a run, and transient errors."""

import json
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
from media_support import write_tar
from support import assert_same, recipe_for, run, take, texts_of, write_bin, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.encode import record_map
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.index.spread import LoneWorker
from megatron_mmdata.index.writer import Writer

RNG = random.Random(0)
TEXTS = ["".join(RNG.choices("ACGT", k=RNG.randint(20, 200))) for _ in range(1500)]
IDS = [[RNG.randrange(1, 60_000) for _ in range(RNG.randint(10, 90))] for _ in range(1500)]
VOCABULARY = {"vocab_size": 60_000}
WRITERS = {
    "a.jsonl": lambda path: path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS)),
    "a.json": lambda path: path.write_text(json.dumps(TEXTS)),
    "a.txt": lambda path: path.write_text("\n".join(TEXTS), "utf-16"),
    "a.csv": lambda path: path.write_text("\n".join(["text", *TEXTS])),
    "a.fasta": lambda path: path.write_text("".join(f">{text}\n{text}\n" for text in TEXTS)),
    "a.tar": lambda path: write_tar(path, [(f"{n}.txt", text) for n, text in enumerate(TEXTS[:200])]),
    "a.arrow": lambda path: pyarrow.feather.write_feather(pa.table({"text": TEXTS}), path, "uncompressed"),
    "ids.arrow": lambda path: pyarrow.feather.write_feather(pa.table({"ids": IDS}), path, "uncompressed"),
    **{
        f"{codec}.parquet": lambda path, codec=codec: write_parquet(path, TEXTS, options={"compression": codec})
        for codec in ("none", "snappy", "zstd")
    },
    "plain.parquet": lambda path: write_parquet(path, TEXTS, options={"compression": "none", "use_dictionary": False}),
    "ids.parquet": lambda path: write_parquet(path, ids=IDS),
    "ids.bin": lambda path: write_bin(path.with_suffix(""), IDS, np.uint16),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stretch_of_zeros_is_seen(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    whole, rng = path.read_bytes(), random.Random(0)
    recipe = recipe_for(path, VOCABULARY if name.startswith("ids") else "bytes", max_bad=1)
    mm.Stream(recipe)
    for size in (4096, 4096, 4096, 20_000, 20_000, len(whole) // 2):
        start = rng.randrange(1, (len(whole) - size) // 4096) * 4096 if size < len(whole) // 2 else len(whole) - size
        path.write_bytes(whole[:start] + bytes(size) + whole[start + size :])
        with pytest.raises(mm.DataError, match=rf"{name} is damaged"):
            mm.Stream(recipe)


def test_zeros_that_are_data(tmp_path):
    padded = [[0] * 3000 + [5], [5] + [0] * 3000, [6] + [0] * 3000]
    write_bin(tmp_path / "a", padded, np.uint16)
    write_parquet(tmp_path / "a.parquet", ids=padded, options={"compression": "none", "use_dictionary": False})
    for name in ("a.bin", "a.parquet"):
        assert mm.Stream(recipe_for(tmp_path / name, VOCABULARY)).shards[name][0].summary.documents == 3
    texts = ["a" + "\0" * 5000 + "b", *[""] * 2000, "c"]
    assert len(texts_of(recipe_for(write_parquet(tmp_path / "b.parquet", texts), seq_length=8192, max_bad=1))) == 2
    parts = [write_tar(tmp_path / "part.tar", [(f"{name}.txt", name)]).read_bytes() for name in "abc"]
    with tarfile.open(tmp_path / "part.tar") as archive:
        end = archive.next().offset_data + 3 * 512
    (tmp_path / "joined.tar").write_bytes(parts[0] + parts[1][:end] + parts[2].ljust(65536, b"\0"))
    assert texts_of(recipe_for(tmp_path / "joined.tar")) == ["a", "b", "c"]


def test_a_switch_says_that_zeros_are_data(tmp_path, monkeypatch):
    genome = [[1] + [0] * 999, [0] * 999 + [2]]
    write_bin(tmp_path / "a", genome, np.uint16)
    mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", ids=genome), VOCABULARY))
    with pytest.raises(mm.DataError, match="MMDATA_ALLOW_ZEROS=1"):
        mm.Stream(recipe_for(tmp_path / "a", VOCABULARY))
    monkeypatch.setenv("MMDATA_ALLOW_ZEROS", "1")
    assert mm.Stream(recipe_for(tmp_path / "a", VOCABULARY)).shards["a"][0].summary.tokens == 2000


def test_check_reads_all_of_a_bin(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatron_mmdata.formats.token_files.PROBES", 2)
    write_bin(tmp_path / "a", IDS * 2, np.uint16)
    with open(tmp_path / "a.bin", "r+b") as file:
        os.pwrite(file.fileno(), bytes(2000), 150_000)
    (tmp_path / "r.yaml").write_text("{seq_length: 64, tokenizer: {vocab_size: 60000}, sources: a.bin}")
    assert main(["check", str(tmp_path / "r.yaml")]) == 1 and "zero bytes" in "".join(capsys.readouterr())


CHANGES = {
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "replaced": lambda path: os.replace(write_parquet(path.with_name("other"), ["a"]), path),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_mapped_file_that_changes_is_named_within_seconds(tmp_path, change):
    streams = {}
    for pattern in ("*.bin", ".mmdata/*.index"):
        (folder := tmp_path / pattern[-3:]).mkdir()
        write_bin(folder / "a", IDS, np.uint16)
        stream = mm.Stream(recipe_for(folder / "a", VOCABULARY))
        stream[0]
        CHANGES[change](path := next(folder.glob(pattern)))
        streams[path] = stream
    time.sleep(1.1)
    for path, stream in [*streams.items()] * 2:
        with pytest.raises(mm.DataError, match=rf"{path.name} .* while the run was reading it"):
            stream[1]


def test_a_shard_that_changes_once_its_tokens_are_indexed_is_a_warning(tmp_path, caplog):
    stream = mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", TEXTS)))
    expected = stream[0]
    write_parquet(tmp_path / "a.parquet", ["other"])
    time.sleep(1.1)
    assert_same(stream[0], expected)
    assert "a.parquet has changed" in caplog.text


CUT_SHORT = """
import faulthandler, glob, mmap, os, sys, megatron_mmdata as mm
faulthandler.enable()
os.chdir(sys.argv[1])
for source, pattern in (("a", "a.bin"), ("b", "b/*.index")):
    recipe = {"seq_length": 64, "tokenizer": {"vocab_size": 60000}, "sources": source + ".bin", "index_dir": source}
    stream = mm.Stream(mm.Recipe.from_dict(recipe))
    stream[0]
    os.truncate(glob.glob(pattern)[0], 0)
    try:
        stream[1]
    except mm.DataError as error:
        print(error, flush=True)
with open("b.bin", "r+b") as file:
    foreign = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    foreign[9999]
"""


@pytest.mark.launch
def test_a_file_that_is_cut_short_is_an_error_and_other_bus_errors_still_kill(tmp_path):
    for name in "ab":
        write_bin(tmp_path / name, IDS, np.uint16)
    output = run([sys.executable, "-c", CUT_SHORT, tmp_path], check=False)
    assert "a.bin was cut short" in output and ".index" in output and "Fatal Python error: Bus error" in output


def test_mappings_are_bounded_over_all_streams(tmp_path, monkeypatch):
    for number in range(120):
        (tmp_path / str(number % 12)).mkdir(exist_ok=True)
        write_bin(tmp_path / str(number % 12) / str(number), IDS[number * 5 :][:5], np.uint16)
    settings = {"seq_length": 256, "tokenizer": VOCABULARY, "sources": list(map(str, range(12)))}
    recipe = mm.Recipe.from_dict(settings, folder=tmp_path)
    expected, files = take(recipe, 100), len(os.listdir("/proc/self/fd"))
    monkeypatch.setenv("MMDATA_MAPPED_FILES", "16")
    loaders = [mm.Loader(recipe, workers=workers) for workers in (0, 2, 3)]
    for batch in expected:
        for loader in loaders:
            assert_same(next(loader), batch)
            time.sleep(0.0002)
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) < 120
    assert len(os.listdir("/proc/self/fd")) <= files + 5


FAILING = """
import os, pathlib
class APIConnectionError(Exception): pass
def f(record):
    if os.path.exists(flag := os.path.join(os.path.dirname(__file__), "fail")):
        error = pathlib.Path(flag).read_text()
        if record["text"] == "once":
            os.unlink(flag)
        raise eval(error)
    return record
"""


@pytest.mark.parametrize(
    "error", ["ConnectionError()", "APIConnectionError()", "OSError(5, 'I/O')", "MemoryError()", "ImportError()"]
)
def test_a_transient_error_is_never_stored(tmp_path, monkeypatch, error):
    monkeypatch.setattr(record_map, "RETRY_SECONDS", (0, 0))
    (tmp_path / "failing.py").write_text(FAILING)
    (tmp_path / "fail").write_text(error)

    def recipe(text):
        source = {"path": write_parquet(tmp_path / f"{text}.parquet", [text]), "map": "failing:f"}
        return mm.Recipe.from_dict({"seq_length": 9, "tokenizer": "bytes", "sources": [source]}, folder=tmp_path)

    with pytest.raises(mm.DataError, match=rf"always\.parquet was not indexed: `map` raised {error[:7]}"):
        mm.Stream(always := recipe("always"))
    if error.startswith(("Memory", "Import")):
        (tmp_path / "fail").unlink()
    assert texts_of(recipe("once")) == ["once"] and texts_of(always) == ["always"]


def test_a_second_maker_leaves_the_first_ones_index_alone(tmp_path, monkeypatch):
    """It has no lock in common with the first, which finishes while it is still at work."""
    recipe, finish, first = recipe_for(write_parquet(tmp_path / "a.parquet", TEXTS)), Writer.finish, []
    shards = Catalog(recipe.index_spec()).find(recipe.sources[0], "train")

    def finish_second(*given):
        monkeypatch.setattr(Writer, "finish", finish)
        shards.tasks([0])[0].run(LoneWorker())
        first.extend((path, path.stat().st_ino) for path in tmp_path.rglob("*.index"))
        return finish(*given)

    monkeypatch.setattr(Writer, "finish", finish_second)
    shards.tasks([0])[0].run(LoneWorker())
    assert [(path, path.stat().st_ino) for path in tmp_path.rglob("*.index")] == first and len(first) == 1
    assert {file.suffix for file in (tmp_path / ".mmdata").iterdir()} == {".index", ".entry"}


FAR_RESUME = """
import signal, sys, megatron_mmdata as mm
from megatron_mmdata.plan import counts
from megatron_mmdata.runtime import progress
progress.LOG_INTERVAL_SECONDS = 1.0
counts.SAVE_EVERY_SECONDS = 0.1
signal.signal(signal.SIGINT, signal.default_int_handler)
recipe = mm.Recipe.from_dict({"seq_length": 256, "tokenizer": "bytes", "sources": sys.argv[1]})
next(mm.Loader(recipe, consumed=10**10, micro_batch_size=4096))
"""


@pytest.mark.launch
def test_a_long_resume_shows_progress_and_can_be_interrupted(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", TEXTS * 20)
    with subprocess.Popen([sys.executable, "-c", FAR_RESUME, path], stderr=subprocess.PIPE, text=True) as child:
        try:
            shown = (line for line in child.stderr if "planning to row" in line)
            assert next(shown) and next(shown)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[1].rstrip().splitlines().count("KeyboardInterrupt") == 1
        finally:
            child.kill()
    assert child.returncode == -signal.SIGINT and max(file.stat().st_size for file in tmp_path.rglob("*.rows")) > 100
