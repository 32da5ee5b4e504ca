"""Runs the manual's examples in a folder that has the files they name, and each guide in an empty one."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from media_support import flat, write_tar
from support import ROOT, write_bin, write_parquet
from trainer_support import start_run

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.examples import shapes
from megatron_mmdata.formats.records import ShardFile
from megatron_mmdata.models.styles import STYLES, Style
from megatron_mmdata.recipe import media, recipe

MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in MANUAL}
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]
BASE = {"seq_length": 4096, "tokenizer": "bytes", "sources": ["web/*.parquet"]}
SAMPLE = {"jpg": flat(99, kind="JPEG"), "txt": "A grey picture."}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def pages_with(language):
    return [page for page in PAGES if page not in GUIDES and blocks(page, language)]


def run_command(line, capsys):
    command, _, target = line.partition("#")[0].partition(" > ")
    assert main(shlex.split(command)[1:]) == 0, line
    printed = capsys.readouterr().out
    assert printed or "--html" in command
    if target:
        Path(target.strip()).write_text(printed)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    texts = [f"Page {number} says this. " * (1 + number % 40) for number in range(2000)]
    for name in ("web/0000", "web/0001", "books", "heldout", "crawl-2027/0"):
        write_parquet(folder / f"{name}.parquet", text=texts, id=[f"{name}-{number}" for number in range(len(texts))])
    (folder / "names.txt").write_text("web/0001.parquet:5\n")
    (folder / "ids.txt").write_text("web/0000-9\n")
    write_parquet(folder / "rated.parquet", text=texts[:2], score=[2, 3], language=["en", "de"])
    write_parquet(folder / "clusters.parquet", members=[texts[:3], texts[3:5]])
    (folder / "noise.py").write_text("def drop_labels(ids, rng): return ids, rng.random(len(ids)) < 0.9")
    (folder / "code").mkdir()
    with pa.output_stream(folder / "code" / "0.jsonl.zst") as file:
        file.write("\n".join(json.dumps({"text": text}) for text in texts).encode())
    for name in ("web", "code"):
        write_bin(folder / f"{name}_text_document", [[5, 6, 7] * 50] * 400, np.uint16)
    for name in ("cc12m/0", *(f"cc12m-{number:04}" for number in range(4))):
        write_tar(folder / f"{name}.tar", [(f"{n}.{kind}", data) for n in range(9) for kind, data in SAMPLE.items()])
    (folder / "images").mkdir()
    (folder / "images" / "a.jpg").write_bytes(SAMPLE["jpg"])
    turns = [{"from": "human", "value": "<image> What is it?"}, {"from": "gpt", "value": "Grey."}]
    (folder / "llava.json").write_text(json.dumps([{"image": "a.jpg", "conversations": turns}]))
    (folder / "pictures.yaml").write_text(
        yaml.safe_dump(BASE | {"sources": "cc12m", "image": {"size": 32, "tokens": 900}})
    )
    return folder


@pytest.fixture
def folder(files, monkeypatch):
    monkeypatch.chdir(files)
    (files / "recipe.yaml").write_text(blocks("README.md", "yaml")[0])
    return files


def marked_for_its_recipes(page):
    needs_torchvision = any("processor" in yaml.safe_load(block) for block in blocks(page, "yaml"))
    return pytest.param(page, marks=[pytest.mark.processor] if needs_torchvision else [])


@pytest.mark.parametrize("page", [marked_for_its_recipes(page) for page in pages_with("yaml")])
def test_the_recipes_give_rows(folder, page):
    for block in blocks(page, "yaml"):
        missing = {key: value for key, value in BASE.items() if key not in yaml.safe_load(block)}
        if "processor" in yaml.safe_load(block):
            pytest.importorskip("torchvision")
            del missing["tokenizer"]
        (folder / "example.yaml").write_text(block + (yaml.safe_dump(missing) if missing else ""))
        assert mm.Stream(mm.Recipe.load("example.yaml"))[0].loss_mask.any()


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_runs(folder, page, monkeypatch):
    if "import webdataset" in PAGES[page]:
        pytest.importorskip("webdataset")
    names = {"mm": mm, "torch": torch, "recipe": mm.Recipe.load("recipe.yaml")}
    if page.endswith("contributing.md"):  # its example of a shape is meant for that module
        names.update(vars(shapes))
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    if "Verses" in names:  # the example of a format
        (folder / "a.verses").write_bytes(b"one\r\ntwo\n")
        [records] = names["Verses"]().read(ShardFile("a.verses"), None)
        assert list(records.rows()) == [{"text": "one"}, {"text": "two"}]
        assert records.keys == ["line 1", "line 2"]
    if "nanogpt_arguments" in names:  # the example of a style
        monkeypatch.setitem(STYLES, "nanogpt", Style(for_model=names["nanogpt_arguments"]))
        collator = mm.Collator("bytes", layout="bshd")
        batch = collator([{"text": "abc"}, {"text": "d"}])
        arguments, _ = mm.get_batch(iter([batch]), style="nanogpt")
        targets = arguments["targets"]
        assert targets[targets != -1].tolist() == [*b"bc", 256, 256]


@pytest.mark.parametrize("page", [page for page in pages_with("bash") if "\nmmdata " in PAGES[page]])
def test_the_commands_run(folder, page, capsys):
    lines = [line for block in blocks(page, "bash") for line in block.splitlines() if line.startswith("mmdata ")]
    for line in lines:
        if line.split()[1] == "demo":  # test_demo.py runs it
            continue
        if "--checkpoint" in line:
            start_run("recipe.yaml", "checkpoints")
        run_command(line, capsys)


@pytest.mark.parametrize("page", [page for page in GUIDES if "loss-spike" not in page])  # test_spike_guide.py runs it
def test_a_guide_runs_from_top_to_bottom(tmp_path, monkeypatch, page, capsys):
    """The training command takes too long, so only what it names is checked."""
    monkeypatch.chdir(tmp_path)
    steps = re.findall(r"(?ms)(.*?)^```(\w+)\n(.*?)^```", PAGES[page])
    assert {language for _, language, _ in steps} == {"python", "yaml", "bash"}
    for prose, language, block in steps:
        if language == "python":
            exec(compile(block, page, "exec"), {})
        elif language == "yaml":
            [name] = re.findall(r"[Ss]ave this as `(.+?)`", prose)
            Path(name).write_text(block)
        elif training := re.search(r"\$REPO/(\S+) (\S+) --mmdata-recipe (\S+)", block):
            script, job, name = training.groups()
            assert (ROOT / script).exists() and f" {job}) " in (ROOT / "launch/jobs.sh").read_text()
            assert mm.Stream(mm.Recipe.load(name), "train")[0].loss_mask.any()
        elif "$MEGATRON_LM/pretrain_gpt.py" not in block:  # test_trainer.py runs those
            for line in block.splitlines():
                assert line.startswith("mmdata "), line
                run_command(line, capsys)


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]]


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = ((ROOT / page).parent / name if name else ROOT / page).resolve()
            assert target.exists(), f"{page} links to {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page} links to {name}#{anchor}"


def test_every_recipe_key_and_public_name_is_in_the_manual():
    kinds = [recipe.Recipe, recipe.Source, recipe.Phase, media.Image, media.Video, media.Audio]
    names = {field.name for kind in kinds for field in fields(kind) if field.metadata} | set(mm.__all__)
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", "".join(PAGES.values())))
    assert not names - set(re.findall(r"\w+", code))
