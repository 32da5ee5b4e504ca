"""Megatron's trainer under the real Slurm, on CPUs."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, free_port
from trainer_support import TINY, losses_in, needs_trainer, write_recipe

pytestmark = pytest.mark.launch


def train(slurm, *arguments, cwd, env=None):
    """Returns the log of a job with one rank on each node."""
    dry_run = {"CPU": "1", "RANKS": "1", "PYTHON": sys.executable, "MASTER_PORT": str(free_port())}
    job = slurm.wait(slurm.submit(*arguments, env=dry_run | (env or {}), cwd=cwd))
    assert (job.state, job.exit_code) == ("COMPLETED", "0:0"), job.log[-6000:]
    return job.log


def test_megatrons_gpt_script_saves_on_two_nodes_and_resumes_on_one(tmp_path, checkout, slurm):
    """The checkout brings the `megatron` that suits the script, and PYTHONPATH no longer does."""
    package = Path(importlib.util.find_spec("megatron.training").origin).parent.parent
    (checkout / "megatron").symlink_to(package)
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(path) != package.parent]
    env = {"PYTHONPATH": os.pathsep.join(paths)}

    work = tmp_path / "my run; $$ 'one'"
    command = [ROOT / "launch/slurm.sbatch", "../scripts/pretrain_gpt.py", *TINY, *write_recipe(work)]
    command += ["--position-embedding-type", "rope", "--num-layers", "1"]
    saving = ["--save", "check points", "--save-interval", "3"]
    log = train(slurm, "--nodes=2", *command, *saving, cwd=work, env=env)
    assert re.search(r"data_parallel_size \.+ 2", log) and re.search(r"params_dtype \.+ torch.float32", log)
    straight = losses_in(log)
    assert straight[6] < straight[1] - 0.3

    loading = ["--load", "check points", "--ckpt-step", "3"]
    resumed = losses_in(train(slurm, "--nodelist=second", *command, *loading, cwd=work, env=env))
    steps = (4, 6, "valid")  # Megatron logs step 5 averaged with step 4.
    assert [resumed[step] for step in steps] == pytest.approx([straight[step] for step in steps], abs=1e-5)
    assert 3 not in resumed


@needs_trainer
@pytest.mark.megatron
@pytest.mark.parametrize("job", ["gpt", "codon-mlm", "vlm", "dpo"])
def test_our_jobs_train_from_a_fresh_clone(tmp_path, slurm, job):
    """The clone has no built extension, so it must not hide the installed package."""
    for folder in ("launch", "megatron_mmdata"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    for recipe in (tmp_path / "launch" / "recipes").glob("*.yaml"):  # shorter rows, to save time
        recipe.write_text(re.sub(r"seq_length: \d+", "seq_length: 288", recipe.read_text()))
    log = train(slurm, "launch/slurm.sbatch", job, *TINY, "--global-batch-size", "2", "--num-layers", "1", cwd=tmp_path)
    losses = losses_in(log)
    assert losses[6] < losses[1] - 0.3 and re.search(r"params_dtype \.+ torch.bfloat16", log)
    assert re.search(r"calculate_per_token_loss \.+ True", log)
