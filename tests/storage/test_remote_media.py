"""Stretches and members of archives that lie at a URL."""

import json
import zipfile

import numpy as np
import pytest
from media_support import flat, image_recipe, levels_in, write_tar
from support import one_pass, recipe_for

from megatron_mmdata.media.sound import wav_of_array


def test_members_of_remote_archives_are_fetched_by_range(serve):
    server = serve()
    write_tar(server.folder / "media_0.tar", [("1.png", flat(1))])
    with zipfile.ZipFile(server.folder / "media_1.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("2.png", flat(2))
    (server.folder / "a.jsonl").write_text(
        "".join(json.dumps({"image": f"{n}.png", "text": "A"}) + "\n" for n in (1, 2))
    )
    source = {"media_root": f"{server.url}/media_{{0.tar,1.zip}}"}
    [batch] = one_pass(image_recipe(f"{server.url}/a.jsonl", source=source, max_bad=0))
    assert sorted(levels_in(batch)) == [1, 2]


@pytest.mark.parametrize("seconds", [4, 100])
def test_a_stretch_of_a_remote_file_is_that_of_a_local_one(serve, seconds):
    """The short file is fetched whole, and the long one in pieces."""
    pytest.importorskip("av")
    server = serve()
    samples = np.random.default_rng(0).uniform(-1, 1, seconds * 16_000)
    (server.folder / "a.wav").write_bytes(wav_of_array(samples, 16_000).read())
    record = {"audio_filepath": "a.wav", "offset": seconds / 2, "duration": 1, "text": "Hi"}
    (server.folder / "a.jsonl").write_text(json.dumps(record))
    [local], [remote] = (
        one_pass(recipe_for(f"{root}/a.jsonl", audio={"max_seconds": 1}, max_bad=0))
        for root in (server.folder, server.url)
    )
    assert remote.media["input_features"].equal(local.media["input_features"])
