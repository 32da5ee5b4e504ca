"""Follows the guide to a loss spike, with Megatron-LM's own script."""

import re
from pathlib import Path

import pytest
from cli_support import command
from support import ROOT
from trainer_support import logged_in, losses_in, needs_trainer, train

pytestmark = [pytest.mark.launch, pytest.mark.megatron, needs_trainer]
mmdata = pytest.fixture(command)


def test_the_planted_document_comes_first_and_the_resumed_run_has_no_spike(mmdata, checkout):
    page = (ROOT / "docs/guides/loss-spike.md").read_text()
    recipe, exclusion = re.findall(r"(?s)```yaml\n(.*?)```", page)
    flags = re.search(r'FLAGS="([^"]*)"', page)[1].split()
    first_job, second_job = re.findall(r"per-node (\d) .* \$FLAGS(.*)", page)
    first_show, to_html, second_show = (line.split() for line in re.findall(r"(?m)^mmdata (.*)", page))
    step = int(first_show[2])

    def run(ranks, own_flags):
        return losses_in(train(ranks, checkout / "pretrain_gpt.py", *flags, *own_flags.split()))

    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], {})
    Path("recipe.yaml").write_text(recipe)
    losses = run(*first_job)
    usual = max(losses[each] for each in range(step - 4, step))
    assert losses[step] > usual + 0.5
    assert max(range(step - 20, 61), key=logged_in("tensorboard")["web/loss"].__getitem__) == step

    printed = mmdata(*first_show)
    assert f"a spike at step {step}." in printed
    assert printed[printed.index("exclude:") :].startswith(exclusion.strip())
    mmdata(*to_html)
    assert f"<title>Step {step}: loss" in Path("spike.html").read_text()

    Path("recipe.yaml").write_text(recipe + exclusion)
    assert run(*second_job)[step] <= usual
    assert "has no spike" in mmdata(*second_show)
