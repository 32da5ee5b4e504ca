"""What the rehearsal of `make gpu-check` cannot show: how the check ends when something goes wrong."""

import os
import re
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from support import ROOT, recipe_for

import megatron_mmdata as mm

sys.path.append(str(ROOT))

from gpu_check import INCOMPLETE, cost, sanitizer, training, wheels
from gpu_check.runner import Runner, Stage


def shell(name, script, share=1.0, **options):
    return Stage(name, ["sh", "-c", script], share, **options)


def check(folder, groups, budget=60):
    """Returns the exit status, each stage's outcome, and the report."""
    status = Runner(groups, folder, folder / "out", budget, dict(os.environ)).run()
    report = (folder / "out" / "report.md").read_text()
    return status, dict(re.findall(r"(?m)^\| (\w+) \| (.*) \| \d+ \|$", report)), report


def has_ended(pid):
    for _ in range(1000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_a_stage_that_fails_or_hangs_loses_no_other_result(tmp_path):
    hangs = shell("hangs", "echo half way; sleep 600 & echo $! > pid; wait", share=0.03)
    fails = shell("fails", "echo the cause >&2; kill -SEGV $$")
    status, outcomes, report = check(tmp_path, [[hangs, fails], [shell("later", "echo a figure")]])
    assert status == 1
    assert outcomes == {"hangs": "TIMED OUT", "fails": "FAILED", "later": "passed"}
    assert all(text in report for text in ("has not passed", "half way", "the cause", "a figure"))
    assert has_ended(int((tmp_path / "hangs" / "pid").read_text()))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["log.txt", "report.md"]


@pytest.mark.parametrize(
    ("first", "status", "outcomes"),
    [
        (shell("first", "true"), 0, ["passed", "passed"]),
        (shell("first", f"exit {INCOMPLETE}"), 3, ["incomplete", "passed"]),
        (shell("first", "false", is_needed=True), 1, ["FAILED", "NOT RUN"]),
    ],
)
def test_the_exit_status_is_zero_only_if_all_passed(tmp_path, first, status, outcomes):
    found = check(tmp_path, [[first], [shell("second", "true")]])
    assert (found[0], list(found[1].values())) == (status, outcomes)


def test_the_budget_ends_the_whole_check(tmp_path):
    status, outcomes, _ = check(tmp_path, [[shell("first", "sleep 600", share=900)], [shell("second", "true")]], 1)
    assert (status, outcomes) == (1, {"first": "TIMED OUT", "second": "NOT RUN"})


def test_the_report_is_there_while_the_next_stage_runs(tmp_path):
    reader = shell("reader", f"grep -q 'a figure' '{tmp_path}/out/report.md'")
    assert check(tmp_path, [[shell("first", "echo a figure")], [reader]])[0] == 0


FINDS = 'case "$*" in *running_sum*) echo "========= Invalid __global__ read of size 4 bytes"; exit 86;; esac\n'


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("echo '========= Error: Device not supported. Please refer to the documentation'; exit 86", INCOMPLETE),
        ("echo '========= ERROR SUMMARY: 0 errors'", "did not report a planted read"),
        (FINDS + 'case "$*" in *racecheck*) exit 86;; esac', "under racecheck have failed"),
        (FINDS + 'test "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1', None),
    ],
)
def test_the_sanitizer_passes_only_if_it_can_find_a_fault_and_finds_none(tmp_path, monkeypatch, script, ending):
    """A shell script takes the place of compute-sanitizer."""
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    if ending is None:
        sanitizer.main()
    else:
        with pytest.raises(SystemExit, match=str(ending)):
            sanitizer.main()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"from_kernels": False}, "did not build"),
        ({"device": "cpu"}, "did not build"),
        ({"rows": []}, "rows of step 8 are not"),
    ],
)
def test_training_fails_on_batches_from_the_host_and_on_other_rows(fault, message):
    stream = mm.Stream(recipe_for("synthetic:text", seq_length=training.SEQ_LENGTH))
    step = []
    for row in (stream[number] for number in (31, 28, 29, 30)):
        rows = training.rows_of(row.input_ids, row.labels, row.loss_mask, row.position_ids)
        step.append(training.Seen(rows, 1.0, "cuda", True, ""))
    training.check_batches([step], 7, stream, "cuda")
    step[2] = step[2]._replace(**fault)
    with pytest.raises(training.WrongRun, match=message):
        training.check_batches([step], 7, stream, "cuda")


@pytest.mark.parametrize("resumed", [[4, 3, 2, 1.1], [4, 3, 2, float("nan")]])
def test_training_fails_on_other_losses_after_the_resume(resumed):
    with pytest.raises(training.WrongRun, match="resumed run's losses"):
        training.check_losses([8, 7, 6, 5, 4, 3, 2, 1], resumed)


def test_the_fit_finds_a_known_cost():
    rows = cost.draw_rows(32768)
    pairs = np.array([sum(n * (n + 1) / 2 for n in lengths) for lengths in rows])
    assert [cost.count_pairs(lengths, 32768) for lengths in rows] == pairs.tolist()
    assert cost.count_pairs([9, 2], 4) == torch.ones(9, 9).tril().triu(-3).sum() + 3
    seconds = 2e-6 * (32768 + 7e-5 * pairs) * np.random.default_rng(0).normal(1, 0.005, len(pairs))
    fitted = cost.fit_pair_cost(pairs, seconds, 32768)
    assert fitted == pytest.approx(7e-5, rel=0.02)
    assert cost.worst_error(fitted, pairs, seconds, 32768) < 0.02
    assert cost.worst_error(3.5e-5, pairs, seconds, 32768) > cost.MAX_ERROR


def test_each_dependency_is_gathered_or_expected_on_the_machine():
    settings = (ROOT / "pyproject.toml").read_text()
    lists = re.findall(r"(?ms)^(?:requires|dependencies) = \[(.*?)\]$", settings)
    needed = set(re.findall(r'"([a-z][\w.-]*)[<>=;]', "".join(lists)))
    gathered = set(re.findall(r"(?m)^([\w.-]+)==", wheels.REQUIREMENTS.read_text()))
    assert {"torch", "nanobind", "sentencepiece"} <= needed
    assert needed <= gathered | set(wheels.ON_THE_MACHINE)
    assert not gathered & set(wheels.ON_THE_MACHINE)
