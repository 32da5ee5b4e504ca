"""How long ranks wait for each other, with rows as they come and with each step dealt by cost."""

import io
import json
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from corpus import VOCAB_SIZE, web_lengths, write_pair
from images import write_tar
from measure import real_data, table

import megatron_mmdata as mm
from megatron_mmdata.plan.balance import BalanceSpec, Steps
from megatron_mmdata.stream.media import kept_records

DP, STEPS = 64, 16
QWEN = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
QWEN |= {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 1280, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def picture_sizes() -> list[tuple[int, int]]:
    if not (path := real_data("cc12m.tar")):
        return [(200 + 23 * n, 900 - 19 * n) for n in range(32)]
    with tarfile.open(path) as archive:
        return [PIL.Image.open(archive.extractfile(each)).size for each in archive if each.name.endswith(".jpg")]


def blank(size: tuple[int, int]) -> bytes:
    PIL.Image.new("L", size).save(file := io.BytesIO(), "JPEG", optimize=True)
    return file.getvalue()


def streams(folder: Path) -> dict[str, mm.Stream]:
    write_pair(folder / "web", web_lengths(2_000_000), hollow=True)
    write_pair(folder / "long", np.random.default_rng(0).lognormal(8.5, 1.3, 400_000).astype(np.int32) + 1, hollow=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN))
    write_tar(folder / "pictures" / "a.tar", list(map(blank, picture_sizes())), 40_000)

    def stream(seq_length: int, *names: str, **keys: object) -> mm.Stream:
        sources = [{"path": str(folder / name), "weight": 1} for name in names]
        settings = {"seq_length": seq_length, "sources": sources, "tokenizer": {"vocab_size": VOCAB_SIZE}}
        return mm.Stream(mm.Recipe.from_dict(settings | keys))

    pictures = {"tokenizer": "openai-community/gpt2", "image": {"processor": str(folder), "token_id": VOCAB_SIZE}}
    return {
        "web pages at 32k": stream(32768, "web.bin"),
        "long documents at 32k": stream(32768, "long.bin"),
        "long documents at 128k": stream(131072, "long.bin"),
        "pictures of many sizes and web pages at 8k": stream(8192, "pictures", "web.bin", **pictures),
    }


def costs_of(stream: mm.Stream, rows: int) -> np.ndarray:
    """An 8B model's, from each row's documents and not from the dealer's sums."""
    costs, slots = np.zeros(rows), stream.recipe.seq_length
    for row in range(rows):
        segments = stream.reader.segments([row])
        lengths = np.array([each.length for each in segments])
        media = (found[-1].tokens for each in segments for found in kept_records(each, each.shard.held_arrays()))
        squares = (lengths**2).sum() + (slots - lengths.sum()) ** 2
        costs[row] = slots + squares / 57_000 + 0.27 * sum(media)
    return costs


def waits(stream: mm.Stream, costs: np.ndarray, rows: int, micro_batch: int) -> list[str]:
    dealing = BalanceSpec(steps=Steps(0, {0: DP * rows}), dp_size=DP, micro_batch_size=micro_batch)
    places = range(STEPS * DP * rows)
    orders = [
        costs[each].reshape(STEPS, -1, DP, micro_batch).sum(3)
        for each in (places, stream.balancer(dealing).rows(places))
    ]
    at_the_end = [each.sum(1).max(1).sum() / each.sum() * DP for each in orders]
    at_each = [each.max(2).sum() / each.sum() * DP for each in orders]
    return [f"{before:.3f}, then {after:.3f}" for before, after in (at_the_end, at_each)]


def milliseconds(stream: mm.Stream, dp: int) -> list[str]:
    """Every rank plans all of a step's rows, dealt or not."""
    dealer = stream.balancer(BalanceSpec(steps=Steps(1 << 14, {0: 8192}), dp_size=dp, micro_batch_size=1))
    planning, dealing = [], []
    for step in map(dealer.spec.steps.__getitem__, range(9)):
        began = time.process_time()
        held = stream.plan.survey(step)
        planned = time.process_time()
        dealer.rows(step[::dp])
        planning.append(planned - began), dealing.append(time.process_time() - planned)
        del held
    return [f"{1000 * statistics.median(each):.1f} ms" for each in (dealing, planning)]


def main() -> None:
    torch.set_num_threads(1)
    balance, times = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name, stream in streams(Path(folder)).items():
            costs = costs_of(stream, STEPS * DP * 8)
            for rows, micro_batch in ((4, 1), (8, 1), (8, 2)):
                balance.append([name, str(rows), str(micro_batch), *waits(stream, costs, rows, micro_batch)])
            times.append([name, *milliseconds(stream, 1024)])
    header = ["data", "rows a rank", "rows a micro-batch", "ranks meet at each step", "at each micro-batch"]
    table(f"The slowest of {DP} ranks over the mean, as rows come and then dealt", header, balance)
    table("A step of 8,192 rows on 1,024 ranks", ["data", "dealing", "planning, which is done without it too"], times)


if __name__ == "__main__":
    main()
