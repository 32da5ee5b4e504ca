"""The table of a batch's tensors. Allocation, cp slicing, broadcasting and the styles all follow from it."""

import enum
from typing import Literal, NamedTuple

import torch

from ..recipe.topology import Topology

NO_LABEL = -100


class Stages(enum.Flag):
    """A set of pipeline stages."""

    FIRST = enum.auto()
    MIDDLE = enum.auto()
    LAST = enum.auto()
    ENDS = FIRST | LAST
    ALL = FIRST | MIDDLE | LAST

    @classmethod
    def of(cls, topology: Topology, pp_rank: int) -> "Stages":
        """Returns the stages whose fields a pipeline rank needs. The first may read for all the others."""
        if pp_rank == 0:
            return cls.ALL
        return cls.LAST if pp_rank == topology.pp_size - 1 else cls.MIDDLE


class Field(NamedTuple):
    """A Field describes one named tensor that a batch may have."""

    per: Literal["token", "segment", "document", "item"]
    """What it has an entry for. Per-token fields are sliced for cp. An item is a picture, a video or a sound."""
    dtype: torch.dtype | None = None
    """The tensor's type, or None if that varies."""
    stages: Stages = Stages.ENDS
    """The pipeline stages that read it."""
    padding: int | None = None
    hf: bool = False
    """Whether Transformers' models take it."""
    loss: bool = False
    """Whether a loss function takes it."""
    aliases: tuple[str, ...] = ()
    """The names that other loaders give it."""
    mask: str | None = None
    """The field that is true wherever this one is not `padding`."""
    whole: str | None = None
    """The field that keeps it unsliced under cp."""


BUILT = {
    "input_ids": Field("token", torch.int64, hf=True, aliases=("tokens",)),
    "labels": Field("token", torch.int64, padding=NO_LABEL, hf=True, loss=True),
    "loss_mask": Field("token", torch.float32, padding=0, loss=True),
    "position_ids": Field("token", torch.int64, Stages.ALL, hf=True),
    "token_mask": Field("token", torch.bool, Stages.ALL, padding=False),
    "cu_seqlens": Field("segment", torch.int32, Stages.ALL, aliases=("cu_seq_lens", "cu_seq_lens_q")),
    "cu_seqlens_padded": Field(
        "segment", torch.int32, Stages.ALL, aliases=("cu_seq_lens_padded", "cu_seq_lens_q_padded")
    ),
}
"""The fields that the native builder makes."""

_MEDIA_ITEMS = (
    *("pixel_values", "pixel_values_videos", "image_grid_hw", "image_grid_thw", "video_grid_thw", "video_timestamp"),
    *("input_features", "audio_features", "audio_attention_mask", "audio_feature_lengths", "feature_attention_mask"),
    *("second_per_grid_ts", "video_second_per_grid", "image_sizes", "pixel_attention_mask", "batch_num_images"),
)
_FROM_OTHER_LOADERS = ("shift_labels", "text_position_ids", "router_attention_mask")
_KINDS = ("image", "video", "audio")

ITEM = Field("item", stages=Stages.FIRST, hf=True)
"""The Field of a media tensor, which also applies to any tensor of a processor's that the table lacks."""

FIELDS = {
    **BUILT,
    "attention_mask": Field("token", stages=Stages.ALL, hf=True),
    "padding_mask": Field("token", torch.bool, Stages.ALL, padding=True),
    "stream_loss_mask": Field("token", loss=True),
    **dict.fromkeys(_FROM_OTHER_LOADERS, Field("token", hf=True)),
    **dict.fromkeys(
        ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"), Field("token", torch.int64, hf=True)
    ),
    # Megatron slices these for itself.
    "mrope_position_ids": Field("token", torch.int64, Stages.ALL, whole="whole_mrope_position_ids"),
    **{f"{kind}_token_index": Field("token", torch.int64, padding=-1, mask=f"{kind}_mask") for kind in _KINDS},
    **{f"{kind}_mask": Field("token", torch.bool, padding=False, hf=True) for kind in _KINDS},
    **dict.fromkeys(("fields", "field_masks", "pairs", "loss_weights"), Field("document")),
    **dict.fromkeys(_MEDIA_ITEMS, ITEM),
}

PROCESSOR_PREFIX = "processor_"
"""This is put before the name of a processor's tensor if one of our fields has that name."""

PER_TOKEN = tuple(name for name, field in FIELDS.items() if field.per == "token")
