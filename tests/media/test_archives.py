"""Media that records name, and that lies in tars or zips beside them."""

import gzip
import io
import json
import os
import random
import tarfile
import zipfile

import pytest
from media_support import captions_in, flat, image_recipe, levels_in, noise, saved, write_tar
from support import one_pass

import megatron_mmdata as mm
from megatron_mmdata.formats import members
from megatron_mmdata.formats.base import FileVersion
from megatron_mmdata.storage import permissions

LEVELS = (10, 20, 30, 40)


def write_records(path, names):
    """A picture's caption is its grey, which is also the stem of its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"image": name, "text": os.path.basename(name).partition(".")[0]} for name in names]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_archive(path, files, compression=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".zip":
        return write_tar(path, files, "w:gz" if path.suffix == ".gz" else "w")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files:
            archive.writestr(name, data)
    return path


def pictures(prefix="", levels=LEVELS, shift=0):
    return [(f"{prefix}{level}.png", flat(level + shift)) for level in levels]


def pairs_of(path, source=None):
    batches = one_pass(image_recipe(path, source=source, max_bad=0))
    return sorted(pair for batch in batches for pair in zip(captions_in(batch), levels_in(batch), strict=True))


RIGHT = [(str(level), level) for level in LEVELS]


@pytest.mark.parametrize(
    ("archive", "stored", "named", "media_root"),
    [
        ("media/shard_0.tar", "./", "", None),
        ("media/shard_0.tar", "", "", "media"),
        ("media/shard_0.tar", "", "", "media/*.tar"),
        ("images.zip", "00/", "00/", None),
        ("images.zip", "images/", "", "images.zip"),
        ("images.zip", "", "images/", None),
        ("coco/train2017.zip", "train2017/", "coco/train2017/", None),
        ("videos_1.tar.gz", "source/é/", "source/é/", None),
    ],
)
def test_a_name_finds_its_member(tmp_path, archive, stored, named, media_root):
    write_archive(tmp_path / "set" / archive, pictures(stored))
    path = write_records(tmp_path / "set/a.jsonl", [f"{named}{level}.png" for level in LEVELS])
    assert pairs_of(path, {"media_root": str(tmp_path / "set" / media_root)} if media_root else None) == RIGHT


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_are_read_in_place_and_give_the_documents_of_loose_files(tmp_path, compression):
    data = saved(noise(200, 200), "BMP")
    write_archive(tmp_path / "packed/images.zip", [("1.bmp", data)], compression)
    (tmp_path / "loose/images").mkdir(parents=True)
    (tmp_path / "loose/images/1.bmp").write_bytes(data)
    found = []
    for name in ("packed", "loose"):
        index = tmp_path / f"index-{name}"
        [batch] = one_pass(image_recipe(write_records(tmp_path / name / "a.jsonl", ["1.bmp"]), index_dir=str(index)))
        found.append(batch.media["pixel_values"].tolist())
        assert 0 < sum(path.stat().st_size for path in index.rglob("*.index")) < len(data) / 10
    assert found[0] == found[1]


def test_datasets_that_share_a_folder_keep_their_own_pictures(tmp_path):
    names = [name for name, _ in pictures()]
    write_archive(tmp_path / "ocr_1_images/0.tar", pictures(shift=1))
    write_archive(tmp_path / "ocr_10_images/0.tar", pictures())
    for stem in ("ocr_1", "ocr_10", "ocr_2"):
        write_records(tmp_path / f"{stem}.jsonl", names)
    assert pairs_of(tmp_path / "ocr_10.jsonl") == RIGHT
    assert pairs_of(tmp_path / "ocr_1.jsonl") == [(text, level + 1) for text, level in RIGHT]
    with pytest.raises(mm.DataError, match="is missing"):
        pairs_of(tmp_path / "ocr_2.jsonl")


def test_a_name_in_two_archives_or_in_a_damaged_one_stops(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [name for name, _ in pictures()])
    whole = write_archive(tmp_path / "images.zip", pictures())
    write_archive(tmp_path / "masks.zip", pictures(shift=1))
    with pytest.raises(mm.DataError, match=r"images\.zip.*masks\.zip.*media_root"):
        pairs_of(path)
    (tmp_path / "masks.zip").unlink()
    whole.write_bytes(whole.read_bytes()[:200])
    with pytest.raises(mm.DataError, match=r"images\.zip' is damaged"):
        pairs_of(path)


def test_the_index_follows_archives_that_arrive_or_are_packed_again(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [name for name, _ in pictures()])
    write_archive(tmp_path / "media/0.tar", pictures(levels=LEVELS[:2]))
    assert sum(len(levels_in(batch)) for batch in one_pass(image_recipe(path, max_bad=0.9))) == 2
    write_archive(tmp_path / "media/1.tar", pictures(levels=LEVELS[2:]))
    assert pairs_of(path) == RIGHT
    write_archive(tmp_path / "media/1.tar", pictures(levels=LEVELS[:1:-1]))  # It has the same size.
    assert pairs_of(path) == RIGHT


def test_a_member_table_is_built_once(tmp_path, monkeypatch):
    archive = FileVersion.of(str(write_archive(tmp_path / "0.tar", pictures())))
    first = members.member_table(archive)
    monkeypatch.setattr(tarfile, "open", None)
    assert len(first.rows) == 4 and members.member_table(archive).rows.tolist() == first.rows.tolist()


def test_any_range_of_a_gzip_file_of_several_streams_is_read(tmp_path):
    draws = random.Random(0)
    content = draws.randbytes(900_000) + bytes(600_000) + draws.randbytes(300_000)
    (tmp_path / "a.gz").write_bytes(
        gzip.compress(content[:500_001], 1) + gzip.compress(content[500_001:], 1) + bytes(9)
    )
    reader = members.GzipReader(FileVersion.of(str(tmp_path / "a.gz")))
    for _ in range(60):
        offset, size = draws.randrange(len(content) + 10), draws.choice([1, 512, 700_000])
        assert reader.read(offset, size) == content[offset : offset + size]


def test_a_hard_link_is_its_target(tmp_path):
    with tarfile.open(tmp_path / "media.tar", "w") as archive:
        first, link = tarfile.TarInfo("first.png"), tarfile.TarInfo("10.png")
        first.size, link.type, link.linkname = len(flat(10)), tarfile.LNKTYPE, "first.png"
        archive.addfile(first, io.BytesIO(flat(10)))
        archive.addfile(link)
    assert pairs_of(write_records(tmp_path / "a.jsonl", ["10.png"])) == [("10", 10)]


def test_a_copy_of_a_private_file_makes_the_index_private(tmp_path, monkeypatch):
    real = permissions._granted  # The folders of a test are private, which would hide the difference.
    monkeypatch.setattr(
        permissions, "_granted", lambda path, *bits: real(path, *bits) if path.is_file() else permissions.PUBLIC
    )
    for mode in (0o644, 0o600):
        folder = tmp_path / str(mode)
        write_archive(folder / "media.tar.gz", pictures()).chmod(mode)
        path = write_records(folder / "a.jsonl", ["10.png"])
        path.chmod(0o644)
        one_pass(image_recipe(path, index_dir=str(folder / "index")))
        [index] = (folder / "index").rglob("*.index")
        assert index.stat().st_mode & 0o044 == mode & 0o044
