import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from media_support import write_tar

import megatron_mmdata as mm

URLS = "s-{00..22}.tar"


@pytest.fixture
def dealt(monkeypatch):
    def deal(shards, dp=1, workers=1, count=None, place=None, **options):
        """Each reader's items."""
        readers = []
        for rank, worker in itertools.product(range(dp), range(workers)):
            monkeypatch.setattr(
                torch.utils.data, "get_worker_info", lambda n=worker: SimpleNamespace(id=n, num_workers=workers)
            )
            topology = mm.Topology(dp_rank=rank, dp_size=dp, **(place or {}))
            readers.append(list(itertools.islice(mm.ShardDistributor(shards, topology, **options), count)))
        return readers

    return deal


@pytest.mark.parametrize(("dp", "workers"), [(1, 1), (23, 1), (2, 3), (4, 3), (8, 4)])
def test_equal_numbers_with_the_fewest_repeats(dealt, dp, workers):
    readers = dealt(URLS, dp, workers)
    seen = Counter(item["url"] for items in readers for item in items)
    assert {len(items) for items in readers} == {-(-23 // (dp * workers))}
    assert len(seen) == 23 and max(seen.values()) <= 2


def test_a_group_agrees_and_epochs_and_seeds_differ(dealt):
    endless = dealt(URLS, 2, 2, 18, endless=True)
    assert endless == dealt(
        URLS,
        2,
        2,
        18,
        {"tp_rank": 1, "tp_size": 2, "pp_rank": 3, "pp_size": 4, "cp_rank": 1, "cp_size": 2},
        endless=True,
    )
    epochs = [dealt(URLS, 2, 2, epoch=epoch)[3] for epoch in range(3)]
    assert endless[3] == [item for items in epochs for item in items]
    assert epochs[0] != epochs[1] and epochs[0] != dealt(URLS, 2, 2, seed=1)[3]


def test_a_worker_keeps_to_one_aspect_ratio(dealt):
    shards = {"1:1": "a{1..9}", "16:9": "b{1..3}", "9:16": ["c1"]}
    readers = dealt(shards, 3, 2)
    assert {len(items) for items in readers} == {3} and len({item["url"] for items in readers for item in items}) == 13
    assert all(len({item["aspect_ratio"] for item in items}) == 1 for items in readers)
    few = [item for items in dealt(shards, 2) for item in items]
    assert len(few) == 14 and {(item["url"][0], item["aspect_ratio"]) for item in few} == {
        ("a", "1:1"),
        ("b", "16:9"),
        ("c", "9:16"),
    }


@pytest.mark.parametrize(
    ("sizes", "readers"), [((100, 1), 2), ((3, 1), 2), ((100, 50), 2), ((1000, 1), 101), ((40, 2, 1), 4), ((60, 9), 3)]
)
def test_a_rare_aspect_ratio_is_not_repeated_to_fill_a_worker(dealt, sizes, readers):
    shards = {ratio: [f"{ratio}-{number}" for number in range(size)] for ratio, size in enumerate(sizes)}
    given = dealt(shards, readers)
    seen = Counter(item["url"] for items in given for item in items)
    assert {len(items) for items in given} == {-(-sum(sizes) // readers)}
    assert len(seen) == sum(sizes) and max(seen.values()) <= 2


def test_many_workers_keep_to_their_ratios_for_a_few_repeats(dealt):
    sizes = (1210, 1005, 615, 370)
    given = dealt({ratio: [f"{ratio}-{n}" for n in range(size)] for ratio, size in enumerate(sizes)}, 8, 4)
    assert all(len({item["aspect_ratio"] for item in items}) == 1 for items in given)
    assert len({item["url"] for items in given for item in items}) == 3200 and len(given[0]) <= 110


def test_resume_by_arguments_or_environment(dealt, monkeypatch):
    expected = [items[6 + 2 :] for items in dealt(URLS, 2, 2, 20, endless=True)]
    assert dealt(URLS, 2, 2, 12, endless=True, epoch=1, start_index=450, chunk_size=100) == expected
    monkeypatch.setenv("WDS_EPOCH_NUM", "1")
    monkeypatch.setenv("WDS_START_INDEX", "450")
    assert dealt(URLS, 2, 2, 12, endless=True, chunk_size=100) == expected
    for shards, message in ((URLS, "chunk_size"), ([], "no shards")):
        with pytest.raises(mm.RecipeError, match=message):
            mm.ShardDistributor(shards)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_a_real_pipeline(tmp_path):
    wds = pytest.importorskip("webdataset")
    for number in range(4):
        write_tar(tmp_path / f"{number}.tar", [(f"{number}{key}.txt", "") for key in "ab"])
    keys = []
    for rank in range(2):
        shards = mm.ShardDistributor(f"{tmp_path}/{{0..3}}.tar", mm.Topology(dp_rank=rank, dp_size=2))
        loader = torch.utils.data.DataLoader(
            wds.DataPipeline(shards, wds.tarfile_to_samples()), None, num_workers=2, timeout=120
        )
        keys += [sample["__key__"] for sample in loader]
    assert sorted(keys) == [f"{number}{key}" for number in range(4) for key in "ab"]
