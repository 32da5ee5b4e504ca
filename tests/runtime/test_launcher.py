import math
import os

import pytest

from megatron_mmdata.runtime import process

TORCHRUN = {"LOCAL_WORLD_SIZE": 8}
TASK_FOR_EACH_RANK = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 48}
TASK_FOR_EACH_NODE = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 48}


@pytest.mark.parametrize(
    ("variables", "own", "of_parent", "cores", "workers"),
    [
        pytest.param({}, 112, 112, 112, 8, id="alone"),
        pytest.param({}, 1, 112, 1, 1, id="taskset"),
        pytest.param(TORCHRUN, 112, 112, 14, 8, id="torchrun"),
        pytest.param(TORCHRUN, 56, 112, 14, 8, id="torchrun binds to NUMA nodes"),
        pytest.param(TORCHRUN, 32, 32, 4, 3, id="torchrun in a cpuset"),
        pytest.param(TORCHRUN, 2, 2, 1, 1, id="more ranks than cores"),
        pytest.param(TASK_FOR_EACH_RANK, 6, 6, 6, 5, id="srun binds"),
        pytest.param(TASK_FOR_EACH_RANK, 112, 112, 6, 5, id="srun does not bind"),
        pytest.param(TASK_FOR_EACH_RANK | TORCHRUN, 6, 112, 6, 5, id="srun with torchrun's variables"),
        pytest.param(TASK_FOR_EACH_NODE | TORCHRUN, 48, 48, 6, 5, id="srun binds torchrun"),
        pytest.param(TASK_FOR_EACH_NODE | TORCHRUN, 112, 112, 6, 5, id="srun does not bind torchrun"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 56, 112, 14, 8, id="mpirun binds to sockets"),
    ],
)
def test_workers_follow_the_cores_of_a_rank(monkeypatch, variables, own, of_parent, cores, workers):
    for name in TASK_FOR_EACH_RANK | TORCHRUN:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(process, "cpu_quota", lambda: math.inf)
    monkeypatch.setattr(os, "cpu_count", lambda: 112)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(own if pid == os.getpid() else of_parent)))
    assert (process.cores(), process.default_workers()) == (cores, workers)


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ],
)
def test_each_launcher_gives_the_rank(monkeypatch, names):
    monkeypatch.setattr(os, "environ", dict(zip(names, ("11", "3", "16"), strict=True)))
    assert (process.rank(), process.local_rank(), process.world_size()) == (11, 3, 16)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "1600000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 14),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "3200000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("2:cpu,cpuacct:/docker/1f", {"cpu,cpuacct/cpu.cfs_quota_us": "24", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 3),
        ("3:cpuset:/\n1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 14),
    ],
)
def test_the_ranks_divide_a_containers_quota(tmp_path, monkeypatch, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    quota = process.cpu_quota(tmp_path)
    monkeypatch.setattr(process, "cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "8"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(112)))
    assert process.cores() == cores
