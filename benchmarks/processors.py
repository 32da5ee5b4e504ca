"""Pictures for a model from the Hub: the Loader beside webdataset with the family's own processor."""

import io
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from images import generated, jpeg_of, write_tar
from measure import compare, rates, real_data

import megatron_mmdata as mm

sys.path.append(str(Path(__file__).parents[1] / "tests"))

BATCH, INDEXED = 4, 1024
PEER = "webdataset with its processor"
FAMILIES = {
    "internvl": "InternVL's tiles",
    "llava_next": "LLaVA-NeXT's tiles",
    "onevision": "LLaVA-OneVision's tiles",
    "smolvlm": "SmolVLM's tiles",
    "gemma3": "Gemma 3's 896x896",
    "qwen2_5_vl": "Qwen2.5-VL's native resolution",
    "qwen3_vl": "Qwen3-VL's native resolution",
    "pixtral": "Pixtral, which has no fast path",
}


def pictures() -> tuple[str, list[bytes]]:
    if not (path := real_data("cc12m.tar")):
        return "Generated pictures", [jpeg_of(generated(n).resize((400 + 23 * n, 900 - 19 * n))) for n in range(32)]
    with tarfile.open(path) as archive:
        return "CC12M's own files", [archive.extractfile(each).read() for each in archive if each.name.endswith(".jpg")]


def recipe_of(tar: Path, processor: Path, **keys: Any) -> mm.Recipe:
    """A row is one sample, as the peer's is."""
    settings = {"seq_length": 12288, "processor": processor, "sources": tar, "packing": "none", "pad": "tight"}
    return mm.Recipe.from_dict(settings | keys)


def processed(processor: Any, images: Sequence[PIL.Image.Image], captions: Sequence[str]) -> Any:
    mark = getattr(processor, "boi_token", processor.image_token)
    if "<|vision_start|>" in processor.chat_template:
        mark = f"<|vision_start|>{mark}<|vision_end|>"
    texts = [mark + caption for caption in captions]
    return processor(text=texts, images=[[each] for each in images], padding=True, return_tensors="pt")


def theirs(tar: Path, processor: Any) -> Iterator[Any]:
    import webdataset

    samples = webdataset.WebDataset(str(tar), resampled=True, shardshuffle=False).shuffle(100).decode("pil")
    for images, captions in samples.to_tuple("jpg", "txt").batched(BATCH):
        yield processed(processor, images, captions)


def check(batch: mm.Batch, processor: Any, jpegs: Sequence[bytes]) -> None:
    numbers = [int(name.rpartition(":")[2]) % len(jpegs) for name in batch.documents]
    images = [PIL.Image.open(io.BytesIO(jpegs[number])).convert("RGB") for number in numbers]
    made = processed(processor, images, list(map(str, numbers)))
    assert torch.equal(batch.media["pixel_values"], made["pixel_values"]), "the pixels are not the processor's"
    for place, (ids, is_token) in enumerate(zip(made["input_ids"], made["attention_mask"].bool(), strict=True)):
        assert torch.equal(batch.input_ids[batch.document_index == place][:-1], ids[is_token]), "the ids differ"


def loading(work: str, tar: Path, folder: Path, processor: Any, jpegs: Sequence[bytes]) -> None:
    with mm.Loader(recipe_of(tar, folder), micro_batch_size=BATCH, workers=0) as loader:
        check(next(loader), processor, jpegs)
        loaders = {"ours": loader, PEER: theirs(tar, processor)}
        speed = rates({name: lambda each=each: BATCH * bool(next(each)) for name, each in loaders.items()}, seconds=1.5)
    compare(work, "pictures/CPU-s", speed["ours"], PEER, speed[PEER])


def of_all_sizes(path: Path, jpegs: Sequence[bytes], first: int) -> list[bytes]:
    """No two have one size, so nothing that is remembered of a size helps."""
    photos = [PIL.Image.open(io.BytesIO(data)).convert("RGB") for data in jpegs]
    sizes, made = set(), []
    for number in range(first, first + INDEXED):
        photo, step = photos[number % len(photos)], number // len(photos)
        while (size := (photo.width - step % 16, photo.height - step // 16)) in sizes:
            step += 97
        sizes.add(size)
        made.append(jpeg_of(photo.crop((0, 0, *size))))
    write_tar(path, made, INDEXED)
    return made


def indexing(work: str, tars: dict[Path, list[bytes]], folder: Path, processor: Any) -> None:
    """The processor has been loaded and probed, which is done once however many pictures follow."""
    rounds = []
    for tar, jpegs in tars.items():
        began = time.process_time()
        mm.Stream(recipe_of(tar, folder), indexing="all")
        ours, began = INDEXED / (time.process_time() - began), time.process_time()
        for data in jpegs[:32]:
            processed(processor, [PIL.Image.open(io.BytesIO(data)).convert("RGB")], ["1"])
        rounds.append((ours, 32 / (time.process_time() - began)))
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    compare(work, "pictures/CPU-s", ours, "running the processor", peer)


def main() -> None:
    from families import saved_family

    torch.set_num_threads(1)
    kind, jpegs = pictures()
    with tempfile.TemporaryDirectory() as name:
        tar = write_tar(Path(name, "all", "pictures.tar"), jpegs)
        tars = {(path := Path(name, str(n), "pictures.tar")): of_all_sizes(path, jpegs, n * INDEXED) for n in range(3)}
        for family in sys.argv[1:] or FAMILIES:
            folder, processor = saved_family(family, Path(name), full=True)
            probed = mm.Stream(recipe_of(tar, folder))
            indexing(f"Indexing pictures for {FAMILIES[family]}", tars, folder, processor)
            loading(f"{kind} for {FAMILIES[family]}", tar, folder, processor, jpegs)
            del probed


if __name__ == "__main__":
    main()
