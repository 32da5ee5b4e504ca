"""Runs that Megatron saved under 2cef7ee go on as they did then, whatever the defaults are now."""

import json

import pytest
from golden.checkpoints import ARCHIVE, PINS, SHOWN, provided_rows, resume, shown_step
from support import unpack

PINNED = json.loads(PINS.read_text())


def assert_resumes(name, folder, checkout):
    assert resume(name, folder, checkout / "pretrain_gpt.py") == pytest.approx(PINNED[name], abs=1e-4)


@pytest.mark.launch
@pytest.mark.megatron
def test_a_run_on_chats_resumes_from_each_of_its_checkpoints(tmp_path, checkout):
    """The first resume saves into the folder, which must keep what it knows of the earlier checkpoint's stream."""
    unpack(ARCHIVE, tmp_path)
    assert_resumes("chats after the change of stream", tmp_path, checkout)
    saved = tmp_path / "chats" / "saved"
    assert all((saved / f"iter_{iteration:07}" / "mmdata_stream.json").exists() for iteration in (2, 4, 8))
    assert_resumes("chats before the change of stream", tmp_path, checkout)


@pytest.mark.launch
@pytest.mark.megatron
def test_a_run_on_megatrons_data_flags_resumes(tmp_path, checkout):
    assert_resumes("data flags", unpack(ARCHIVE, tmp_path), checkout)


@pytest.mark.megatron
@pytest.mark.parametrize("dataloader_type", ["single", "external"])
def test_the_provider_goes_on_with_the_rows_that_the_data_flags_gave(dataloader_type, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(ARCHIVE, tmp_path) / "flags")
    assert provided_rows(dataloader_type) == PINNED[dataloader_type]


@pytest.mark.parametrize("arguments", SHOWN)
def test_show_says_what_a_step_trained_on(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(ARCHIVE, tmp_path) / "chats")
    assert shown_step(arguments) == PINNED[arguments]
