import pickle
import sys
from types import SimpleNamespace

import pytest
from support import ids_recipe, numbered, random_lengths, run, take

import megatron_mmdata as mm

pytestmark = pytest.mark.megatron
SIZES = {"tp": 8, "cp": 4, "pp": 8, "dp": 16}


def coordinates(rank, order):
    """Megatron's first axis varies fastest."""
    found = {}
    for axis in order.split("-"):
        rank, found[axis] = divmod(rank, SIZES.get(axis, 1))
    return found


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp", "dp-pp-ep-cp-tp"])
def test_every_rank_of_4096(tmp_path, order):
    from megatron.core.parallel_state import RankGenerator

    generator = RankGenerator(**SIZES, ep=1, order=order)
    collections = [SimpleNamespace() for _ in range(4096)]
    for axis in SIZES:
        for ranks in generator.get_ranks(axis):
            for place, rank in enumerate(ranks):
                group = SimpleNamespace(rank=lambda place=place: place, size=lambda ranks=ranks: len(ranks))
                setattr(collections[rank], axis, group)
    stream = mm.Stream(ids_recipe(tmp_path, numbered([8] * 9), align=8))
    for rank, collection in enumerate(collections):
        topology, expected = mm.Topology.from_megatron(collection), coordinates(rank, order)
        assert all(
            (getattr(topology, f"{a}_rank"), getattr(topology, f"{a}_size")) == (expected[a], SIZES[a]) for a in SIZES
        )
        assert take(stream, 1, topology=topology)[0].rows == (expected["dp"],)
    assert pickle.loads(pickle.dumps(topology)) == topology


@pytest.mark.launch
def test_parallel_state_of_a_simulated_job():
    script = """
import torch.distributed as dist, megatron_mmdata as mm
from torch.testing._internal.distributed.fake_pg import FakeStore
from megatron.core import parallel_state
dist.init_process_group("fake", rank=2931, world_size=4096, store=FakeStore())
sizes = dict(context_parallel_size=4, expert_model_parallel_size=4)
parallel_state.initialize_model_parallel(8, 8, **sizes, create_gloo_process_groups=False)
print(mm.Topology.from_megatron())
"""
    expected = coordinates(2931, "tp-cp-dp-pp")
    numbers = {f"{axis}_rank": expected[axis] for axis in SIZES} | {f"{axis}_size": SIZES[axis] for axis in SIZES}
    assert repr(mm.Topology(**numbers)) in run([sys.executable, "-c", script])


def test_megatron_must_be_initialised():
    with pytest.raises(mm.RecipeError, match="initialize_model_parallel"):
        mm.Topology.from_megatron()


@pytest.mark.parametrize("cp_size", [2, 4])
def test_packed_slices_equal_megatrons_own(tmp_path, cp_size):
    layout = pytest.importorskip("megatron.core.context_parallel.layout", reason="needs megatron-core 0.21")
    recipe = ids_recipe(tmp_path, numbered(random_lengths(40, 50)), seq_length=64, align=8)
    [whole] = take(recipe, 1, micro_batch_size=5)
    theirs = layout._build_thd_zigzag_metadata(whole.cu_seqlens_padded, None, cp_size, 1)
    for rank, slots in enumerate(theirs.rank_order_indices.view(cp_size, -1)):
        [ours] = take(recipe, 1, micro_batch_size=5, topology=mm.Topology(cp_rank=rank, cp_size=cp_size))
        assert ours.labels.tolist() == whole.labels[:, slots].tolist()


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launched_job_must_say_its_layout(tmp_path, monkeypatch, variable):
    recipe = ids_recipe(tmp_path, numbered([16] * 3))
    monkeypatch.setenv(variable, "1")
    assert [batch.rows for batch in take(recipe, 2, topology=None)] == [(0,), (1,)]
    monkeypatch.setenv(variable, "2")
    with pytest.raises(mm.RecipeError, match=r"Topology\(dp_rank=rank, dp_size=2\)"):
        mm.Loader(recipe)
    assert [batch.rows for batch in take(recipe, 2, topology=mm.Topology())] == [(0,), (1,)]


def test_a_batch_script_of_slurm_is_one_reader(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")  # which the allocation has, but only `srun` starts
    assert take(ids_recipe(tmp_path, numbered([16] * 3)), 1, topology=None)[0].rows == (0,)
