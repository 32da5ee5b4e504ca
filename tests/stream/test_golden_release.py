"""What each release wrote still opens, and gives the same rows. See golden/release.py."""

import dataclasses
import json
import typing
from pathlib import Path

import numpy as np
import pytest
from golden import first_cases, second_cases
from golden.release import FIRST, RESUMED, SECOND, Release
from support import unpack

import megatron_mmdata as mm
from megatron_mmdata.stream.defaults import as_resumed
from megatron_mmdata.stream.earlier_stage import settled
from megatron_mmdata.stream.fingerprint import saved_fingerprint
from megatron_mmdata.tokenize.base import UNTRAINED

CASES = {FIRST: first_cases.CASES, SECOND: second_cases.CASES}
RELABELLED = ("chats", "smollm chats")
"""In the first release, the white space at the start of these cases' answers had no label."""

KEYS_SINCE_THE_LAST_RELEASE = {
    *("split.by", "split.train", "reset_position_ids", "eod_mask_loss", "eod_id", "shuffle", "sample_by"),
    *("start_after", "exclude_keeps_inputs", "phases.add", "sources.overlong", "sources.unit_bytes", "sources.fim.cut"),
    *("sources.unused_fields", "sources.quoted", "sources.coordinates", "sources.processor_kwargs"),
    *("sources.sound_length", "sources.keep_per", "video.decode"),
}
"""No release has these keys yet, so none can pin them. The next release's cases must use them all."""
NOT_KEYS = {"folder", "file", "sources.groups", "image.buckets.frames"}
"""These are attributes that no recipe can set."""


@dataclasses.dataclass
class Pinned:
    """One case of one release, with the folder into which that release's archive was unpacked."""

    release: Release
    name: str
    folder: Path

    @property
    def case(self):
        return CASES[self.release][self.name]

    @property
    def state(self):
        return self.release.pins[self.name]["state"]

    @property
    def stored_index(self):
        return self.folder / "index" / self.name

    @property
    def new_index(self):
        return self.folder / "new index" / self.name

    @property
    def is_relabelled(self):
        return self.release is FIRST and self.name in RELABELLED

    def recipe(self, index):
        return self.case.recipe(self.folder / "data", index)

    def spelled_out(self, index):
        """Returns the recipe with the keys that repeat the release's run with no state."""
        return as_resumed(self.recipe(index), saved_fingerprint(self.state)["defaults"])

    def assert_rows(self, start, loader):
        digests, floats = self.case.observe(loader)
        expected = self.release.pins[self.name]["rows"][str(start)]
        if self.is_relabelled:
            expected = {field: digest for field, digest in expected.items() if field not in ("labels", "loss_mask")}
        if self.name == "onevision":  # Its rows have no video. The pin has the frames of a probe in the empty shape.
            assert floats["pixel_values_videos"].size == 0
            expected = {field: digest for field, digest in expected.items() if field != "pixel_values_videos"}
        assert {field: digests.get(field) for field in expected} == expected, f"from {start}"
        for field in expected:
            key = f"{self.name}, {start}, {field}"
            if key in self.release.floats:
                found = self.release.thinned(floats[field])
                np.testing.assert_allclose(found, self.release.floats[key], 0, self.case.tolerance, err_msg=key)

    def assert_resumes(self, recipe, again=False):
        """Checks the rows after the release's state or, with `again`, after the state that its resume saves."""
        if self.is_relabelled:
            stop = r"(?s)source 'chats.jsonl'.*gives other documents.*pass `consumed="
            with pytest.raises(mm.RecipeError, match=stop):
                self.case.open(recipe, state=self.state)
            loader = self.case.open(recipe, state=self.state, allow_changed_stream=True)
        else:
            loader = self.case.open(recipe, state=self.state)
            saved_again = json.loads(json.dumps(loader.state_dict()))
            assert_kept(self.state, saved_again | {"fingerprint": json.loads(saved_again["fingerprint"])})
            if again:
                loader.close()
                loader = self.case.open(recipe, state=saved_again)
        # The first release pinned the rows after its states as those of a start at the same row.
        self.assert_rows(self.case.saved_at if self.release is FIRST else RESUMED, loader)


def assert_kept(stored, now, where="state"):
    """A state may gain keys. One that lost a key would resume without checking it."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key in ("version", "revision"):  # the second counted corrections, which the digests show as well
                continue
            assert key in now, f"{where} has lost {key!r}"
            if key != "tokenizers_major":  # a new index is made by whichever version is installed
                assert_kept(value, now[key], f"{where}[{key!r}]")
    else:
        assert now == stored, where


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {release: unpack(release.archive, tmp_path_factory.mktemp(release.commit)) for release in CASES}


@pytest.fixture(
    params=[
        pytest.param(
            (release, name), id=f"{release.commit} {name}", marks=[pytest.mark.processor] * case.needs_processor
        )
        for release, cases in CASES.items()
        for name, case in cases.items()
    ]
)
def pinned(request, folders):
    release, name = request.param
    pinned = Pinned(release, name, folders[release])
    if pinned.case.needs_processor:
        pytest.importorskip("torchvision")
    if pinned.case.needs_processor or pinned.case.settings.keys() & {"video", "audio"}:
        pytest.importorskip("av")
    return pinned


def stored_files(folder):
    files = (path for path in folder.iterdir() if path.suffix in (".index", ".rows", ".filter"))
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_a_state_resumes_in_a_folder_with_the_releases_index_files(pinned):
    before = stored_files(pinned.stored_index)
    pinned.assert_resumes(pinned.recipe(pinned.stored_index))
    after = stored_files(pinned.stored_index)
    # The new index lies beside the release's, which a running job may still have open.
    assert before and before.items() <= after.items()
    had_index = any(name.endswith(".index") for name in before)  # a synthetic source has none
    assert any(name.endswith(".index") for name in after.keys() - before.keys()) == had_index


def test_a_state_resumes_twice_on_a_new_index(pinned):
    pinned.assert_resumes(pinned.recipe(pinned.new_index), again=True)


def test_a_bare_count_gives_the_rows(pinned):
    recipe = pinned.spelled_out(pinned.new_index)
    for start in pinned.case.starts:
        pinned.assert_rows(start, pinned.case.open(recipe, consumed=start))


def test_a_state_resumes_without_the_files_of_a_retired_source(tmp_path):
    pinned = Pinned(SECOND, "groups and a retired source", unpack(SECOND.archive, tmp_path))
    (tmp_path / "data" / "retired.jsonl").unlink()
    pinned.assert_resumes(pinned.recipe(pinned.new_index))


def keys_of(section, prefix=""):
    """Yields the dotted name of each key of a section of the recipe, and of the sections in it."""
    for name, annotation in typing.get_type_hints(section).items():
        if not name.startswith("_") and name != "as_json":  # that is how a mapping of free keywords is held
            yield prefix + name
            for kind in (annotation, *typing.get_args(annotation)):
                if dataclasses.is_dataclass(kind):
                    yield from keys_of(kind, f"{prefix}{name}.")


def keys_in(settings, prefix=""):
    """Yields the dotted name of each key that has a value. A group's members count as sources."""
    if isinstance(settings, list):
        for item in settings:
            yield from keys_in(item, prefix)
    elif isinstance(settings, dict):
        for key, value in settings.items():
            if value is not None:
                name = f"{prefix}{key}".replace("sources.sources", "sources")
                yield name
                yield from keys_in(value, f"{name}.")


def test_every_key_of_a_release_has_a_case():
    used = {key for cases in CASES.values() for case in cases.values() for key in keys_in(case.settings)}
    used.add("index_dir")  # every case is given one
    unused = set(keys_of(mm.Recipe)) - NOT_KEYS - used
    assert unused == KEYS_SINCE_THE_LAST_RELEASE, "List each new key in KEYS_SINCE_THE_LAST_RELEASE."


def tokens_in_format_1(path):
    """Returns the tokens of an index file that a release wrote."""
    data = path.read_bytes()
    footer_length = int.from_bytes(data[-20:-12], "little")
    dtype, start, size = json.loads(data[-20 - footer_length : -20])["sections"]["tokens"]
    return np.frombuffer(data[start : start + size], dtype)


@pytest.mark.parametrize("name", RELABELLED)
def test_only_white_space_has_gained_labels(name, tmp_path):
    pinned = Pinned(FIRST, name, unpack(FIRST.archive, tmp_path))
    [earlier] = pinned.stored_index.glob("*.index")
    stream = mm.Stream(pinned.spelled_out(pinned.new_index))
    [[shard]] = stream.shards.values()
    now, then = shard.arrays()["tokens"], tokens_in_format_1(earlier)
    gained = now[now != then]
    assert (gained | UNTRAINED == then[now != then]).all()
    assert stream.tokenizer.decode(gained.tolist()).isspace()


def test_a_checkpoint_says_what_to_index_for_its_resume(folders, tmp_path):
    pinned = Pinned(SECOND, "groups and a retired source", folders[SECOND])
    (tmp_path / "state.json").write_text(json.dumps(pinned.state))
    recipe = pinned.recipe(tmp_path / "index")
    mm.Stream(settled(recipe, str(tmp_path / "state.json")), indexing="all")
    built = set((tmp_path / "index").rglob("*.index"))
    pinned.assert_resumes(recipe)
    assert set((tmp_path / "index").rglob("*.index")) == built != set()
