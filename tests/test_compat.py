"""The table of patches is complete, and fits the installed versions."""

import json
import re

import pytest
from support import ROOT
from trainer_support import TINY, needs_trainer, train, write_recipe

from megatron_mmdata import compat
from megatron_mmdata.plugin.trainer import warn_if_untested

pytestmark = pytest.mark.every_megatron

LIST_OUR_CODE = """
import inspect, json, runpy, sys, torch

sys.path.insert(0, LAUNCH)
runpy.run_path(LAUNCH + "/pretrain_gpt.py", run_name="__main__")

def is_ours(value):
    if isinstance(value, torch.cuda.Stream):  # Megatron has made it itself, of the stand-in class
        return False
    code = getattr(value, "__code__", None) if inspect.isfunction(value) else None
    origin = code.co_filename if code else value.__module__ if inspect.isclass(value) else type(value).__module__
    return "megatron_mmdata" in origin

found = set()
for module_name, module in list(sys.modules.items()):
    for name, value in list(vars(module).items()) if module_name.startswith("megatron.") else ():
        if is_ours(value):
            found.add(name)
        elif inspect.isclass(value) and value.__module__ == module_name:
            found |= {f"{name}.{member}" for member, each in vars(value).items() if is_ours(each)}
print("OURS", json.dumps(sorted(found)))
"""


@needs_trainer
@pytest.mark.launch
def test_a_run_changes_nothing_in_megatron_that_the_table_lacks(tmp_path):
    (tmp_path / "listing.py").write_text(LIST_OUR_CODE.replace("LAUNCH", repr(str(ROOT / "launch"))))
    flags = [*TINY, *write_recipe(tmp_path), "--num-layers", "1", "--train-iters", "2", "--full-validation"]
    flags += [
        "--num-experts",
        "2",
        "--disable-bias-linear",
        "--iterations-to-skip",
        "2",
        "--tensorboard-dir",
        tmp_path / "board",
    ]
    found = set(json.loads(re.search("OURS (.*)", train(1, tmp_path / "listing.py", *flags))[1]))
    listed = {target.path for patch in compat.Patch for target in patch.targets}
    assert {"save_checkpoint", "GPTModel.forward", "dummy_train_step"} <= found <= listed


def test_a_version_that_is_not_tested_is_named(monkeypatch, caplog):
    warn_if_untested()
    assert "has not been tested" not in caplog.text
    monkeypatch.setattr("megatron.core.__version__", "0.22.0rc1+abc123")
    warn_if_untested()
    assert "megatron-core 0.22.0rc1+abc123 has not been tested" in caplog.text
