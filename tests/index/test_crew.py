"""How the workers of a start share units, use the node's cores, and give up on work that would idle the GPUs."""

import math
import os
import threading

import pytest
from worker_support import Corpus

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.formats import records
from megatron_mmdata.index import crew
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.index.worklist import Share

pytestmark = pytest.mark.timeout(200)


def run_two_ranks(corpus):
    """Each is a thread with one core, which has its own view of the tasks."""
    recipe = mm.Recipe.load(corpus.recipe)
    ranks = []
    for rank in range(2):
        shards = Catalog(recipe.index_spec()).find(recipe.sources[0], None)
        tasks = list(shards.tasks(range(len(shards))).values())
        ranks.append(threading.Thread(target=crew.build_missing, args=[tasks], kwargs={"share": Share(rank, of=2)}))
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


@pytest.mark.parametrize("has_locks", [True, False])
def test_ranks_index_each_unit_once(tmp_path, monkeypatch, has_locks):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "300")
    monkeypatch.setattr("megatron_mmdata.index.workers.has_locks", lambda folder: has_locks)
    corpus = Corpus(tmp_path)
    corpus.write(3, seconds=0.5)
    run_two_ranks(corpus)
    assert sorted(corpus.take_notes()[os.getpid()]) == sorted(corpus.texts)


def test_slow_work_keeps_its_claim_while_batches_come(tmp_path, monkeypatch):
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "4.5")  # A claim may be silent for a third of that.
    monkeypatch.setenv("SECONDS_A_RECORD", "0.05")
    monkeypatch.setattr(records, "BATCH_ROWS", 1)
    corpus = Corpus(tmp_path, files=1)
    (tmp_path / "data" / "000.jsonl").unlink()
    (tmp_path / "data" / "long.csv").write_text("text\n" + "".join(f"row {row}\n" for row in range(60)))
    run_two_ranks(corpus)
    assert len(corpus.take_notes()[os.getpid()]) == 60


def test_a_job_stops_rather_than_idle_for_long(tmp_path, monkeypatch):
    corpus = Corpus(tmp_path)
    recipe = mm.Recipe.load(corpus.recipe)
    monkeypatch.setenv("SECONDS_A_RECORD", "0.02")
    monkeypatch.setattr(crew, "MIN_SECONDS_LEFT", math.inf)
    monkeypatch.setattr(crew, "BUDGET_SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(crew, "MAX_IDLE_SECONDS", 0.01)
    with pytest.raises(mm.MMDataError, match=r"minutes.*mmdata index.*MMDATA_INDEX_ANYWAY"):
        mm.Stream(recipe)
    with monkeypatch.context() as patch:
        patch.setenv("MMDATA_INDEX_DIR", str(tmp_path / "anyway"))
        patch.setenv("MMDATA_INDEX_ANYWAY", "1")
        assert mm.Stream(recipe)[0].tokens
    assert main(["index", str(corpus.recipe)]) == 0
