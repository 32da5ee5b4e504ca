"""A Batch of whole rows under the keys that Megatron's own pretrain scripts read. The scripts slice for cp themselves.

Each tensor has one entry for each row, as if a DataLoader had stacked the rows.
"""

import torch

from ..batch.batch import Batch
from ..batch.fields import NO_LABEL
from .inputs import Arguments, Target
from .megatron import ENCODER_ARGUMENTS, modality_inputs

MIMO_IDS = {"image": 32000, "video": 32000, "audio": 32002}
"""The placeholder ids of examples/mimo/train.py, whatever its flags say."""
MIMO_KINDS = {"llava_vlm": ("image", "video"), "video_llava_vlm": ("video",), "llava_avlm": ("image", "video", "audio")}
"""The kinds of media that each `--model-provider` of that script has encoders for."""


def gpt_rows(batch: Batch, target: Target) -> Arguments:
    """Returns the rows of pretrain_gpt.py and pretrain_hybrid.py."""
    count = len(batch.rows)
    rows = {
        "tokens": batch.input_ids.view(count, -1),
        "labels": batch.labels.view(count, -1),
        "loss_mask": batch.loss_mask.view(count, -1),
        "position_ids": batch.position_ids.view(count, -1),
    }
    if batch.layout == "thd":
        # Only the physical boundaries are given. The scripts merge two differing sums wrongly, and causal attention
        # never reaches a document's padding anyway.
        rows["cu_seqlens"], rows["max_seqlen"] = _boundaries_by_row(batch.cu_seqlens_padded, *rows["tokens"].shape)
    elif target.square_mask:
        rows["attention_mask"] = _square_mask(batch, target)
    return rows


def _boundaries_by_row(starts: torch.Tensor, rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's own boundaries, and its longest segment, without synchronising with the GPU.

    The boundaries are [rows, length + 1]. They run from 0 to `length`, and are filled up with `length`.
    """
    row_starts = torch.arange(0, rows * length, length, dtype=torch.int32, device=starts.device)[:, None]
    max_boundaries = min(len(starts) - rows, length) + 1  # each of the other rows has a segment at least
    places = torch.searchsorted(starts, row_starts) + torch.arange(max_boundaries, device=starts.device)
    boundaries = (starts[places.clamp_(max=len(starts) - 1)] - row_starts).clamp_(max=length)
    filled = torch.nn.functional.pad(boundaries, (0, length + 1 - max_boundaries), value=length)
    return filled, boundaries.diff().amax(1)


def _square_mask(batch: Batch, target: Target) -> torch.Tensor:
    """Returns the mask of [rows, 1, query, key], which is true where attention is forbidden."""
    rows, length = batch.input_ids.shape
    slots = torch.arange(length, device=batch.input_ids.device)
    hidden = (slots > slots[:, None]).repeat(rows, 1, 1)
    if target.mask_documents:
        if target.eod_id is None:
            documents = batch.document_index
        else:  # as in GPTDataset, a document ends with each token that has this id
            is_end = (batch.input_ids == target.eod_id).long()
            documents = is_end.cumsum(1) - is_end
        hidden |= documents[:, :, None] != documents[:, None, :]
    return hidden[:, None]


def bert_rows(batch: Batch, target: Target) -> Arguments:
    """Returns the rows of pretrain_bert.py. Its `padding_mask` is 1 on tokens."""
    assert batch.attention_mask is not None
    return {
        "text": batch.input_ids,
        "types": torch.zeros_like(batch.input_ids),
        "labels": batch.labels,
        "loss_mask": batch.loss_mask.long(),
        "padding_mask": batch.attention_mask.long(),
        "is_random": batch.input_ids.new_zeros(len(batch.rows)),
    }


def mimo_rows(batch: Batch, target: Target) -> Arguments:
    """Returns the rows of examples/mimo/train.py, which are the arguments of its MimoModel."""
    rows = {name: getattr(batch, name) for name in ("input_ids", "labels", "loss_mask", "position_ids")}
    media = batch.media
    encoder_arguments = {**ENCODER_ARGUMENTS, "seq_lengths": "audios.whisper_encoder.seq_lengths"}
    if target.model_provider in MIMO_KINDS:  # one of the script's own models, whose ids and names are written into it
        media = _media_for_llava(media, keeps_videos_whole=target.model_provider == "video_llava_vlm")
        encoder_arguments["pixel_values"] = "images.clip_encoder.pixel_values"
        for kind, placeholder_id in MIMO_IDS.items():
            if f"{kind}_mask" in media:
                rows["input_ids"] = rows["input_ids"].masked_fill(media[f"{kind}_mask"], placeholder_id)
    encoder_arguments.update(target.encoder_arguments or {})
    rows["modality_inputs"] = modality_inputs(media, encoder_arguments, target.dtype) or {}

    if batch.layout == "thd":
        longest = torch.tensor(batch.max_seqlen, dtype=torch.int32)  # the script broadcasts nothing but tensors
        sums = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
        rows["packing_kwargs"] = dict.fromkeys(sums, batch.cu_seqlens_padded)
        rows["packing_kwargs"].update(max_seqlen_q=longest, max_seqlen_kv=longest)
    return rows


def _media_for_llava(media: dict[str, torch.Tensor], *, keeps_videos_whole: bool) -> dict[str, torch.Tensor]:
    """Returns the media for a model with one encoder for pictures and frames, in the order of their placeholders."""
    media = dict(media)
    if "audio_feature_lengths" in media:
        media["seq_lengths"] = (media["audio_feature_lengths"] + 1) // 2  # Whisper has a stride of 2
    videos = media.pop("pixel_values_videos", None)
    if videos is None or not len(videos):
        return media
    frames = videos if keeps_videos_whole else videos.flatten(0, -4)
    pictures = media.get("pixel_values", frames[:0])
    if not len(pictures):
        media["pixel_values"] = frames
        return media

    count = len(pictures) + len(frames)
    placeholder_is_video = media["video_mask"][media["image_mask"] | media["video_mask"]]
    is_frame = placeholder_is_video[:: len(placeholder_is_video) // count]  # all have as many placeholders
    merged = frames.new_empty(len(is_frame), *frames.shape[1:])
    merged[is_frame] = frames
    merged[~is_frame] = pictures
    media["pixel_values"] = merged
    return media


def llava_rows(batch: Batch, target: Target) -> Arguments:
    """Returns the rows of pretrain_vlm.py, whose model takes one id for a picture and makes room for it itself."""
    from megatron.core.models.multimodal.llava_model import DEFAULT_IMAGE_TOKEN_INDEX

    count = len(batch.rows)
    pictures = batch.media["pixel_values"]
    placeholder_numbers = batch.media["image_token_index"].view(count, -1)
    is_placeholder = placeholder_numbers >= 0
    per_picture = (is_placeholder.sum() // max(1, len(pictures))).clamp(min=1)
    is_dropped = is_placeholder & ((placeholder_numbers + 1) % per_picture > 0)  # a picture's last one has the label
    kept_first = is_dropped.byte().argsort(dim=1, stable=True)

    def without_dropped(values: torch.Tensor, padding: int) -> torch.Tensor:
        kept = values.view(count, -1).masked_fill(is_dropped, padding).gather(1, kept_first)
        return torch.nn.functional.pad(kept, (0, 1), value=padding)  # the script counts on a picture beside the text

    ids = batch.input_ids.view(count, -1).masked_fill(is_placeholder, DEFAULT_IMAGE_TOKEN_INDEX)
    tokens = without_dropped(ids, 0)
    return {
        "tokens": tokens,
        "labels": without_dropped(batch.labels, NO_LABEL),
        "loss_mask": without_dropped(batch.loss_mask, 0),
        "position_ids": torch.arange(tokens.shape[1], device=tokens.device).repeat(count, 1),
        "image": pictures,
    }
