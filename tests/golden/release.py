"""The rows, states and index files that each release gave for its cases, and the script that records them.

A release's files must never be written by later code. To record them, put a clean checkout of that release and this
`tests` folder on PYTHONPATH, and run `python -m golden.release COMMIT` from another folder.
"""

import functools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import megatron_mmdata as mm

HERE = Path(__file__).parent
FILE_TIME = 1_700_000_000
NOT_STORED = (".pyc", ".lock", ".files", ".shards")
"""The last two list a large source for the ranks of one job, by absolute paths."""
RESUMED = "resumed"
"""This stands in place of a start, for the rows that follow the stored state."""


@dataclass(frozen=True)
class Release:
    commit: str
    archive: Path
    """The archive holds the data, and each case's index folder. The pins and the floats lie beside it."""
    stretches: int | None = None
    """Float media is stored whole, or else as the first value and the mean of each of so many stretches."""

    def file(self, suffix):
        return HERE / (self.archive.name.partition(".")[0] + suffix)

    @functools.cached_property
    def pins(self):
        return json.loads(self.file(".json").read_text())

    @functools.cached_property
    def floats(self):
        with np.load(self.file(".npz")) as stored:
            return dict(stored)

    def thinned(self, values):
        if self.stretches is None or len(values) <= 2 * self.stretches:
            return values
        parts = np.array_split(values, self.stretches)
        return np.array([(part[0], part.mean(dtype=np.float64)) for part in parts], np.float32).flatten()


FIRST = Release("5cb1382", HERE / "release.tar.gz")
SECOND = Release("2cef7ee", HERE / "second_release.tar.xz", stretches=37)


def check_that_the_code_is(commit):
    checkout = Path(mm.__file__).parent
    found = subprocess.check_output(["git", "describe", "--always", "--dirty", "--abbrev=7"], cwd=checkout, text=True)
    if found.strip() != commit:
        sys.exit(f"{checkout} is at {found.strip()}. Put a clean checkout of {commit} first on PYTHONPATH.")


def set_times(folder):
    """Gives all files one time, since a file's time is part of the name of its index."""
    for path in folder.rglob("*"):
        os.utime(path, (FILE_TIME, FILE_TIME))


def pack(folder, path):
    with tarfile.open(path, f"w:{path.suffix[1:]}", format=tarfile.USTAR_FORMAT) as archive:
        for file in sorted(folder.rglob("*")):
            if file.is_file() and file.suffix not in NOT_STORED:
                archive.add(file, file.relative_to(folder))


def write_entries(path, entries):
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_case(case, data, index):
    """Returns the case's state, and what was observed after it and from each start."""
    loader = case.open(case.recipe(data, index), consumed=case.saved_at)
    for _ in range(case.saved_after):
        next(loader)
    state = loader.state_dict()
    with tempfile.TemporaryDirectory() as scratch:
        # Reading on would complete an index that is meant to be stored incomplete.
        recipe = case.recipe(data, scratch if case.on_demand else index)
        if case.on_demand:
            loader.close()
            loader = case.open(recipe, state=state)
        observed = {RESUMED: case.observe(loader)}
        for start in case.starts:
            observed[start] = case.observe(case.open(recipe, consumed=start))
    return state, observed


def record(release, cases, make_data, folder):
    check_that_the_code_is(release.commit)
    make_data(folder / "data")
    set_times(folder)
    pins, all_floats = {}, {}
    for name, case in cases.items():
        state, observed = record_case(case, folder / "data", folder / "index" / name)
        pins[name] = {"rows": {start: digests for start, (digests, _) in observed.items()}, "state": state}
        for start, (_, floats) in observed.items():
            for field, values in floats.items():
                all_floats[f"{name}, {start}, {field}"] = release.thinned(values)
    write_entries(release.file(".json"), pins)
    np.savez_compressed(release.file(".npz"), **all_floats)
    pack(folder, release.archive)


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        if commit == FIRST.commit:
            from golden.first_cases import CASES
            from golden.make_data import make_data

            record(FIRST, CASES, make_data, Path(scratch))
        else:
            from golden.second_cases import CASES
            from golden.second_data import make_second_data

            record(SECOND, CASES, make_second_data, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
