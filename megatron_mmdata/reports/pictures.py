"""A batch's media as pictures again: what the model gets, after cropping and augmentation."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import PIL.Image
import torch

from ..batch.batch import Batch
from ..formats.records import Bad
from ..media.base import Measure
from ..media.geometry import Patches
from ..media.images import Visual
from ..media.processed import Processed
from ..stream.remote import kept_records
from ..stream.stream import Stream
from . import Report


def pictures_of(batch: Batch, stream: Stream, media: Sequence[Report]) -> list[list[PIL.Image.Image]]:
    """For each of the batch's `media`: a picture, a video's frames, or a sound's spectrogram."""
    kinds = {modality.name: modality for modality in stream.modalities}
    left = {name: batch.media[kind.values] for name, kind in kinds.items() if not kind.processing}
    found = []
    for medium, (read, measure) in zip(media, _sources(batch, stream), strict=True):
        if isinstance(kind := kinds[medium["kind"]], Processed):  # each processor lays its tensors out in its own way
            try:
                found.append(kind.preview(kind.decode(read(), measure, None)))
            except Bad:
                found.append([])
            continue
        values = left[kind.name]
        if not isinstance(kind, Visual):
            taken, levels = 1, values[:1, None, :, : medium["frames"]].flip(2).expand(-1, 3, -1, -1)
            frames = (levels - levels.min()) / (levels.max() - levels.min()).clamp(min=1e-6)
        else:
            if patches := kind.geometry.patches:
                taken = math.prod(kind.grid(measure) or ()) * patches.merge**2
                frames = _joined(values[:taken], patches, medium["height"], medium["width"])[: medium["frames"]]
            else:
                taken, values = medium["frames"], values.flatten(0, -4)
                frames = values[:taken]
            mean, std = (torch.tensor(each).view(3, 1, 1) for each in (kind.geometry.mean, kind.geometry.std))
            frames = frames * std + mean
        left[kind.name] = values[taken:]
        pixels = (frames * 255).round().clamp(0, 255).byte().movedim(1, -1).contiguous().numpy()
        found.append([PIL.Image.fromarray(frame) for frame in pixels])
    return found


def _sources(batch: Batch, stream: Stream) -> Iterator[tuple[Callable[[], bytes], Measure]]:
    for segment in stream.reader.segments(batch.rows):
        arrays = segment.shard.held_arrays()
        for record, _, _, measure in kept_records(segment, arrays):
            yield functools.partial(segment.shard.read_media, arrays, record), measure


def _joined(values: torch.Tensor, patches: Patches, height: int, width: int) -> torch.Tensor:
    """[frames, 3, height, width], from patches in Qwen2-VL's order."""
    size, merge = patches.size, patches.merge
    cells = values.view(
        -1, height // size // merge, width // size // merge, merge, merge, 3, patches.frames, size, size
    )
    return cells.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, height, width)
