"""A real Slurm cluster of two nodes on this machine's loopback address. Tests get it from the `slurm` fixture.

Each cluster has its own munge key and socket, ports and folders, so several can run at once, and none touches a Slurm
that the machine may have.
"""

import contextlib
import getpass
import ipaddress
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import free_port

NODES = ("first", "second")  # These are no host names, as on clusters that give each node a NodeAddr.
GPUS_PER_NODE = 8
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"}
DAEMON_PATH = f"{os.environ['PATH']}:/usr/sbin"

# As on many clusters, a task is bound to one core unless it asks otherwise, and a job's log is truncated at its start.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=Threads
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=5
JobFileAppend=0
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@dataclass(frozen=True)
class Job:
    """What Slurm says of a job, or of one task of an array."""

    state: str
    exit_code: str
    log: str


class Cluster:
    def __init__(self, folder, address):
        self.folder = folder
        self.address = address
        self._daemons = []

    def start(self):
        self._write_configuration()
        files = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start_daemon("munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files)
        self.wait_until((self.folder / "munge.socket").exists, "munged's socket")
        self._start_daemon("slurmctld", "-D")
        for node in NODES:
            self._start_daemon("slurmd", "-D", "-N", node)
        states = ("sinfo", "--noheader", "--Node", "--format=%T")
        self.wait_until(lambda: self.run(*states).split() == ["idle"] * len(NODES), "idle nodes")

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            try:
                daemon.wait(30)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()

    def run(self, *command, env=None, cwd=None):
        """Runs one of Slurm's commands against this cluster, and returns what it printed."""
        done = subprocess.run(
            list(map(str, command)), env=self._environment(env), cwd=cwd, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, f"{command[0]} failed: {done.stderr}\n{self._daemon_log()}"
        return done.stdout

    def submit(self, *arguments, env=None, cwd=None):
        """Calls sbatch, and returns the job's id. An array's task is then f"{id}_{index}"."""
        output = f"--output={self.folder}/job-%j.log"
        return self.run("sbatch", "--parsable", output, *arguments, env=env, cwd=cwd).strip()

    def job(self, job_id):
        shown = self.run("scontrol", "show", "job", job_id)
        number, state, exit_code = (re.search(rf"\b{key}=(\S+)", shown)[1] for key in ("JobId", "JobState", "ExitCode"))
        log = self.folder / f"job-{number}.log"
        return Job(state, exit_code, log.read_text(errors="replace") if log.exists() else "")

    def wait(self, job_id, timeout=500):
        """Returns the job once it has ended."""
        self.wait_until(lambda: self.job(job_id).state in ENDED, f"the end of job {job_id}", timeout)
        return self.job(job_id)

    def wait_until(self, condition, what, timeout=200):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or any(daemon.poll() is not None for daemon in self._daemons):
                logs = [log.read_text(errors="replace")[-3000:] for log in sorted(self.folder.glob("job-*.log"))[-1:]]
                pytest.fail("\n".join([f"Waited in vain for {what}.", self._daemon_log(), *logs]))
            time.sleep(0.5)

    def cancel_all_jobs(self):
        self.run("scancel", "--partition=all")
        self.wait_until(lambda: not self.run("squeue", "--noheader"), "an empty queue")

    def _write_configuration(self):
        host = socket.gethostname().partition(".")[0]
        hardware = f"CPUs={os.cpu_count()} Gres=gpu:{GPUS_PER_NODE}"
        nodes = [
            f"NodeName={node} NodeHostname={host} NodeAddr={self.address} Port={free_port()} {hardware}"
            for node in NODES
        ]
        settings = {"host": host, "address": self.address, "port": free_port(), "user": getpass.getuser()}
        text = CONFIGURATION.format(folder=self.folder, nodes="\n".join(nodes), **settings)
        (self.folder / "slurm.conf").write_text(text)
        for gpu in range(GPUS_PER_NODE):
            (self.folder / f"gpu{gpu}").touch()
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-{GPUS_PER_NODE - 1}]\n")
        (self.folder / "munge.key").write_bytes(os.urandom(1024))
        (self.folder / "munge.key").chmod(0o400)

    def _start_daemon(self, name, *arguments):
        # The signal ends the daemon even if pytest is killed.
        command = ["setpriv", "--pdeathsig=TERM", shutil.which(name, path=DAEMON_PATH), *arguments]
        with open(self.folder / "daemons.log", "a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": self.folder}
            self._daemons.append(subprocess.Popen(command, env=self._environment(), **options))

    def _daemon_log(self):
        return (self.folder / "daemons.log").read_text(errors="replace")[-3000:]

    def _environment(self, more=None):
        """The tests may themselves run in a job of another cluster, whose variables must not reach this one."""
        inherited = {name: value for name, value in os.environ.items() if not re.match("SLURM|SBATCH_|SRUN_", name)}
        return {**inherited, "SLURM_CONF": str(self.folder / "slurm.conf"), **(more or {})}


@contextlib.contextmanager
def running_cluster():
    if not all(shutil.which(name, path=DAEMON_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        pytest.skip("Slurm and munge are not installed")
    address = socket.gethostbyname(socket.gethostname())  # Slurm listens there, or else on every address.
    if not ipaddress.ip_address(address).is_loopback:
        pytest.skip("this machine's name does not stand for a loopback address")
    # pytest's own folders are too deep for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        cluster = Cluster(Path(folder), address)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
