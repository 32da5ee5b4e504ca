"""A batch's media as pictures again: what the model gets, after cropping and augmentation."""

from collections.abc import Sequence

import PIL.Image
import torch

from ..batch.batch import Batch
from ..media.geometry import Patches
from ..media.images import Visual
from ..media.modality import Modality
from . import Report


def pictures_of(batch: Batch, modalities: Sequence[Modality], media: Sequence[Report]) -> list[list[PIL.Image.Image]]:
    """For each of the batch's `media`: a picture, a video's frames, or a sound's spectrogram."""
    kinds = {modality.name: modality for modality in modalities}
    left = {name: batch.media[kind.values] for name, kind in kinds.items()}
    found = []
    for medium in media:
        kind, values = kinds[medium["kind"]], left[medium["kind"]]
        if not isinstance(kind, Visual):
            taken, levels = 1, values[:1, None, :, : medium["frames"]].flip(2).expand(-1, 3, -1, -1)
            frames = (levels - levels.min()) / (levels.max() - levels.min()).clamp(min=1e-6)
        else:
            if patches := kind.geometry.patches:
                taken = medium["tokens"] * patches.merge**2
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


def _joined(values: torch.Tensor, patches: Patches, height: int, width: int) -> torch.Tensor:
    """[frames, 3, height, width], from patches in Qwen2-VL's order."""
    size, merge = patches.size, patches.merge
    cells = values.view(
        -1, height // size // merge, width // size // merge, merge, merge, 3, patches.frames, size, size
    )
    return cells.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, height, width)
