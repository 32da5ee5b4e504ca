"""Claims: who may make a file."""

import errno
import os
import subprocess
import sys
import time

import pytest

from megatron_mmdata.storage.atomic import claim, publish

HOLDER = """
import pathlib, sys
from megatron_mmdata.storage.atomic import claim
with claim(pathlib.Path(sys.argv[1])) as mine:
    print(bool(mine), flush=True)
    sys.stdin.read()
"""


def test_one_holder_at_a_time_and_no_file_is_left(tmp_path):
    for _ in range(2):
        with claim(tmp_path / "a.index") as first:
            for _ in range(2):  # a refusal leaves the holder's lock alone
                with claim(tmp_path / "a.index") as second, claim(tmp_path / "b.index") as other:
                    assert first and not second and other
        assert not list(tmp_path.iterdir())


def age(lock, seconds):
    os.utime(lock, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("seconds", [11, -3600])
def test_a_silent_claim_is_taken_over_by_one_other(tmp_path, seconds):
    target = tmp_path / "a.index"
    with claim(target) as first:
        age(tmp_path / "a.lock", seconds)
        first.renew()
        with claim(target) as too_early:
            assert not too_early
        age(tmp_path / "a.lock", seconds)
        with claim(target) as second:
            age(tmp_path / "a.1.lock", 11)
            with claim(target) as third:
                assert second and not third
            age(tmp_path / "a.1.lock", 21)
            with claim(target) as third:
                assert third
    assert not list(tmp_path.iterdir())


def test_a_claim_that_yields_holds_only_against_its_like(tmp_path):
    target = tmp_path / "a.index"
    with claim(target, yields=True) as idle, claim(target, yields=True) as also_idle, claim(target) as urgent:
        assert idle and not also_idle and urgent
    with claim(target) as urgent, claim(target, yields=True) as idle:
        assert urgent and not idle


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    with publish(tmp_path / "a.index", mode=0o600):
        assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]
    assert (tmp_path / "a.index").stat().st_mode & 0o777 == 0o600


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
