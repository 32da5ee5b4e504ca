"""Clips for a model from the Hub: the Loader beside the family's own processor, which is given the files' paths.

The processor decodes with torchcodec, as it does by default. The first stage, a middle stage and indexing are measured.
"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from measure import compare, gil_share, rates, table
from video import clip_of

import megatron_mmdata as mm

sys.path.append(str(Path(__file__).parents[1] / "tests"))

PEER = "its processor"
FAMILIES = {"qwen3_vl": "Qwen3-VL", "qwen2_5_vl": "Qwen2.5-VL"}
RELEASED_SIZES = {"qwen3_vl": {"shortest_edge": 4096, "longest_edge": 25_165_824}}
"""The released Qwen3-VL has this budget for all the frames of a video."""
SECONDS, FPS, STRETCHES = 10, 2, 60
CAPTION = "Noise."


def saved_processor(family: str, folder: Path) -> tuple[Path, Any]:
    import transformers
    from families import FAMILIES as MAKERS

    processor, config = MAKERS[family](full=True)
    if family in RELEASED_SIZES:
        processor.video_processor = type(processor.video_processor)(size=RELEASED_SIZES[family])
    for part in (processor, config):
        part.save_pretrained(folder / family)
    return folder / family, transformers.AutoProcessor.from_pretrained(folder / family)


def settings_for(model: Path, records: Sequence[dict[str, object]], path: Path) -> dict[str, Any]:
    """A row is one clip, as the peer's is."""
    path.write_text("\n".join(json.dumps({"text": CAPTION, **record}) for record in records))
    rows = {"seq_length": 16384, "packing": "none", "pad": "tight"}
    return {**rows, "processor": str(model), "video": {"fps": FPS}, "sources": str(path)}


def processed(processor: Any, clip: Path) -> Any:
    text = f"<|vision_start|>{processor.video_token}<|vision_end|>{CAPTION}"
    return processor(text=[text], videos=[str(clip)], fps=FPS, do_sample_frames=True, return_tensors="pt")


def check(batch: mm.Batch, middle: mm.Batch, made: Any) -> None:
    assert torch.equal(batch.input_ids[batch.document_index == 0][:-1], made["input_ids"][0]), "the ids differ"
    for name in made.keys() & {"pixel_values_videos", "video_grid_thw", "second_per_grid_ts"}:
        assert torch.equal(batch.media[name], made[name]), f"`{name}` is not the processor's"
    assert torch.equal(middle.media["mrope_position_ids"], batch.media["mrope_position_ids"]), "the stages disagree"


def loading(name: str, recipe: mm.Recipe, processor: Any, clip: Path) -> None:
    middle_stage = mm.Topology(pp_rank=1, pp_size=3)
    with mm.Loader(recipe, workers=0) as first, mm.Loader(recipe, workers=0, topology=middle_stage) as middle:
        check(next(first), next(middle), processed(processor, clip))
        work = {"ours": lambda: bool(next(first)), PEER: lambda: bool(processed(processor, clip))}
        speed = rates(work, rounds=3)
    compare(f"A 720p clip of {SECONDS} s to {name}'s tensors", "clips/CPU-s", speed["ours"], PEER, speed[PEER])


def varied(name: str, model: Path, clip: Path, folder: Path) -> list[str]:
    """Measures stretches of which no two have one length, so nothing that is remembered of a length helps."""
    records = [{"video": str(clip), "start": 0, "end": SECONDS - number / 10} for number in range(STRETCHES)]
    recipe = mm.Recipe.from_dict(settings_for(model, records, folder / f"{model.name}-varied.jsonl"))
    began = time.process_time()
    stream = mm.Stream(recipe, indexing="all")
    indexing = (time.process_time() - began) / STRETCHES

    forget(stream)
    with mm.Loader(stream, workers=0, topology=mm.Topology(pp_rank=1, pp_size=3)) as middle:
        began = time.process_time()
        count = sum(1 for _ in itertools.islice(middle, STRETCHES))
        on_middle_stage = (time.process_time() - began) / count

    forget(stream)
    with mm.Loader(stream, workers=0) as first:
        next(first)
        share = gil_share(lambda: next(first))
    return [name, f"{1e3 * indexing:.1f}", f"{1e3 * on_middle_stage:.1f}", f"{share:.0%}"]


def forget(stream: mm.Stream) -> None:
    """Drops the processor's remembered answers, which a rank would not have from another's indexing."""
    for modality in stream.modalities:
        modality.pattern_of_expansion.cache_clear()
        if modality.name == "video":
            modality._sampling_of.cache_clear()


def main() -> None:
    torch.set_num_threads(1)
    clip = clip_of(SECONDS)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for family in sys.argv[1:] or FAMILIES:
            model, processor = saved_processor(family, folder)
            recipe = mm.Recipe.from_dict(settings_for(model, [{"video": str(clip)}] * 8, folder / f"{family}.jsonl"))
            probed = mm.Stream(recipe)  # While it lives, others share its probes.
            loading(FAMILIES[family], recipe, processor, clip)
            rows.append(varied(FAMILIES[family], model, clip, folder))
            del probed
    header = ["family", "indexing, ms a clip", "a middle stage, ms a clip", "the first stage under the GIL"]
    table("Clips of 4 to 10 s under a processor", header, rows)


if __name__ == "__main__":
    main()
