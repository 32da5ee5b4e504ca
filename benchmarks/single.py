"""Media through `--dataloader-type single` beside `external`, in the CPU time of the trainer and its workers."""

import itertools
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from images import write_tar
from measure import cpu_with_workers, table
from processor_video import SECONDS, saved_processor, settings_for
from processors import FAMILIES, pictures
from video import clip_of

import megatron_mmdata as mm

LENGTH, ROWS, WORKERS = 8192, 10_000, 2
CASES = {"fixed": "224x224", "qwen3_vl": FAMILIES["qwen3_vl"], "smolvlm": FAMILIES["smolvlm"]}
CASES["video"] = f"Qwen3-VL's clips of {SECONDS} s"
UNIT = "items/CPU-s"
ROUNDS = 3
ROWS_IN_ROUND = {**dict.fromkeys(CASES, 16), "video": 2}


def recipe_for(case: str, tar: Path, folder: Path) -> Path:
    settings: dict[str, Any] = {"seq_length": LENGTH, "sources": str(tar)}
    if case == "fixed":
        settings |= {"tokenizer": "bytes", "image": {"size": 224, "tokens": 196, "token_id": 300}}
    elif case == "video":
        records = [{"video": str(clip_of(SECONDS))}] * 8
        settings = settings_for(saved_processor("qwen3_vl", folder)[0], records, folder / "clips.jsonl")
    else:
        from families import saved_family

        settings["processor"] = str(saved_family(case, folder, full=True)[0])
    path = folder / f"{case}.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


def batches_of(recipe: Path, kind: str) -> Iterator[mm.Batch]:
    """Return the iterator that Megatron gives a forward step, with one row in each micro-batch."""
    flags = Namespace(
        mmdata_recipe=str(recipe),
        mmdata_style="batch",
        mmdata_workers=WORKERS if kind == "external" else None,
        dataloader_type=kind,
        micro_batch_size=1,
        calculate_per_token_loss=True,
    )
    data = mm.provider([ROWS, 0, 0], args=flags)[0]
    if kind == "external":
        return data
    return iter(torch.utils.data.DataLoader(data, num_workers=WORKERS, pin_memory=torch.cuda.is_available()))


def check_agreement(single: Iterator[mm.Batch], external: Iterator[mm.Batch], count: int) -> None:
    """This also takes each worker past its first batches, which find no memory to use again."""
    for one, other in itertools.islice(zip(single, external, strict=False), count):
        assert torch.equal(one.input_ids, other.input_ids) and torch.equal(one.labels, other.labels)
        assert one.media.keys() == other.media.keys()
        assert any(value.numel() for name, value in one.media.items() if name.startswith("pixel_values"))
        assert all(torch.equal(value, other.media[name]) for name, value in one.media.items())


def cpu_once_idle() -> float:
    """Wait until the workers have read as far ahead as they will, so that no loader is charged for the other's work."""
    before, now = -1.0, cpu_with_workers()
    while now - before > 0.005:
        time.sleep(0.3)
        before, now = now, cpu_with_workers()
    return now


def measure(recipe: Path, rows: int) -> dict[str, float]:
    loaders = {kind: batches_of(recipe, kind) for kind in ("single", "external")}
    check_agreement(*loaders.values(), count=min(4 * WORKERS, 2 * rows))
    speeds: dict[str, list[float]] = {kind: [] for kind in loaders}
    began = cpu_once_idle()
    for _, (kind, batches) in itertools.product(range(ROUNDS), loaders.items()):
        # Each document has one picture or clip.
        count = sum(int(next(batches).document_index.max()) + 1 for _ in range(rows))
        ended = cpu_once_idle()
        speeds[kind].append(count / (ended - began))
        began = ended
    return {kind: statistics.median(values) for kind, values in speeds.items()}


def main() -> None:
    torch.set_num_threads(1)
    kind, jpegs = pictures()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        tar = write_tar(Path(name, "all", "pictures.tar"), jpegs)
        for case in sys.argv[1:] or CASES:
            speed = measure(recipe_for(case, tar, Path(name)), ROWS_IN_ROUND[case])
            ratio = speed["single"] / speed["external"]
            rows.append([CASES[case], f"{speed['single']:.3g}", f"{speed['external']:.3g}", f"{ratio:.2f}"])
    header = ["media", f"`single`, {UNIT}", f"`external`, {UNIT}", "ratio"]
    table(f"{kind} and a clip through Megatron's two loader types", header, rows)


if __name__ == "__main__":
    main()
