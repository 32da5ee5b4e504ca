"""`mmdata index` stores the same bytes under any launcher, also when a worker is lost on the way."""

import os
import re
import signal
import subprocess
import sys

import pytest
from ray_support import LOOPBACK, running_ray
from support import run, torchrun
from worker_support import Corpus, files_in

from megatron_mmdata.cli.main import main

pytestmark = [pytest.mark.launch, pytest.mark.timeout(400)]
MMDATA = [sys.executable, "-m", "megatron_mmdata"]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return Corpus(tmp_path)


@pytest.fixture
def index_alone(corpus, monkeypatch):
    def index(place):
        with monkeypatch.context() as patch:
            patch.setenv("MMDATA_INDEX_DIR", str(place))
            assert main(["index", str(corpus.recipe)]) == 0
        corpus.take_notes()

    return index


@pytest.fixture
def expected(seaweed, bucket, index_alone, monkeypatch):
    """These are the objects that one process stores. The test's own go to `bucket`."""
    index_alone(place := seaweed.new_folder())
    monkeypatch.setenv("MMDATA_INDEX_DIR", bucket)
    objects = seaweed.objects(place)
    assert {name.rpartition(".")[2] for name in objects} >= {"index", "manifest"}
    return objects


@pytest.fixture
def start_node(corpus):
    """Starts one of two ranks, with a disk of its own."""
    nodes = []

    def start(rank):
        own_disk = str(corpus.folder / f"node{rank}")
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "MMDATA_READ_TIMEOUT": "6"}
        variables |= {"XDG_CACHE_HOME": own_disk, "MMDATA_CACHE_DIR": own_disk}
        nodes.append(subprocess.Popen([*MMDATA, "index", corpus.recipe], env=os.environ | variables))
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()
        node.wait()


def wait_for_trap(corpus, node):
    while not corpus.has_sprung():
        with pytest.raises(subprocess.TimeoutExpired):
            node.wait(0.05)


def test_torchrun_goes_on_after_a_rank_is_killed(corpus, seaweed, bucket, expected):
    corpus.arm("SIGKILL")
    output = torchrun(2, "-m", "megatron_mmdata", "index", corpus.recipe, fork=True, check=False)
    assert corpus.has_sprung() and "SIGKILL" in output
    output = torchrun(2, "-m", "megatron_mmdata", "index", corpus.recipe, fork=True)
    assert output.count("12 shards, 36 documents") == 1
    assert seaweed.objects(bucket) == expected


def test_a_node_takes_over_the_share_of_one_that_is_stopped(corpus, seaweed, bucket, expected, start_node):
    corpus.arm("SIGSTOP")
    stopped = start_node(1)
    wait_for_trap(corpus, stopped)
    assert start_node(0).wait(200) == 0
    assert seaweed.objects(bucket) == expected
    stopped.send_signal(signal.SIGCONT)
    assert stopped.wait(200) == 0 and seaweed.objects(bucket) == expected


def test_a_claim_in_a_folder_is_taken_over_from_a_stopped_holder(corpus, index_alone, start_node, monkeypatch):
    index_alone(corpus.folder / "alone")
    monkeypatch.setenv("MMDATA_INDEX_DIR", str(corpus.folder / "shared"))
    corpus.arm("SIGSTOP")
    wait_for_trap(corpus, start_node(1))
    assert list((corpus.folder / "shared").glob("*.lock"))
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "1.5")
    assert main(["index", str(corpus.recipe)]) == 0
    assert files_in(corpus.folder / "shared") == files_in(corpus.folder / "alone")


def test_a_slurm_array_with_a_killed_task(corpus, seaweed, bucket, expected, slurm):
    corpus.arm("SIGKILL")
    command = f"exec {' '.join(MMDATA)} index {corpus.recipe}"
    array = slurm.submit("--array=0-2", "--wrap", command)
    tasks = [slurm.wait(f"{array}_{number}") for number in range(3)]
    assert sorted(task.state for task in tasks) == ["COMPLETED", "COMPLETED", "FAILED"], tasks
    assert not any(name.endswith((".lock", ".partial")) for name in seaweed.objects(bucket))
    shares = corpus.take_notes().values()
    assert len(shares) == 3 and sum(map(len, shares)) == len({text for share in shares for text in share})

    assert main(["index", str(corpus.recipe)]) == 0
    assert not set(corpus.take_notes()[os.getpid()]) & {text for share in shares for text in share[:-3]}
    assert seaweed.objects(bucket) == expected


def test_ray_with_a_killed_worker(corpus, seaweed, bucket, expected):
    corpus.arm("SIGKILL")
    with running_ray() as address:
        output = run([*MMDATA, "index", corpus.recipe, "--ray", address], env=LOOPBACK, timeout=300)
        pids = corpus.take_notes()
        (corpus.folder / "data" / "000.jsonl").write_bytes(b'{"text": "a"}\n' + bytes(100) + b'\n{"text": "b"}\n')
        in_folder = LOOPBACK | {"MMDATA_INDEX_DIR": str(corpus.folder / "index")}
        refusal = run([*MMDATA, "index", corpus.recipe, "--ray", address], env=in_folder, timeout=300, check=False)
    assert re.search(r"A Ray worker could not index \S+000.jsonl: .*zero bytes", refusal) and "Traceback" not in refusal
    assert corpus.has_sprung() and "12 shards, 36 documents" in output
    assert seaweed.objects(bucket) == expected
    assert len(pids) >= 2


def test_ray_is_refused_where_it_cannot_work(corpus, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["index", str(corpus.recipe), "--ray"]) == 1
    assert "megatron-mmdata[ray]" in capsys.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["index", str(corpus.recipe), "--ray"]) == 1
    assert "outside torchrun" in capsys.readouterr().err
