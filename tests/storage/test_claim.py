"""Claims: who may make a file."""

import errno
import os
import subprocess
import sys

import pytest

from megatron_mmdata.storage.atomic import claim

HOLDER = """
import pathlib, sys
from megatron_mmdata.storage.atomic import claim
with claim(pathlib.Path(sys.argv[1])) as mine:
    print(mine, flush=True)
    sys.stdin.read()
"""


def test_one_holder_at_a_time_and_no_file_is_left(tmp_path):
    for _ in range(2):
        with claim(tmp_path / "a.index") as first:
            for _ in range(2):  # a refusal leaves the holder's lock alone
                with claim(tmp_path / "a.index") as second, claim(tmp_path / "b.index") as other:
                    assert (first, second, other) == (True, False, True)
        assert not list(tmp_path.iterdir())


@pytest.mark.launch
@pytest.mark.timeout(120)
def test_a_claim_ends_with_its_holder(tmp_path):
    target = tmp_path / "a.index"
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, target], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"True\n"
        with claim(target) as mine:
            assert not mine
        child.kill()
    with claim(target) as mine:
        assert mine
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_everyone_may_work(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    (tmp_path / "a.lock").write_text("1\nanother-node\n")
    with claim(tmp_path / "a.index") as first, claim(tmp_path / "a.index") as second:
        assert first and second
