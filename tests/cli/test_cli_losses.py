"""`mmdata show` on a record of losses that is written here. test_spike_guide.py has the record of a real run."""

import json
import math
import re
from xml.etree import ElementTree

import pytest
import yaml
from cli_support import HOSTILE, command
from support import write_parquet
from trainer_support import start_run

import megatron_mmdata as mm
from megatron_mmdata.loader.loss_record import LossWriter, MeanLoss, WorstDocument, read_losses

mmdata = pytest.fixture(command)
TEXTS = [f"Page {number} of the web." for number in range(300)]
SPIKE = 12
ROW = 2 * (SPIKE - 1)


def record_run(recipe, folder, steps=20, worst_losses=(9.0, 3.0)):
    """Records a loss that falls, but for one step. Returns the names of that step's worst documents."""
    documents = mm.Stream(mm.Recipe.load(recipe))[ROW].documents
    places = [1, 0]
    source = mm.Recipe.load(recipe).sources[0].name
    worst = [
        WorstDocument(documents[n], source, ROW, n, loss, 20) for n, loss in zip(places, worst_losses, strict=True)
    ]
    writer = LossWriter(folder, recipe=str(recipe))
    for step in range(1, steps + 1):
        loss = 6.0 if step == SPIKE else 3 - step / 100
        writer.add(step, {source: MeanLoss(loss, 100), "code": MeanLoss(1.0, 50)}, worst if step == SPIKE else [])
    return [each.name for each in worst]


def text_of(name):
    return TEXTS[int(name.rpartition(":")[2])]


@pytest.fixture
def recipe(mmdata, tmp_path):
    return mmdata.recipe({"path": write_parquet(tmp_path / "a.parquet", text=TEXTS), "name": "web"})


def test_the_worst_documents_come_with_their_text_and_lines_that_exclude_them(mmdata, recipe, tmp_path):
    start_run(recipe, "run", global_batch_size=2, micro_batch_size=1)
    names = record_run(recipe, tmp_path / "run")
    printed = mmdata("show", "--step", SPIKE, "--checkpoint", "run")
    assert re.findall(r"Page \d+ of the web\.", re.sub("[⟦⟧]", "", printed)) == [text_of(name) for name in names]
    assert "1. loss 9.000, against 6.000 for its source" in printed
    assert f"a spike at step {SPIKE}." in printed and f"--row {ROW} --count 2" in printed

    lines = printed[printed.index("exclude:") :].partition("\n\n")[0]
    recipe.write_text(yaml.safe_dump(json.loads(recipe.read_text())) + lines)
    assert not mm.Stream(mm.Recipe.load(recipe))[ROW].loss_mask[0, :40].any()

    report = mmdata.json("show", "--step", SPIKE, "--checkpoint", "run")
    assert [row["row"] for row in report["rows"]] == [ROW, ROW + 1] and report["spikes"] == [SPIKE]
    assert report["losses"]["loss"] == pytest.approx((600 + 50) / 150)
    for name, ranked in zip(names, report["losses"]["worst"], strict=True):  # excluded by now, and still readable
        assert ranked["id"] == name and ranked["document"]["excluded"]
        assert text_of(name) in "".join(piece["text"] for piece in ranked["document"]["pieces"])


def test_a_loop_of_ones_own_has_only_the_losses(mmdata, recipe, tmp_path):
    names = record_run(recipe, tmp_path / "run", worst_losses=(math.nan, 3.0))
    printed = mmdata("show", recipe, "--step", SPIKE, "--checkpoint", "run", "--json")
    report = json.loads(printed, parse_constant=pytest.fail)
    assert [(each["id"], each["loss"]) for each in report["losses"]["worst"]] == [(names[0], None), (names[1], 3.0)]
    assert "ends at step 20" in mmdata("show", recipe, "--step", 21, "--checkpoint", "run", "--global-batch-size", 2)

    mmdata.recipe({"path": "a.parquet", "name": "web"}, seed=5)
    printed = mmdata("show", recipe, "--step", SPIKE, "--checkpoint", "run")
    assert printed.count("is no longer in this row") == 2 and "Page" not in printed

    recipe.unlink()
    mmdata("show", "--step", SPIKE, "--checkpoint", "run", status=1)
    assert "names no recipe file" in mmdata.err
    mmdata("show", status=2)


def test_a_meter_records_the_recipe_and_the_align_that_a_loaded_state_has_brought(mmdata, recipe):
    with mm.Loader(mm.Recipe.load(recipe), topology=mm.Topology(cp_size=8)) as loader:
        state = loader.state_dict()
    with mm.Loader(mm.Recipe.load(recipe)) as loader:
        meter = mm.LossMeter(loader, "run")
        loader.load_state_dict(state)
        for step in (1, 2, 3):
            batch = next(loader)
            meter.add(batch, batch.loss_mask)
            meter.end_step(step)
    report = mmdata.json("show", "--step", 3, "--checkpoint", "run")
    assert report["align"] == 16
    assert {each["document"]["id"] for each in report["losses"]["worst"]} == set(batch.documents)


def test_a_name_stays_one_name_in_the_lines_and_text_in_the_page(mmdata, tmp_path):
    name = 'a "b": #c \U0001f600' + HOSTILE[:-1]
    recipe = mmdata.recipe({"path": write_parquet(tmp_path / f"{name.replace('/', '')}.parquet", text=TEXTS)})
    names = record_run(recipe, tmp_path / "run")
    printed = mmdata("show", "--step", SPIKE, "--checkpoint", "run")
    assert yaml.safe_load(printed[printed.index("exclude:") :]) == {"exclude": names}
    mmdata("show", "--step", SPIKE, "--checkpoint", "run", "--html", "page.html")
    assert "<script" not in (tmp_path / "page.html").read_text()


def test_the_page_plots_each_source_and_rings_the_spike(mmdata, recipe, tmp_path):
    record_run(recipe, tmp_path / "run", steps=4500)  # The spike now lies in a part of which only means are kept.
    mmdata("show", "--step", SPIKE, "--checkpoint", "run", "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r"<figcaption>(?:<bdi>)?([\w ]+)", page) == ["All sources", "web", "code"]
    _, web, code = (ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page))
    [ring] = web.findall("circle")
    points = [tuple(map(float, point.split(","))) for point in web.find("polyline").get("points").split()]
    assert min(points, key=lambda point: point[1]) == (float(ring.get("cx")), float(ring.get("cy")))
    assert ring.findtext("title") == f"Step {SPIKE}: loss 6.000" and len(points) < 700
    assert len({point.split(",")[1] for point in code.find("polyline").get("points").split()}) == 1


def test_a_line_that_the_run_could_not_number_gets_its_name(mmdata, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{number:030}"}}\n' for number in range(1, 3001)))
    recipe = mmdata.recipe({"path": "a.jsonl", "unit_bytes": 100})
    stream = mm.Stream(mm.Recipe.load(recipe), indexing="on_demand")
    meter = mm.LossMeter(stream, "run")
    for row in range(5):
        meter.add(stream[row], stream[row].loss_mask)
    meter.end_step(1)
    meter.flush()
    assert not all(each.is_named for each in read_losses(tmp_path / "run").step(1).worst)
    for ranked in mmdata.json("show", recipe, "--step", 1, "--checkpoint", "run")["losses"]["worst"]:
        text = "".join(piece["text"] for piece in ranked["document"]["pieces"])
        assert ranked["id"] == f"a.jsonl/a.jsonl:line {int(text[:30])}"
