"""The machinery of .ci/run: a stage fails on an unexpected skip, and the tally on a test that no stage ran."""

import re
import shutil
import sys

import ci_stages
import pytest
from support import ROOT, TESTS, run

SUITE = """
import pytest

def test_plain(): pass

@pytest.mark.megatron
def test_needs_the_trainer(request):
    if request.config.option.stage == "megatron-0.16":
        pytest.skip("this megatron-core has no megatron.training")

@pytest.mark.gpu
def test_needs_a_gpu(): pass
"""


@pytest.fixture
def suite(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n  megatron\n  gpu\n")
    (tmp_path / "test_suite.py").write_text(SUITE)
    return tmp_path


def run_stage(folder, stage, markers, *options, check=True):
    command = [sys.executable, "-m", "pytest", "-p", "ci_stages", f"--stage={stage}", "--records=records"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    return run([*command, "-p", "xdist", "-m", markers, *options], cwd=folder, env=env, check=check)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_skip_fails_every_stage_that_does_not_expect_it(suite, workers):
    (suite / "test_file.py").write_text("import pytest\npytest.importorskip('absent')\n")
    (suite / "test_more.py").write_text("""
import pytest
def test_late(): pytest.skip("this megatron-core has no megatron.training")
@pytest.mark.skipif(True, reason="a new reason")
def test_early(): pass
@pytest.mark.xfail(reason="broken")
def test_broken(): assert False
""")
    output = run_stage(suite, "megatron-0.20", "not gpu", "-n", workers, check=False)
    assert set(re.findall(r"(?m)^(test_\S+): (.{12})", output.partition("does not expect")[2])) == {
        ("test_file.py", "could not im"),
        ("test_more.py::test_late", "this megatro"),
        ("test_more.py::test_early", "a new reason"),
        ("test_more.py::test_broken", "xfail: broke"),
    }


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_tally_names_what_every_stage_left_out_or_skipped(suite, workers):
    def tally(check):
        return run([sys.executable, TESTS / "ci_stages.py", suite / "records"], check=check)

    (suite / "test_file.py").write_text(
        "import pytest\npytest.skip('needs megatron-core 0.21', allow_module_level=True)"
    )
    assert "2 skipped" in run_stage(suite, "megatron-0.16", "megatron", "-n", workers)
    assert "Run the stage floors first" in tally(check=False)
    for stage in ci_stages.STAGES - {"megatron-0.16"}:
        for kind in ("found", "ran"):
            (suite / "records" / f"{stage}.{kind}").touch()
    lost = ["test_file.py", "test_suite.py::test_needs_the_trainer", "test_suite.py::test_plain"]
    assert tally(check=False).splitlines()[1:] == lost

    (suite / "test_file.py").write_text("def test_now_runs(): pass")
    run_stage(suite, "megatron-0.21", "not gpu")
    assert "Each of the 3 tests ran" in tally(check=True)


def run_ci(folder, *stages, failing="", check=True):
    """Runs the script with stages that only print, and returns its output and its summary."""
    (folder / ".ci").mkdir(exist_ok=True)
    shutil.copy(ROOT / ".ci/run", folder / ".ci")
    stand_in = """do_stage() {
        echo "began $1" >&2
        if [[ $1 == lint ]]; then sleep 1; fi
        test "$1" != "$FAILING"
        echo "ended $1"
    }"""
    command = ["bash", "-c", f'source .ci/run; {stand_in}; main "$@"', "test", *stages]
    output = run(command, cwd=folder, env={"FAILING": failing}, check=check)
    return output, dict(re.findall(r"(?m)^(\S+) +(\w+) after +\d+ s", output.partition("== Summary")[2]))


def test_stages_run_alone_or_all_together(tmp_path):
    output, summary = run_ci(tmp_path, "lint")
    assert summary == {"lint": "passed"} and re.findall("ended (.*)", output) == ["lint"]
    assert int(re.search(r"lint +passed after +(\d+) s", output)[1]) >= 1
    output, summary = run_ci(tmp_path)
    assert summary.keys() >= ci_stages.STAGES and re.findall("ended (.*)", output) == list(summary)
    script = (ROOT / ".ci/run").read_text()
    defined = " | ".join(re.findall(r"(?m)^    ([\w.| -]+)\)$", script)).split(" | ")
    assert sorted(defined) == sorted(summary)
    assert "There is no stage 'lnit'" in run_ci(tmp_path, "lnit", check=False)[0]


@pytest.mark.parametrize("failing", ["megatron-0.16", "lint", "tally"])
def test_a_stage_stops_at_its_first_failure_and_fails_the_run_while_the_others_go_on(tmp_path, failing):
    output, summary = run_ci(tmp_path, failing=failing, check=False)
    assert f"began {failing}" in output and f"ended {failing}" not in output
    assert summary.pop(failing) == "FAILED" and set(summary.values()) == {"passed"}
