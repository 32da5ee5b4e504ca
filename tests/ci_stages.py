"""A pytest plugin with which .ci/run makes sure that no test is lost in silence.

    pytest -p ci_stages --stage NAME --records FOLDER   fails on a skip that this stage does not expect
    python tests/ci_stages.py FOLDER                    fails if a test ran in none of the stages

A stage deselects by marker what it cannot have. The skips that remain are listed here, each with the stages in which it
is right. A skip for a feature that Megatron lacks names only the versions that lack it.
"""

import sys
from pathlib import Path

STAGES = {"megatron-0.16", "megatron-0.19", "megatron-0.20", "megatron-0.21", "newest", "floors"}

# The start of a skip's reason, and the stages that expect it.
EXPECTED_SKIPS = {
    # The version of Megatron.
    "this megatron-core has no megatron.training": {"megatron-0.16"},
    "could not import 'megatron.training": {"megatron-0.16"},
    "this Megatron's Mamba layers derive them by themselves": {"megatron-0.16"},
    "needs megatron-core 0.21": {"megatron-0.16", "megatron-0.19"},
    "this megatron-core has no packing scheduler": {"megatron-0.19"},
    "this Megatron counts from a built configuration": {"megatron-0.21"},
    # The packages of the environment.
    "could not import 'torchvision'": {"megatron-0.16"},  # a whole file, before its marker can be seen
    "TRANSFORMER_ENGINE, a folder": {"megatron-0.16"},
    "MMDATA_OTHER_TOKENIZERS, a folder": {"megatron-0.16", "floors"},
    "could not import 'transformers'": {"floors"},
    "transformers needs tokenizers 0.2x": {"newest"},
    "the answer comes from tokenizers 0.2x": {"newest"},
}


def is_expected(reason, stage):
    return any(reason.startswith(start) and stage in stages for start, stages in EXPECTED_SKIPS.items())


def pytest_addoption(parser):
    parser.addoption("--stage", required=True, choices=sorted(STAGES), help="the stage of .ci/run that this is")
    parser.addoption("--records", required=True, type=Path, help="the folder for the lists of tests found and run")


def pytest_configure(config):
    config.pluginmanager.register(Stage(config.option.stage, Path(config.option.records)))


class Stage:
    """Watches one run of pytest. Under xdist the workers find the tests, and the controller hears their results."""

    def __init__(self, name, records):
        self.name = name
        self.records = records
        self.found = []
        self.ran = []
        self.unexpected_skips = {}

    def pytest_itemcollected(self, item):
        """This comes before the selection by marker, so it also sees the tests that this stage leaves out."""
        if not item.get_closest_marker("gpu"):  # CI has no GPU
            self.found.append(item.nodeid)

    def pytest_collectreport(self, report):
        if report.skipped:  # a whole file
            self.found.append(report.nodeid)
            self._check_skip(report)

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self._check_skip(report)
        elif report.when == "call" or report.failed:
            self.ran.append(report.nodeid)

    def pytest_sessionfinish(self, session):
        worker = getattr(session.config, "workerinput", {}).get("workerid")
        is_controller = session.config.pluginmanager.has_plugin("dsession")
        if worker in (None, "gw0") and not is_controller:
            self._write("found", self.found)
        if worker is None:
            self._write("ran", self.ran)
            if self.unexpected_skips and not session.exitstatus:
                session.exitstatus = 1

    def pytest_terminal_summary(self, terminalreporter):
        if self.unexpected_skips:
            terminalreporter.section(f"FAILED: skips that the stage {self.name} does not expect", red=True)
            for test, reason in self.unexpected_skips.items():
                terminalreporter.line(f"{test}: {reason}")
            terminalreporter.line("Provide what they need, mark them, or add the reason to tests/ci_stages.py.")

    def _check_skip(self, report):
        if hasattr(report, "wasxfail"):
            reason = f"xfail: {report.wasxfail}"
        else:
            reason = report.longrepr[2].removeprefix("Skipped: ")
        if not is_expected(reason, self.name):
            self.unexpected_skips[report.nodeid] = reason

    def _write(self, kind, tests):
        self.records.mkdir(parents=True, exist_ok=True)
        (self.records / f"{self.name}.{kind}").write_text("".join(f"{test}\n" for test in tests))


def tally(records):
    """Exits with a list of the tests and files that some stage found, and that every stage left out or skipped."""
    found, ran = set(), set()
    for stage in sorted(STAGES):
        for kind, tests in (("found", found), ("ran", ran)):
            file = records / f"{stage}.{kind}"
            if not file.exists():
                sys.exit(f"{file} does not exist. Run the stage {stage} first.")
            tests.update(file.read_text().splitlines())
    files_that_ran = {test.partition("::")[0] for test in ran}
    if lost := sorted(found - ran - files_that_ran):
        sys.exit("\n".join(["These ran in no stage. Give each the marker of a stage that has what it needs.", *lost]))
    print(f"Each of the {len(ran)} tests ran in at least one stage.")


if __name__ == "__main__":
    tally(Path(sys.argv[1]))
