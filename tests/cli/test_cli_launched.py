"""The commands read as one reader, even where a launcher has started several of them."""

import pytest
from cli_support import command
from support import write_parquet

mmdata = pytest.fixture(command)


@pytest.mark.parametrize(
    "variables", [{"WORLD_SIZE": "2", "RANK": "0"}, {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}]
)
def test_the_commands_need_no_topology(mmdata, tmp_path, monkeypatch, variables):
    recipe = mmdata.recipe(write_parquet(tmp_path / "a.parquet", ["abc", "de"] * 20))
    alone = mmdata("show", recipe)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "40 documents" in mmdata("index", recipe)
    assert mmdata("show", recipe) == alone
    assert "No fault was found" in mmdata("check", recipe)
    assert mmdata.json("bench", recipe, "--seconds", 0.01, "--workers", 0)["trials"][0]["rows_per_second"] > 0
