"""Runs that Megatron saved under 2cef7ee go on as they did then, whatever the defaults are now."""

import json

import pytest
from golden.checkpoints import ARCHIVE, PINS, RESUMES, provided_rows, resume
from support import unpack

pytestmark = pytest.mark.megatron

PINNED = json.loads(PINS.read_text())


@pytest.mark.launch
@pytest.mark.parametrize("name", RESUMES)
def test_megatrons_gpt_script_resumes_with_the_same_losses(name, tmp_path, checkout):
    assert resume(name, tmp_path, checkout / "pretrain_gpt.py") == pytest.approx(PINNED[name], abs=1e-4)


@pytest.mark.parametrize("dataloader_type", ["single", "external"])
def test_the_provider_goes_on_with_the_rows_that_the_data_flags_gave(dataloader_type, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(ARCHIVE, tmp_path) / "flags")
    assert provided_rows(dataloader_type) == PINNED[dataloader_type]
