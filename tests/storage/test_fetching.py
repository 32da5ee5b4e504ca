"""Fetching media together and ahead."""

import json
import multiprocessing
import threading
import time

import pytest
import torch
from media_support import captioned, flat, image_recipe, noise, saved, write_tar
from support import assert_same, one_pass, recipe_for, take

import megatron_mmdata as mm
from megatron_mmdata.plugin.dataset import RowDataset
from megatron_mmdata.storage import prefetch, stores
from megatron_mmdata.storage.files import Range, status_of
from megatron_mmdata.storage.prefetch import FetchAhead, Fetcher


def recipes(server, name="a.tar", **keys):
    """The remote and the local one, with one picture in a row."""
    return [image_recipe(f"{place}/{name}", packing="none", **keys) for place in (server.url, server.folder)]


def spread(url, size=10):
    """Gives the ranges of a micro-batch: one, too far from the next to be joined."""
    status = status_of(url)
    return lambda number: [Range(url, 2 * size * number, size, status, f"{url}, key {number}")]


def assert_right(server, fetched, ranges):
    data = (server.folder / "a.tar").read_bytes()
    assert fetched == {each: data[each.offset : each.end] for each in ranges}


def test_a_dataloader_fetches_a_micro_batch_together(server):
    remote, local = recipes(server)
    dataset, together = RowDataset(mm.Stream(remote), 8, mm.Topology(), None, False, False), threading.Barrier(8)
    server.fault = lambda _: together.wait(20) and None  # it answers none until all have been asked for
    [batch] = torch.utils.data.DataLoader(dataset, batch_size=8)
    assert_same(batch, take(local, 1, micro_batch_size=8)[0])
    assert not together.broken


@pytest.mark.parametrize(("workers", "size"), [(0, 1), (2, 1), (2, 4)])
def test_a_loader_fetches_ahead_and_each_picture_once(server, monkeypatch, workers, size):
    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    write_tar(server.folder / "a.tar", captioned(range(100)))
    remote, local = recipes(server)
    stream, in_flight, most = mm.Stream(remote, once=True), set(), [0]

    def with_latency(number):
        in_flight.add(number)
        most.append(len(in_flight))
        time.sleep(0.05)
        in_flight.remove(number)

    server.forget()
    server.fault = with_latency
    options = {"micro_batch_size": size, "workers": workers}
    for ours, expected in zip(take(stream, None, **options), one_pass(local, **options), strict=True):
        assert_same(ours, expected)
    assert sorted(server.sent) == sorted(len(flat(level)) for level in range(100))
    assert max(most) > max(1, workers) * size


def test_neighbours_share_a_request(server):
    pictures = [saved(noise(99, 99, seed)) for seed in range(12)]
    members = [part for key, data in enumerate(pictures) for part in ((f"{key}.png", data), (f"{key}.txt", "a"))]
    write_tar(server.folder / "a.tar", members)
    remote, local = recipes(server)
    stream = mm.Stream(remote, once=True)
    server.forget()
    assert_same(take(stream, 1, micro_batch_size=12)[0], one_pass(local, micro_batch_size=12)[0])
    assert len(server.requests) == 1 and server.sent[0] < 1.125 * sum(map(len, pictures))


def test_pictures_in_files_of_their_own(server):
    for level in range(6):
        (server.folder / f"{level}.png").write_bytes(flat(level))
    (server.folder / "a.jsonl").write_text("\n".join(json.dumps({"image": f"{n}.png", "text": "a"}) for n in range(6)))
    for ours, expected in zip(*(take(each, 5, micro_batch_size=2) for each in recipes(server, "a.jsonl")), strict=True):
        assert_same(ours, expected)
    assert len(ours.media["pixel_values"]) == 2


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_RANGES_AHEAD", 5), ("MAX_BYTES_AHEAD", 50), ("MAX_MICRO_BATCHES_AHEAD", 5)]
)
def test_what_is_ahead_is_bounded(server, monkeypatch, limit, value):
    monkeypatch.setattr(prefetch, limit, value)
    ranges_of, seen, leads = spread(f"{server.url}/a.tar"), [0], []
    server.fault = lambda _: time.sleep(0.02)
    ahead = FetchAhead(lambda number: seen.append(number) or ranges_of(number), None)
    for number in range(40):
        assert_right(server, ahead.fetch(number, ranges_of(number)), ranges_of(number))
        leads.append(max(seen) - number)
    assert max(leads) == 5


def test_an_error_ahead_comes_only_when_it_is_due_and_only_if_it_lasts(server):
    ranges_of = spread(f"{server.url}/a.tar")

    def up_to_four(number):
        if number > 4:
            raise mm.DataError("the index is not there")
        return ranges_of(number)

    refused = []

    def refuse_the_third(number):
        time.sleep(0.05)
        if server.headers[number - 1]["Range"] == "bytes=40-49" and len(refused) < 2:
            refused.append(number)
            return "403"

    server.fault, ahead = refuse_the_third, FetchAhead(up_to_four, None)
    for number in range(5):
        assert_right(server, ahead.fetch(number, ranges_of(number)), ranges_of(number))
        if number == 1:
            ahead._started[2][ranges_of(2)[0]].future.exception(20)
    assert len(refused) == 2
    server.fault = lambda _: "403"
    with pytest.raises(mm.DataError, match=r"a\.tar, key 9 cannot be read \(HTTP 403"):
        ahead.fetch(9, ranges_of(9))


def test_an_outage_is_reported_once_for_all_threads(server, caplog):
    ranges_of, together = spread(f"{server.url}/a.tar"), threading.Barrier(16)
    server.forget()
    server.fault = lambda number: (together.wait(20), "503")[1] if number <= 16 else None
    ranges = [each for number in range(16) for each in ranges_of(number)]
    assert_right(server, Fetcher().fetch(ranges), ranges)
    assert caplog.text.count("HTTP 503") == 1 and len(server.requests) == 32


def test_a_loader_goes_on_in_a_forked_child(server):
    remote, local = recipes(server)
    expected = take(local, 20)
    server.fault = lambda _: time.sleep(0.02)
    with mm.Loader(remote) as loader:

        def go_on(batches):
            for batch in batches:
                assert_same(next(loader), batch)

        go_on(expected[:5])
        child = multiprocessing.get_context("fork").Process(target=go_on, args=(expected[5:],), daemon=True)
        child.start()
        go_on(expected[5:])
        child.join(30)
    assert child.exitcode == 0


def test_s3_takes_one_signed_request_for_a_range_or_else_its_own_client(server, monkeypatch, caplog):
    fsspec, _ = pytest.importorskip("fsspec"), pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url, "key": "local", "secret": "local"})
    monkeypatch.setattr(stores, "_takes_signed", {})

    def is_signed(request):
        return "X-Amz-Signature=" in request

    def requests_for(bucket):
        (server.folder / bucket).mkdir()
        (server.folder / bucket / "a.tar").hardlink_to(server.folder / "a.tar")
        ranges_of = spread(f"s3://{bucket}/a.tar")
        server.forget()
        for ranges in map(ranges_of, range(5)):
            assert_right(server, Fetcher().fetch(ranges), ranges)
        return list(map(is_signed, server.requests))

    assert requests_for("open") == [True] * 5 and not caplog.text
    server.fault = lambda number: "403" if is_signed(server.requests[number - 1]) else None
    assert requests_for("strict") == [False] * 10
    assert caplog.text.count("s3://strict cannot be read by signed URLs (HTTP 403)") == 1
    ranges = spread("s3://strict/a.tar")(6)
    write_tar(server.folder / "a.tar", captioned(range(60)))
    with pytest.raises(mm.DataError, match="has been replaced"):
        Fetcher().fetch(ranges)


def test_kept_arrays_are_fetched_by_their_ranges(server, monkeypatch):
    import safetensors.torch

    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    tensors = [{"unwanted": torch.zeros(9999), "z": torch.full((500,), float(n))} for n in range(8)]
    write_tar(
        server.folder / "a.tar", [(f"{n}.safetensors", safetensors.torch.save(each)) for n, each in enumerate(tensors)]
    )
    stream = mm.Stream(recipe_for(f"{server.url}/a.tar", source={"keep": "safetensors.z"}), once=True)
    server.forget()
    [batch] = take(stream, None)
    assert sorted(batch.fields["safetensors.z"].mean(1).tolist()) == [*range(8)] and server.sent == [2000] * 8
