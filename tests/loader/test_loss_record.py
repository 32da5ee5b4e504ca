"""The record of a run's losses stays whole and bounded, and keeps the spikes."""

import math
import random

import pytest

import megatron_mmdata as mm
from megatron_mmdata.loader import loss_record
from megatron_mmdata.loader.loss_record import FILE, LossWriter, MeanLoss, WorstDocument, mean_of, read_losses


def write(writer, losses):
    for step, loss in losses.items():
        sources = {"web": MeanLoss(loss, 100.0)} | ({"code": MeanLoss(loss, 50.0)} if step % 3 == 0 else {})
        writer.add(step, sources, [WorstDocument(f"web/a\n\udcff:{step}", "web", step, 0, loss + 1, 10.0)])


def losses_in(folder):
    return {step.step: step.sources["web"].loss for step in read_losses(folder).steps}


@pytest.fixture
def small_record(monkeypatch):
    for name in ("RECENT_STEPS", "MAX_OLD_STEPS", "MAX_STRETCHES"):
        monkeypatch.setattr(loss_record, name, 100 if name == "RECENT_STEPS" else 40)


def test_a_long_run_keeps_its_spikes_its_latest_steps_and_its_whole_curve(tmp_path, small_record):
    rng = random.Random(0)
    losses = {step: 2 + 9 * math.exp(-step / 30) + rng.gauss(0, 0.02) for step in range(1, 3001)}
    spikes = [60, 333, 334, 335, 1500, 2990]
    losses |= {step: losses[step] + 0.5 + 2 * (step == 60) for step in spikes}
    for first in range(0, 3000, 100):  # each job is shorter than the record
        write(LossWriter(tmp_path), {step: losses[step] for step in range(first + 1, first + 101)})
        assert len((tmp_path / FILE).read_text().splitlines()) <= 1 + 2 * 100 + 2 * 40

    record = read_losses(tmp_path)
    assert [step.step for step in record.spikes()] == spikes
    assert record.step(333).worst[0].name == "web/a\n\udcff:333" and all(map(record.step, range(2901, 3001)))
    curve = record.curve()
    assert [step for each in curve for step in range(each.first, each.last + 1)] == list(losses)
    for each in curve:
        expected = mean_of(MeanLoss(losses[step], 100.0) for step in range(each.first, each.last + 1))
        assert each.sources["web"] == pytest.approx(expected)

    write(LossWriter(tmp_path, after_step=1000), {1001: 2.0})
    record = read_losses(tmp_path)
    assert [step.step for step in record.spikes()] == spikes[:4]
    assert record.curve()[-1].first == 1001 and 800 < record.curve()[-2].last <= 1000


def test_the_mix_of_a_step_makes_no_spike_and_hides_none(tmp_path):
    rng, writer = random.Random(0), LossWriter(tmp_path)
    for step in range(1, 200):
        web = rng.randint(1, 7) if step < 150 else 100
        losses = {"web": rng.gauss(3, 0.02) + 0.6 * (step == 54), "code": rng.gauss(1, 0.02)}
        writer.add(step, {"web": MeanLoss(losses["web"], web), "code": MeanLoss(losses["code"], 2)}, [])
    assert [step.step for step in read_losses(tmp_path).spikes()] == [54]


def test_a_run_that_stays_at_nan_does_not_crowd_out_its_spikes(tmp_path, small_record):
    write(LossWriter(tmp_path), {n: 5.0 if n == 10 else 2.0 if n < 20 else math.nan for n in range(1, 600)})
    assert [step.step for step in read_losses(tmp_path).spikes()] == [10, 20]


def test_a_rollback_replaces_the_old_branch_and_a_new_folder_takes_over_the_past(tmp_path):
    write(LossWriter(tmp_path / "a"), dict.fromkeys(range(1, 9), 1.0))
    LossWriter(tmp_path / "a", after_step=4).write()
    assert len(losses_in(tmp_path / "a")) == 8
    write(LossWriter(tmp_path / "a", after_step=4), {6: 2.0, 7: 2.0})  # step 5 is skipped
    write(LossWriter(tmp_path / "b", after_step=6, earlier=tmp_path / "a"), {7: 3.0})
    assert losses_in(tmp_path / "a") == {1: 1, 2: 1, 3: 1, 4: 1, 6: 2, 7: 2}
    assert losses_in(tmp_path / "b") == {1: 1, 2: 1, 3: 1, 4: 1, 6: 2, 7: 3}


def test_a_crash_within_a_line_loses_only_that_line(tmp_path):
    write(LossWriter(tmp_path), {1: 1.0, 2: 2.0, 3: 3.0})
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes()[:-9] + bytes(5))
    assert losses_in(tmp_path) == {1: 1, 2: 2}
    write(LossWriter(tmp_path), {3: 4.0, 4: 5.0})
    assert losses_in(tmp_path) == {1: 1, 2: 2, 3: 4, 4: 5}


def test_a_file_that_cannot_be_written_stops_nothing_and_is_made_up_for(tmp_path, caplog):
    writer = LossWriter(tmp_path)
    write(writer, {1: 1.0})
    (tmp_path / FILE).unlink()
    (tmp_path / FILE).mkdir()
    write(writer, {2: 2.0, 3: 3.0})
    assert caplog.text.count("cannot be written") == 1
    (tmp_path / FILE).rmdir()
    write(writer, {4: 4.0})
    assert losses_in(tmp_path) == {1: 1, 2: 2, 3: 3, 4: 4}


def test_a_record_from_a_later_version_is_not_overwritten(tmp_path):
    (tmp_path / FILE).write_text('{"version": 2}\n')
    with pytest.raises(mm.DataError, match="from a later megatron-mmdata"):
        write(LossWriter(tmp_path), {1: 1.0})
