import gc
import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# The PyAV objects that tests leave behind have threads. A forked worker that collected them would hang.
os.register_at_fork(before=gc.collect)

MARKER_OF_FIXTURE = {"checkout": "megatron_lm", "slurm": "slurm"}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test reads or writes the user's own index cache. The Hub's cache stays where it is."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{home}/huggingface"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(tmp_path / ".cache" / "node"))
    monkeypatch.delenv("MMDATA_INDEX_DIR", raising=False)


@pytest.fixture
def real_data():
    if not os.environ.get("MMDATA_REAL_DATA"):
        pytest.skip("MMDATA_REAL_DATA, the folder of real files, is not set")
    return Path(os.environ["MMDATA_REAL_DATA"]).absolute()


@pytest.fixture
def checkout(tmp_path):
    """The scripts alone, so that they run on the installed megatron-core."""
    if not os.environ.get("MEGATRON_LM"):
        pytest.skip("MEGATRON_LM, a Megatron-LM checkout of the installed version, is not set")
    source = Path(os.environ["MEGATRON_LM"])
    (tmp_path / "scripts").mkdir()
    for script in [*source.glob("*.py"), *source.glob("examples/bert/pretrain_bert.py")]:
        shutil.copy(script, tmp_path / "scripts")
    shutil.copytree(source / "examples/mimo", tmp_path / "scripts/examples/mimo", copy_function=shutil.copyfile)
    return tmp_path / "scripts"


@pytest.fixture(scope="session")
def slurm_cluster():
    from slurm_support import running_cluster

    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster):
    """An idle Slurm cluster of two nodes. Jobs that the test leaves behind are cancelled."""
    yield slurm_cluster
    slurm_cluster.cancel_all_jobs()


@pytest.fixture(scope="session")
def seaweed():
    from s3_support import running_seaweed

    with running_seaweed() as server:
        yield server


@pytest.fixture
def bucket(seaweed, monkeypatch):
    """The URL of an empty folder on a real S3 server, which this process and its children may write to."""
    seaweed.log_in(monkeypatch, "admin")
    return seaweed.new_folder()


@pytest.fixture
def packed_windows(monkeypatch):
    """Collects the place of each window that a plan asks for from now on."""
    from megatron_mmdata.plan.windows import Windows

    places = []
    pack = Windows.pack

    def watched_pack(windows, place):
        places.append(place)
        return pack(windows, place)

    monkeypatch.setattr(Windows, "pack", watched_pack)
    return places


def pytest_itemcollected(item):
    """Adds the markers that follow from a test's fixtures and from its other markers."""
    for fixture, marker in MARKER_OF_FIXTURE.items():
        if fixture in getattr(item, "fixturenames", ()):
            item.add_marker(marker)
    if item.get_closest_marker("every_megatron"):
        item.add_marker("megatron")


def pytest_collection_modifyitems(items):
    """Long launches first, so that the short tests fill the gaps at the end."""
    items.sort(key=lambda item: item.get_closest_marker("launch") is None)
    gc.freeze()  # or every collection would walk all that is imported
