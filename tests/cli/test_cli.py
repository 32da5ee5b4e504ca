"""What all subcommands share, and `index` and `bench`."""

import importlib.metadata
import os
import shlex
import subprocess
import sys

import pytest
from cli_support import HOSTILE, command
from media_support import IMAGE, captioned, write_tar
from support import ROOT, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.bench import Trial, workers_needed
from megatron_mmdata.cli.main import parse

mmdata = pytest.fixture(command)
COMMANDS = ("init", "index", "info", "check", "show", "bench", "demo")


def test_help_imports_nothing_heavy():
    program = [sys.executable, "-X", "importtime", "-m", "megatron_mmdata", "show", "--help"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=60, cwd=ROOT, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--step" in done.stdout and "argparse" in imported and not imported & {"torch", "numpy", "pyarrow", "yaml"}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_in_help_parse(mmdata, name):
    assert name in mmdata()
    examples = [line for line in mmdata(name, "--help").partition("examples:")[2].splitlines() if line[2:8] == "mmdata"]
    assert examples and {parse(shlex.split(line.partition(" > ")[0])[1:]).command for line in examples} == {name}


def test_version(mmdata):
    assert mmdata("--version").split() == ["megatron-mmdata", importlib.metadata.version("megatron-mmdata")]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("show recipe.yaml --row -1", 2, "--row: '-1' is not a whole number, 0 or more"),
        ("show recipe.yaml --row 1e30", 2, "more than the limit"),
        ("show recipe.yaml --row nan", 2, "not a whole number"),
        ("show recipe.yaml --step 0 --global-batch-size 2", 2, "1 or more"),
        ("show recipe.yaml --step 1", 2, "--step needs --global-batch-size"),
        ("show recipe.yaml --step 1 --global-batch-size 2 --split valid", 2, "only with --row"),
        ("show recipe.yaml --split valid", 1, "has no valid split"),
        ("show recipe.yaml --html nowhere/a.html", 1, "nowhere/a.html cannot be written"),
        ("show recipe.yaml --checkpoint nowhere", 1, "nowhere has no mmdata_stream.json"),
        ("info recipe.yaml --train-iters 5", 2, "--train-iters needs --global-batch-size"),
        ("info recipe.yaml --align 5", 1, "not a multiple of `align`"),
        ("info missing.yaml", 1, "missing.yaml: It cannot be read"),
        ("info a.parquet", 1, "a.parquet"),
        ("bench recipe.yaml --seconds 0", 2, "seconds above 0"),
        ("init nothing", 1, "matches no file"),
        ("init a.parquet --text txet", 1, "Did you mean `text`"),
    ],
)
def test_a_mistake_is_one_message(mmdata, tmp_path, line, status, message):
    mmdata.recipe(write_parquet(tmp_path / "a.parquet", ["abc"]))
    assert mmdata(*line.split(), "--json", status=status) == "" and message in mmdata.err


def test_a_closed_pipe_and_a_full_disk(mmdata, tmp_path, monkeypatch):
    recipe = mmdata.recipe(write_parquet(tmp_path / "a.parquet", ["abc"]))
    mmdata("index", recipe)
    reader, writer = os.pipe()
    os.close(reader)
    for target, status, message in ((writer, 141, ""), ("/dev/full", 1, "No space left")):
        # It must not fail again when it is closed.
        with open(target, "w") as output, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", output)
            mmdata("info", recipe, status=status)
        assert message in mmdata.err and bool(mmdata.err) == bool(message)


def test_escape_codes_stay_text_everywhere(mmdata, tmp_path):
    """The fixture refuses any output that is not printable."""
    odd = HOSTILE.replace("/", "")
    members = [*captioned([1]), (f"{odd}.png", b"no picture"), (f"{odd}.txt", HOSTILE)]
    path = write_tar(tmp_path / f"{odd}.tar", members)
    recipe = mmdata.recipe(path, image=IMAGE)
    for line, status in (("index", 0), ("info --train-samples 3", 0), ("check", 1), ("show", 0)):
        name, *flags = line.split()
        assert r"\x1b[2J<script>x<script>\u202e" in mmdata(name, recipe, *flags, status=status)
        assert mmdata.json(name, recipe, *flags, status=status)
    assert mmdata.err.count("left out") == 1 and r"\u202e" in mmdata.err
    for arguments, status in ((("info", HOSTILE), 1), (("info", recipe, HOSTILE), 2), (("init", HOSTILE), 1)):
        mmdata(*arguments, status=status)
        assert r"\x1b[2J" in mmdata.err


def test_what_a_map_function_prints_is_not_in_the_json(mmdata, tmp_path):
    (tmp_path / "chatty.py").write_text("def f(record):\n  print('hello')\n  return record")
    recipe = mmdata.recipe({"path": write_parquet(tmp_path / "a.parquet", ["abc"]), "map": "chatty:f"})
    assert mmdata.json("index", recipe)["sources"][0]["tokens"] == 4 and "hello" in mmdata.err


def seven_shards(mmdata, folder):
    for number in range(7):
        write_parquet(folder / "web" / f"{number}.parquet", ["x" * (number + 1)] * 10)
    return mmdata.recipe("web")


def test_a_slurm_array_shares_the_shards(mmdata, tmp_path, monkeypatch):
    recipe, counts = seven_shards(mmdata, tmp_path), [0]
    with monkeypatch.context() as patch:
        for name, value in {"COUNT": 3, "MIN": 10, "MAX": 20, "STEP": 5}.items():
            patch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        for number, task in enumerate((10, 15, 20)):
            patch.setenv("SLURM_ARRAY_TASK_ID", str(task))
            assert mmdata.json("index", recipe)["part"] == {"number": number, "count": 3}
            counts.append(len(list(tmp_path.rglob("*.index"))))
            assert counts[-1] - counts[-2] in (2, 3)
        assert "Part 3 of 3" in mmdata("index", recipe)
        patch.setenv("SLURM_ARRAY_TASK_MAX", "21")
        mmdata("index", recipe, status=1)
        assert "not evenly spaced" in mmdata.err
    built = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.index")}
    assert "web: 7 shards, 70 documents, 350 tokens" in mmdata("index", recipe)
    assert len(built) == 7 and built == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.index")}


def test_under_torchrun_only_the_first_rank_reports(mmdata, tmp_path, monkeypatch):
    recipe = seven_shards(mmdata, tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert mmdata("index", recipe, "--json") == mmdata.err == "" and len(list(tmp_path.rglob("*.index"))) == 7
    monkeypatch.setenv("RANK", "0")
    assert mmdata.json("index", recipe)["sources"][0]["documents"] == 70


def test_index_plans_for_the_job(mmdata, tmp_path, packed_windows):
    recipe = mmdata.recipe(write_parquet(tmp_path / "a.parquet", ["abc", "de"] * 200_000))
    mmdata("index", recipe, "--align", 4)
    packed_windows.clear()
    assert len(mm.Stream(mm.Recipe.load(recipe), align=4).plan.subsets[0].plan.ranges(400_000 * 4 // 64 - 1, 1)) == 1
    assert len(set(packed_windows)) == 1
    mm.Stream(mm.Recipe.load(recipe), align=2).plan.subsets[0].plan.epoch_rows()
    assert len(set(packed_windows)) > 10


def test_bench(mmdata, tmp_path):
    recipe = mmdata.recipe(write_tar(tmp_path / "a.tar", captioned(range(10, 20))), image=IMAGE, packing="none")
    flags = ["--seconds", 0.01, "--workers", 2, 0, "--micro-batch-size", 2, "--global-batch-size", 64, "--dp", 8]
    report = mmdata.json("bench", recipe, *flags, "--step-time", 1e6)
    assert [trial["workers"] for trial in report["trials"]] == [0, 2]
    for trial in report["trials"]:  # three placeholders, two digits and the end
        assert trial["tokens_per_second"] == pytest.approx(6 * trial["rows_per_second"])
    assert list(report["seconds_per_row"]) == ["plan", "read", "decode", "expand"]
    assert (report["need"]["rows_per_second"], report["need"]["workers"]) == (8e-6, 2)
    assert "an estimate" in mmdata("bench", recipe, *flags, "--step-time", 1e-9)


def test_bench_tells_a_transform_and_kept_fields_from_reading(mmdata, tmp_path):
    (tmp_path / "benched.py").write_text("def same(ids, rng): return ids")
    path = write_parquet(tmp_path / "a.parquet", text=["one", "three"], score=[1, 3])
    recipe = mmdata.recipe({"path": path, "transform": "benched:same", "keep": ["score"]})
    report = mmdata.json("bench", recipe, "--seconds", 0.01, "--workers", 0)
    assert list(report["seconds_per_row"]) == ["plan", "read", "transform", "keep", "expand"]


@pytest.mark.parametrize(
    ("need", "workers", "measured"), [(5, 1, True), (101, 2, True), (190, 3, False), (950, 10, False)]
)
def test_the_workers_for_a_rate(need, workers, measured):
    rates = {0: 120, 1: 100, 2: 180}
    trials = [Trial(workers=count, rows_per_second=rate, tokens_per_second=rate) for count, rate in rates.items()]
    found = workers_needed(trials, rows_per_step=2 * need, step_time=2)
    assert (found.rows_per_second, found.workers, found.measured) == (need, workers, measured)
