"""Other loaders, from a tar of captioned pictures to normalised batches. Each works in its caller's thread, so none
pays for processes or queues, and none tokenizes."""

import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch

SIZE, BATCH, SHUFFLE = 224, 32, 100
MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
CENTRE, SPREAD = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

Batches = Iterator[tuple[Sequence[Any], torch.Tensor]]
"""The captions, and float [BATCH, 3, SIZE, SIZE]."""


def _plan(height: int, width: int) -> tuple[int, int, int, int]:
    """The size to resize to, and where to crop that, as CLIP's processor has them."""
    height, width = (side * SIZE // min(height, width) for side in (height, width))
    return height, width, (height - SIZE) // 2, (width - SIZE) // 2


def with_pillow(picture: PIL.Image.Image) -> np.ndarray:
    height, width, top, left = _plan(picture.height, picture.width)
    resized = picture.resize((width, height), PIL.Image.Resampling.BICUBIC)
    return np.asarray(resized.crop((left, top, left + SIZE, top + SIZE)))


def with_simplejpeg(data: bytes, least_side: int) -> np.ndarray:
    import simplejpeg

    height, width, top, left = _plan(*simplejpeg.decode_jpeg_header(data)[:2])
    planes = torch.from_numpy(simplejpeg.decode_jpeg(data, min_height=least_side, min_width=least_side))[None]
    resized = torch.nn.functional.interpolate(
        planes.permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True
    )
    return resized[0, :, top : top + SIZE, left : left + SIZE].permute(1, 2, 0).numpy()


def normalised(pictures: Any) -> torch.Tensor:
    """A whole batch at once, which is faster than picture by picture."""
    return torch.as_tensor(pictures).permute(0, 3, 1, 2).contiguous().float().sub_(CENTRE).div_(SPREAD)


def _webdataset(tar: Path, decode: Callable[[Any], Any], suffix: str = "jpg") -> Batches:
    import webdataset

    samples = decode(webdataset.WebDataset(str(tar), resampled=True, shardshuffle=False).shuffle(SHUFFLE))
    for pictures, captions in samples.to_tuple(suffix, "txt").batched(BATCH):
        yield captions, normalised(pictures)


def webdataset_pillow(tar: Path, suffix: str = "jpg") -> Batches:
    return _webdataset(tar, lambda samples: samples.decode("pil").map_dict(**{suffix: with_pillow}), suffix)


def webdataset_simplejpeg(tar: Path, least_side: int = 0) -> Batches:
    """The best decoder and resizer that libraries have. With `least_side`, it shrinks while it decodes."""
    return _webdataset(tar, lambda samples: samples.map_dict(jpg=lambda data: with_simplejpeg(data, least_side)))


def energon_pillow(tar: Path) -> Batches:
    from megatron import energon

    options = ["--non-interactive", "--no-progress", "--num-workers=1", "--split-ratio=1,0,0"]
    options += ["--sample-type=CaptioningSample", '--field-map={"image": "jpg", "caption": "txt"}']
    command = [sys.executable, "-m", "megatron.energon.cli.main", "prepare", str(tar.parent), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=120)

    class Encoder(energon.DefaultTaskEncoder):
        decoder = energon.SampleDecoder(image_decode="pil")

        @energon.stateless
        def encode_sample(self, sample: Any) -> Any:
            sample.image = with_pillow(sample.image)
            return sample

        @energon.stateless
        def batch(self, samples: list[Any]) -> Any:
            pictures = np.stack([sample.image for sample in samples])
            return {"captions": [sample.caption for sample in samples], "pixels": normalised(pictures)}

    dataset = energon.get_train_dataset(
        tar.parent,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=0),
        batch_size=BATCH,
        shuffle_buffer_size=SHUFFLE,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
    )
    for batch in energon.get_loader(dataset):
        yield batch["captions"], batch["pixels"]


def spdl(tar: Path) -> Batches:
    """Its reader, decoder and resizer, unshuffled."""
    import spdl.io

    def members() -> Iterator[bytes]:
        while True:
            with tar.open("rb") as file:
                yield from (data for _, data in spdl.io.iter_tarfile(file))

    width, height = (f"'trunc({side}*{SIZE}/min(iw,ih))'" for side in ("iw", "ih"))  # rounded as `_plan` does
    scale = f"scale={width}:{height}:flags=bicubic,format=rgb24"
    filters = f"{scale},crop={SIZE}:{SIZE}:'trunc((iw-ow)/2)':'trunc((ih-oh)/2)'"
    stream = members()
    while taken := list(itertools.islice(stream, 2 * BATCH)):
        buffer = spdl.io.load_image_batch(taken[::2], width=None, height=None, filter_desc=filters)
        yield taken[1::2], normalised(spdl.io.to_torch(buffer))


def dali(tar: Path) -> Batches:
    from nvidia.dali import fn, math, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=1, device_id=None, exec_async=False, exec_pipelined=False)
    def graph() -> Any:
        jpegs, captions = fn.readers.webdataset(
            paths=str(tar), ext=["jpg", "txt"], random_shuffle=True, initial_fill=SHUFFLE
        )
        sides = fn.peek_image_shape(jpegs)[:2]
        resized = fn.cast(sides * SIZE // fn.reductions.min(sides), dtype=types.FLOAT)  # rounded as `_plan` does
        corner = math.floor((resized - SIZE) / 2)
        pictures = fn.resize(  # only the part that is kept
            fn.decoders.image(jpegs, device="cpu"),
            size=(SIZE, SIZE),
            roi_start=corner / resized,
            roi_end=(corner + SIZE) / resized,
            roi_relative=True,
            interp_type=types.INTERP_CUBIC,
        )
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        return captions, fn.crop_mirror_normalize(pictures, mean=mean, std=std, output_layout="CHW")

    pipeline = graph()
    while True:
        captions, pictures = pipeline.run()
        yield [captions.at(number).tobytes() for number in range(BATCH)], torch.from_numpy(pictures.as_array())
