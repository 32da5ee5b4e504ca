import gzip
import json
import resource
import tarfile

import pyarrow as pa
import pytest
from media_support import captioned, captions_in, flat, image_recipe, levels_in, write_tar
from support import assert_same, one_pass, recipe_for, take, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.formats.records import ShardFile
from megatron_mmdata.formats.table import read_records


def our_samples(path):
    rows = (row for records in read_records(ShardFile(str(path)), None) for row in records.data)
    return [{name: value if name == "__key__" else value.read() for name, value in row.items()} for row in rows]


def their_samples(path):
    tar = pytest.importorskip("webdataset.tariterators")
    with open(path, "rb") as file:
        samples = list(tar.group_by_keys(member | {"__url__": ""} for member in tar.tar_file_iterator(file)))
    return [
        {**{k: v for k, v in sample.items() if k != "__url__"}, "__key__": sample["__key__"].removeprefix("./")}
        for sample in samples
    ]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("style", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_samples_are_grouped_as_the_library_groups_them(tmp_path, style, mode):
    long = "folder/" * 15 + "é" * (30 if style == tarfile.USTAR_FORMAT else 300)
    names = ["a.b/c.d.jpg", "a.b/c.txt", "./x.JPG", "./x.Txt", "._x.jpg", ".DS_Store", "README", "__meta__/m.json"]
    names += [f"{long}.txt", f"{long}.cls", "apart.jpg", "other.txt", "apart.txt", "a.b/c.txt"]
    members = [
        ("a.b", None),
        *((name, name * number) for number, name in enumerate(names)),
        ("big.bin", bytes(600_000)),
        ("z.txt", "z"),
    ]
    path = write_tar(tmp_path / "a.tar", members, mode, format=style)
    assert our_samples(path) == their_samples(path)
    assert [sample["__key__"] for sample in our_samples(path)][:3] == ["a.b/c", "x", long]
    assert "d.jpg" in our_samples(path)[0]


@pytest.mark.parametrize("name", ["cc12m.tar", "digits.tgz"])
def test_real_shards_are_read_as_the_library_reads_them(real_data, name):
    assert our_samples(real_data / name) == their_samples(real_data / name)


def test_litter_within_a_sample_does_not_split_it(tmp_path):
    members = [("d/._1.png", "x"), ("d/1.png", flat(9)), ("d/._1.txt", "x"), ("d/1.txt", "nine")]
    [batch] = one_pass(image_recipe(write_tar(tmp_path / "a.tar", members), max_bad=0))
    assert (levels_in(batch), captions_in(batch)) == ([9], ["nine"])


def test_incomplete_samples_are_counted_and_never_mispaired(tmp_path, caplog):
    members = [
        *captioned([1]),
        ("a.png", flat(2)),
        *captioned([3]),
        ("a.txt", "2"),
        *captioned([4]),
        ("4.txt", "again"),
        *captioned([1]),
    ]
    write_tar(tmp_path / "empty.tar", [])
    write_tar(tmp_path / "a.tar", members)
    [batch] = one_pass(image_recipe(tmp_path, max_bad=1))
    assert sorted(zip(levels_in(batch), captions_in(batch), strict=True)) == [(1, "1"), (1, "1"), (3, "3")]
    assert "a.tar, a: it has no field 'txt', and the members of a sample must be neighbours" in caplog.text
    assert "a: it has no image" in caplog.text and "4: it has the field 'txt' twice" in caplog.text


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("size", [100, 512, 600, 1024, 2048, 2100])
def test_a_truncated_archive_stops_the_run(tmp_path, size, packed):
    path = write_tar(tmp_path / "a.tar", [(f"{n}.txt", "text" * 99) for n in range(5)], format=tarfile.GNU_FORMAT)
    path.write_bytes((gzip.compress if packed else bytes)(path.read_bytes()[:size]))
    with pytest.raises(mm.DataError, match=r"a\.tar is damaged, cut short"):
        mm.Stream(recipe_for(path, max_bad=1))


def test_archives_joined_with_cat_are_read_whole_and_a_spoilt_header_is_found(tmp_path):
    one, other = (write_tar(tmp_path / "a.tar", [(f"{text}.txt", text)]).read_bytes() for text in "ab")
    (tmp_path / "a.tar").write_bytes(one + other)
    assert texts_of(recipe_for(tmp_path / "a.tar")) == ["a", "b"]
    (tmp_path / "a.tar").write_bytes(one + b"c" + other[1:])
    with pytest.raises(mm.DataError, match="wrong checksum at byte 10240"):
        mm.Stream(recipe_for(tmp_path / "a.tar"))


@pytest.mark.parametrize("key", ["{:05}", "part_7/sample_{}"])
def test_zeros_in_the_place_of_whole_samples_never_pass_for_a_join(tmp_path, key):
    members = [(f"{key.format(number)}.txt", "text") for number in range(40)]
    whole = write_tar(path := tmp_path / "a.tar", members, format=tarfile.GNU_FORMAT).read_bytes()
    for first in range(1, 29):
        for lost in (1, 2, 4, 10):
            path.write_bytes(whole[: 1024 * first] + bytes(1024 * lost) + whole[1024 * (first + lost) :])
            with pytest.raises(mm.DataError, match=f"stretch of {1024 * lost} zero bytes"):
                our_samples(path)


def test_every_way_to_store_pictures_gives_the_same_rows(tmp_path):
    levels = range(10, 200, 10)
    plain = write_tar(tmp_path / "plain.tar", captioned(levels))
    (tmp_path / "a.tar.zst").write_bytes(pa.compress(plain.read_bytes(), "zstd", asbytes=True))
    write_tar(
        tmp_path / "members.tar",
        [(f"{name}.gz", gzip.compress(data if ".png" in name else data.encode())) for name, data in captioned(levels)],
    )
    cells = [{"bytes": flat(level), "path": "x.png"} for level in levels]
    write_parquet(tmp_path / "cells.parquet", image=cells, caption=list(map(str, levels)), id=list(map(str, levels)))
    (tmp_path / "pictures").mkdir()
    for level in levels:
        (tmp_path / "pictures" / f"{level}.png").write_bytes(flat(level))
    (tmp_path / "a.json").write_text(json.dumps([{"image": f"pictures\\{n}.png", "text": str(n)} for n in levels]))
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"pic": f"{n}.png", "meta": {"alt": str(n)}}) for n in levels)
    )
    for field, suffix in (("images", "png"), ("captions", "txt")):
        members = [member for member in captioned(levels) if member[0].endswith(suffix)]
        write_tar(tmp_path / "cosmos" / field / "part" / "0.tar", members[:: 1 if field == "images" else -1])
    wdinfo = {
        "root": "/moved/away",
        "data_keys": ["images", "captions"],
        "data_list": ["part/0.tar"],
        "chunk_size": 19,
        "total_key_count": 19,
    }
    (tmp_path / "cosmos" / "wdinfo.json").write_text(json.dumps(wdinfo))

    def rows(name, **source):
        return take(image_recipe(tmp_path / name, source={"name": "s", **source}, max_bad=0), 3, micro_batch_size=2)

    expected = rows("plain.tar")
    assert [int(caption) for caption in captions_in(expected[0])] == levels_in(expected[0])
    others = [
        rows(name) for name in ("a.tar.zst", "members.tar", "cells.parquet", "a.json", "cosmos", "cosmos/wdinfo.json")
    ]
    others += [rows("a.jsonl", image="pic", text="meta.alt", media_root=str(tmp_path / "pictures"))]
    for batches in [
        *others,
        rows("cosmos", image="images", text="captions"),
        rows("plain.tar", image="jpg;png", text="txt"),
    ]:
        for batch, same in zip(batches, expected, strict=True):
            assert_same(batch, same)


def test_pictures_stay_in_a_plain_tar(real_data, tmp_path):
    mm.Stream(image_recipe(real_data / "cc12m.tar", index_dir=str(tmp_path / "index"), seq_length=2048))
    assert sum(file.stat().st_size for file in (tmp_path / "index").iterdir()) < 40_000


def test_an_img2dataset_folder(tmp_path):
    for number in (0, 2):
        write_tar(tmp_path / f"0000{number}.tar", [*captioned([number]), (f"{number}.json", '{"caption": "other"}')])
        write_parquet(tmp_path / f"0000{number}.parquet", caption=["not the data"])
        (tmp_path / f"0000{number}_stats.json").write_text('{"count": 1}')
    for path in (tmp_path, tmp_path / "*"):
        assert sorted(captions_in(one_pass(image_recipe(path))[0])) == ["0", "2"]


def test_an_energon_folder_decides_its_splits(tmp_path):
    for number in range(5):
        write_tar(tmp_path / "parts" / f"s-{number}.tar", [(f"{key}.txt", f"{number}{key}") for key in "ab"])
        (tmp_path / "parts" / f"s-{number}.tar.idx").write_bytes(bytes(8))
    (tmp_path / ".nv-meta").mkdir()
    (tmp_path / ".nv-meta" / "split.yaml").write_text(
        "exclude: [parts/s-1.tar, parts/s-2.tar/b]\n"
        "split_parts:\n  train: ['parts/s-{0..2}.tar']\n  val: [parts/s-3.tar]\n  test: []"
    )
    assert texts_of(recipe_for(tmp_path, split={"valid": 0.5})) == ["0a", "0b", "2a"]
    assert texts_of(recipe_for(tmp_path), "valid") == ["3a", "3b"]
    with pytest.raises(mm.RecipeError, match="no test split"):
        mm.Stream(recipe_for(tmp_path), "test")


def test_an_archive_names_no_file_outside_it(tmp_path):
    (tmp_path / "private.png").write_bytes(flat(1))
    path = write_tar(tmp_path / "a.tar", [("1.json", json.dumps({"image": "private.png", "caption": "a"}))])
    with pytest.raises(mm.DataError, match="outside its shard"):
        mm.Stream(image_recipe(path, source={"image": "json.image"}))


def test_a_shard_replaced_during_the_run_stops_it(tmp_path):
    stream = mm.Stream(image_recipe(write_tar(tmp_path / "a.tar", captioned([1, 2]))))
    write_tar(tmp_path / "a.tar", captioned([2, 1]))
    with pytest.raises(mm.DataError, match=r"a\.tar, \d has changed since it was indexed"):
        stream[0]


def test_2000_shards_under_a_limit_of_256_open_files(tmp_path):
    for number in range(2000):
        write_tar(tmp_path / f"{number:04}.tar", captioned([number % 256]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        batches = one_pass(image_recipe(tmp_path), micro_batch_size=8, workers=2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(level for batch in batches for level in levels_in(batch)) == sorted(n % 256 for n in range(2000))
