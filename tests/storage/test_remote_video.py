"""Indexing and training fetch only parts of a video, and a failed fetch never makes it a bad sample."""

import json
import zipfile

import pytest
from media_support import IMAGE, write_tar
from support import one_pass, recipe_for
from video_support import filmed

import megatron_mmdata as mm

pytest.importorskip("av")


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Gives the bytes of a video of a few megabytes, with 25 keyframes and sound."""
    folder = tmp_path_factory.mktemp("videos")
    return lambda container: filmed(folder, "h264 large", container, 500, grain=50, sound=True).read_bytes()


def publish(folder, place, data, suffix):
    """Stores two samples of a video, and returns the name of their shard."""
    names = [f"{key}.{suffix}" for key in "ab"]
    if place == "shard":
        write_tar(folder / "a.tar", [each for name in names for each in ((name, data), (f"{name[0]}.txt", "Hi"))])
        return "a.tar"
    if place == "tar":
        write_tar(folder / "media.tar", [(name, data) for name in names])
    for name in names:
        if place == "zip":
            with zipfile.ZipFile(folder / "media.zip", "a") as archive:
                archive.writestr(name, data)
        elif place == "loose":
            (folder / name).write_bytes(data)
    (folder / "a.jsonl").write_text("".join(json.dumps({"video": name, "text": "Hi"}) + "\n" for name in names))
    return "a.jsonl"


def recipe_at(root, shard, place):
    source = {"media_root": f"{root}/media.{place}"} if place in ("tar", "zip") else {}
    return recipe_for(f"{root}/{shard}", source=source, image=IMAGE, video={"frames": 3}, max_bad=0)


@pytest.mark.parametrize(
    ("place", "container"),
    [("shard", "mp4"), ("shard", "matroska"), ("loose", "faststart"), ("tar", "mp4"), ("zip", "mp4")],
)
def test_only_parts_of_a_video_are_fetched(serve, long_video, monkeypatch, place, container):
    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    server, data = serve(), long_video(container)
    shard = publish(server.folder, place, data, "mkv" if container == "matroska" else "mp4")
    recipe = recipe_at(server.url, shard, place)
    mm.Stream(recipe)
    if container != "matroska":  # Its header does not say how many frames it has.
        assert sum(server.sent) < 0.25 * 2 * len(data)
    server.forget()
    [remote] = one_pass(recipe)
    assert sum(server.sent) < 0.25 * 2 * len(data) and len(server.requests) < 30
    [local] = one_pass(recipe_at(server.folder, shard, place))
    assert remote.media["pixel_values_videos"].equal(local.media["pixel_values_videos"])


def test_a_short_video_is_fetched_at_once_if_nearly_all_is_needed(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    server, data = serve(), filmed(tmp_path, "h264 large", frames=80, size=(128, 96), grain=50).read_bytes()
    write_tar(server.folder / "a.tar", [("a.mp4", data), ("a.txt", "Hi")])

    def sent_for(**video):
        stream = mm.Stream(recipe_for(f"{server.url}/a.tar", image=IMAGE, video=video, seq_length=128), once=True)
        server.forget()
        assert stream[0].media["pixel_values_videos"].any()
        return server.sent

    assert sent_for(frames=20) == [len(data)]
    assert sum(sent_for(frames=20, decode="keyframes")) < len(data) / 2 and sum(sent_for(frames=2)) < len(data) / 2


def test_indexing_reads_only_the_headers_of_a_local_video(tmp_path, long_video):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    data = long_video("mp4")
    mm.Stream(recipe_at(tmp_path, publish(tmp_path, "loose", data, "mp4"), "loose"))  # This imports what is needed.
    recipe = recipe_at(tmp_path, publish(tmp_path, "shard", data, "mp4"), "shard")
    before = bytes_read()
    mm.Stream(recipe)
    assert bytes_read() - before < 0.25 * 2 * len(data)


@pytest.mark.parametrize("step", ["indexing", "training"])
def test_a_failed_fetch_is_no_bad_sample(serve, long_video, monkeypatch, step):
    """The server fails from each of its requests on, in turn. With `max_bad: 1`, a bad sample would go unnoticed."""
    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    monkeypatch.setenv("MMDATA_READ_TIMEOUT", "0.5")
    server = serve()
    path = write_tar(server.folder / "a.tar", [("a.mp4", long_video("mp4")), ("a.txt", "Hi")])

    def recipe_of(root, index):
        return recipe_for(
            f"{root}/a.tar", image=IMAGE, video={"frames": 3}, max_bad=1, index_dir=str(path.parent / index)
        )

    stream = mm.Stream(recipe_of(server.url, "index"))
    requests = len(server.requests)
    expected = stream[0].media["pixel_values_videos"]
    if step == "training":
        requests = len(server.requests) - requests
    for first_failure in range(requests - 2, requests + 1) if step == "indexing" else range(1, requests + 1):
        server.forget()
        server.fault = lambda number, first=first_failure: "403" if number >= first else None
        recipe = recipe_of(server.url, f"index-{first_failure}")
        with pytest.raises(mm.DataError, match="cannot be read"):
            stream[0] if step == "training" else mm.Stream(recipe)
        server.fault = lambda _: None
        assert (stream if step == "training" else mm.Stream(recipe))[0].media["pixel_values_videos"].equal(expected)
