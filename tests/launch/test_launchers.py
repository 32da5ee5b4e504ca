"""What the launchers hand to each rank, through the real torchrun and the real Slurm. probe.py stands for the ranks."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, free_port, run

pytestmark = pytest.mark.launch

LAUNCH = ROOT / "launch"
RUNNER = ["-u", "-m", "megatron_mmdata.run"]
# The last three look like short forms of torchrun's own flags, and like the end of its flags.
AWKWARD = ["two words", "", "*", "a'b\"c", "$HOME `id`; x", "$$ ${local_rank}", "back\\slash &", "two\nlines"]
AWKWARD += ["--n", "--log", "--"]


class Probe:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        python = folder / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(ROOT / "tests/launch/probe.py")])} "$@"\n')
        python.chmod(0o755)
        self.env = {"PYTHON": sys.executable, "PYTHON_EXEC": str(python), "PROBE_FOLDER": str(folder), "RANKS": "1"}
        self.env["MASTER_PORT"] = str(free_port())

    def ranks(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("*.json"))]


@pytest.fixture
def probe(tmp_path, monkeypatch):
    for name in ("CUDA_DEVICE_MAX_CONNECTIONS", "PYTHONSAFEPATH"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "my script.py").touch()
    return Probe(tmp_path / "probe")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_script_in_a_checkout_gets_its_megatron_and_only_the_users_flags(tmp_path, probe):
    for name in ("Megatron LM/megatron/core/__init__.py", "Megatron LM/examples/bert/train.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "link.sh").symlink_to(LAUNCH / "single_node.sh")
    command = ["Megatron LM/examples/bert/train.py", *AWKWARD, "--use-megatron-fsdp"]
    run([tmp_path / "link.sh", *command], env=probe.env | {"PYTHONPATH": "/theirs"}, cwd=tmp_path)
    [rank] = probe.ranks()
    assert rank["arguments"] == [*RUNNER, *command] and rank["cwd"] == str(tmp_path)
    assert rank["env"]["PYTHONPATH"] == f"{tmp_path}/Megatron LM:/theirs"
    assert not {"CUDA_DEVICE_MAX_CONNECTIONS", "PYTHONSAFEPATH"} & rank["env"].keys()


@pytest.mark.parametrize("arguments", [[], ["gtp"], ["missing.py", "--lr", "1"], ["--lr", "1"]])
def test_what_is_neither_a_job_nor_a_file_is_refused(tmp_path, arguments):
    output = run([LAUNCH / "single_node.sh", *arguments], cwd=tmp_path, check=False)
    assert f"'{''.join(arguments[:1])}' is neither a job nor a file in {tmp_path}" in output


def test_slurm_gives_each_node_the_arguments_its_gpus_and_all_its_cores(tmp_path, probe, slurm):
    shutil.copytree(LAUNCH, tmp_path / "our code" / "launch")
    exported = ",".join([*probe.env, "PATH", "SLURM_CONF", "CPU=1", "GPU=a100"])
    options = ["--nodes=2", "--gpus-per-node=4", f"--export={exported}"]
    command = ["my script.py", *AWKWARD]
    job_id = slurm.submit(*options, "our code/launch/slurm.sbatch", *command, env=probe.env, cwd=tmp_path)
    job = slurm.wait(job_id)
    assert (job.state, job.exit_code) == ("COMPLETED", "0:0"), job.log
    assert [rank["env"]["SLURMD_NODENAME"] for rank in probe.ranks()] == ["first", "second"]
    for rank in probe.ranks():
        assert rank["arguments"] == [*RUNNER, "--cpu", "--gpu", "a100", *command]
        assert (rank["cwd"], rank["cpus"]) == (str(tmp_path), os.cpu_count())
        assert (rank["env"]["WORLD_SIZE"], rank["env"]["MASTER_ADDR"]) == ("2", slurm.address)
        assert rank["env"]["SLURM_GPUS_ON_NODE"] == "4"
        assert rank["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_a_node_that_fails_ends_the_job_and_all_its_ranks(tmp_path, probe, slurm):
    env = probe.env | {"PROBE_FAILS": "1"}
    job = slurm.wait(slurm.submit("--nodes=2", LAUNCH / "slurm.sbatch", "my script.py", env=env, cwd=tmp_path), 200)
    assert job.state == "FAILED" and job.exit_code != "0:0" and "this rank has failed" in job.log
    assert len(probe.ranks()) == 2
    slurm.wait_until(lambda: not any(is_running(rank["pid"]) for rank in probe.ranks()), "the end of the ranks", 60)


def test_a_requeued_job_starts_again_and_keeps_its_log(tmp_path, probe, slurm):
    job_id = slurm.submit(LAUNCH / "slurm.sbatch", "my script.py", env=probe.env | {"PROBE_WAITS": "1"}, cwd=tmp_path)
    slurm.wait_until(probe.ranks, "the first start")
    [first] = probe.ranks()
    slurm.run("scontrol", "requeue", job_id)
    job = slurm.wait(job_id)
    assert job.state == "COMPLETED" and job.log.count("rank 0 has started") == 2, job.log
    assert "after 1 restarts" in job.log and not is_running(first["pid"])


def test_a_copy_of_the_batch_script_finds_the_launcher_or_says_how(tmp_path, slurm):
    """A job that reaches multi_node.sh is refused there, since it names no script."""
    copy = shutil.copy(LAUNCH / "slurm.sbatch", tmp_path / "mine.sbatch")
    jobs = [
        slurm.submit(copy, cwd=ROOT),
        slurm.submit(copy, cwd=tmp_path, env={"LAUNCH_DIR": str(LAUNCH)}),
        slurm.submit(copy, cwd=tmp_path),
    ]
    from_the_root, told, lost = map(slurm.wait, jobs)
    assert "is neither a job nor a file" in from_the_root.log and "is neither a job nor a file" in told.log
    assert "Set LAUNCH_DIR" in lost.log
    assert {(job.state, job.exit_code) for job in (from_the_root, told, lost)} == {("FAILED", "2:0")}


def test_a_container_mounts_the_launcher_the_scripts_checkout_and_the_working_folder(tmp_path, slurm):
    """Pyxis needs a container runtime, so a stand-in for srun prints the options that Pyxis would get."""
    for name in ("lm/megatron/core/__init__.py", "lm/examples/train.py", "work/bin/srun"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    work = tmp_path / "work"
    (work / "bin/srun").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    env = {"IMAGE": "image.sqsh", "MOUNTS": "/data:/data", "PATH": f"{work}/bin:{os.environ['PATH']}"}
    job = slurm.wait(slurm.submit(LAUNCH / "slurm.sbatch", "../lm/examples/train.py", env=env, cwd=work))
    options = dict(line.split("=", 1) for line in job.log.splitlines() if line.startswith("--container"))
    mounts = {f"{folder}:{folder}" for folder in (work, LAUNCH.resolve(), tmp_path / "lm", Path("/data"))}
    assert set(options.pop("--container-mounts").split(",")) == mounts
    assert options == {"--container-image": "image.sqsh", "--container-workdir": str(work)}
