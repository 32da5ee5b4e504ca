"""Batches under the keys of Megatron's own scripts, which slice for cp themselves."""

from collections.abc import Callable
from typing import Any

import torch

from ..adapters.mimo import NAMES, modality_inputs
from ..batch.batch import Batch
from ..batch.fields import NO_LABEL
from ..config.recipe import Recipe
from .job import Job
from .padding import PADDING_KEY, needs_padding_mask, padding_of
from .vision_scripts import MIMO_IDS, MIMO_KINDS

Rows = dict[str, Any]
Convert = Callable[[Batch], Any]
"""Makes what a script reads."""


class StockRows:
    """Turns a Batch of whole rows into tensors with one entry for each row, as a DataLoader stacks them."""

    def __init__(self, style: str, job: Job, recipe: Recipe) -> None:
        self._convert: Convert = getattr(self, f"_{style}")
        self._model = job.model_provider if job.model_provider in MIMO_KINDS else None
        usual = "images.clip_encoder.pixel_values" if self._model else NAMES["pixel_values"]
        self._names = NAMES | {"pixel_values": job.mmdata_image_input or usual}
        self._names |= {"seq_lengths": "audios.whisper_encoder.seq_lengths"}
        self._square_mask = job.create_attention_mask_in_dataloader
        self._mask_documents = job.reset_attention_mask
        self._eod_id = recipe.eod_id
        self._dtype, self._has_experts = job.params_dtype, bool(job.num_experts)
        self._adds_padding = needs_padding_mask(job, recipe, style)

    def __call__(self, batch: Batch) -> Any:
        rows = self._convert(batch)
        if self._adds_padding:
            rows[PADDING_KEY] = padding_of(batch)
        return rows

    def _gpt(self, batch: Batch) -> Rows:
        count = len(batch.rows)
        rows = {
            "tokens": batch.input_ids.view(count, -1),
            "labels": batch.labels.view(count, -1),
            "loss_mask": batch.loss_mask.view(count, -1),
            "position_ids": batch.position_ids.view(count, -1),
        }
        if batch.layout == "thd":
            # Physical boundaries alone: the scripts merge two differing sums wrongly, and causal attention
            # never reaches a document's padding anyway.
            rows["cu_seqlens"], rows["max_seqlen"] = _boundaries_by_row(batch.cu_seqlens_padded, *rows["tokens"].shape)
        elif self._square_mask:
            rows["attention_mask"] = self._hidden(batch)
        return rows

    def _hidden(self, batch: Batch) -> torch.Tensor:
        """Returns the mask of [rows, 1, query, key], which is true where attention is forbidden."""
        rows, length = batch.input_ids.shape
        slots = torch.arange(length, device=batch.input_ids.device)
        hidden = (slots > slots[:, None]).repeat(rows, 1, 1)
        if self._mask_documents:
            if self._eod_id is None:
                documents = batch.document_index
            else:  # as in GPTDataset, a document ends with each token that has this id
                is_end = (batch.input_ids == self._eod_id).long()
                documents = is_end.cumsum(1) - is_end
            hidden |= documents[:, :, None] != documents[:, None, :]
        return hidden[:, None]

    def _mimo(self, batch: Batch) -> Rows:
        rows = {name: getattr(batch, name) for name in ("input_ids", "labels", "loss_mask", "position_ids")}
        media = self._for_llava(batch.media) if self._model else batch.media
        for kind, token in MIMO_IDS.items() if self._model else ():
            if f"{kind}_mask" in media:
                rows["input_ids"] = rows["input_ids"].masked_fill(media[f"{kind}_mask"], token)
        rows["modality_inputs"] = modality_inputs(media, self._names, self._dtype) or {}
        if batch.layout == "thd":  # the script broadcasts nothing but tensors
            starts, longest = batch.cu_seqlens_padded, torch.tensor(batch.max_seqlen, dtype=torch.int32)
            names = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
            rows["packing_kwargs"] = dict.fromkeys(names, starts) | {"max_seqlen_q": longest, "max_seqlen_kv": longest}
        return rows

    def _for_llava(self, media: Rows) -> Rows:
        """One encoder takes pictures and frames, in the order of their placeholders."""
        media = dict(media)
        if "audio_feature_lengths" in media:
            media["seq_lengths"] = (media["audio_feature_lengths"] + 1) // 2  # Whisper has a stride of 2
        if (videos := media.pop("pixel_values_videos", None)) is None:
            return media
        frames = videos if self._model == "video_llava_vlm" else videos.flatten(0, -4)
        if len(pictures := media.get("pixel_values", ())) and len(frames):
            is_video = media["video_mask"][media["image_mask"] | media["video_mask"]]
            is_frame = is_video[:: len(is_video) // (len(pictures) + len(frames))]
            both = frames.new_empty(len(is_frame), *frames.shape[1:])
            both[is_frame], both[~is_frame] = frames, media["pixel_values"]
            frames = both
        return media | {"pixel_values": frames} if len(frames) else media

    def _llava(self, batch: Batch) -> Rows:
        """LLaVAModel takes one id for each picture, and makes room for its embeddings itself."""
        from megatron.core.models.multimodal.llava_model import DEFAULT_IMAGE_TOKEN_INDEX

        count, pictures = len(batch.rows), batch.media["pixel_values"]
        numbers = batch.media["image_token_index"].view(count, -1)
        each = (numbers >= 0).sum() // max(1, len(pictures))
        is_spare = (numbers >= 0) & ((numbers + 1) % each.clamp(min=1) > 0)  # the last has the label
        order = is_spare.byte().argsort(dim=1, stable=True)

        def joined(values: torch.Tensor, padding: int) -> torch.Tensor:
            kept = values.view(count, -1).masked_fill(is_spare, padding).gather(1, order)
            return torch.nn.functional.pad(
                kept, (0, 1), value=padding
            )  # the script counts on a picture beside the text

        tokens = joined(batch.input_ids.view(count, -1).masked_fill(numbers >= 0, DEFAULT_IMAGE_TOKEN_INDEX), 0)
        return {
            "tokens": tokens,
            "labels": joined(batch.labels, NO_LABEL),
            "loss_mask": joined(batch.loss_mask, 0),
            "position_ids": torch.arange(tokens.shape[1], device=tokens.device).repeat(count, 1),
            "image": pictures,
        }

    def _bert(self, batch: Batch) -> Rows:
        assert batch.attention_mask is not None
        return {
            "text": batch.input_ids,
            "types": torch.zeros_like(batch.input_ids),
            "labels": batch.labels,
            "loss_mask": batch.loss_mask.long(),
            "padding_mask": batch.attention_mask.long(),
            "is_random": batch.input_ids.new_zeros(len(batch.rows)),
        }


def _boundaries_by_row(starts: torch.Tensor, rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, length + 1], from 0 to `length` and filled up with it; and each row's longest segment."""
    row_starts = torch.arange(0, rows * length, length, dtype=torch.int32, device=starts.device)[:, None]
    most = min(len(starts) - rows, length) + 1
    which = torch.searchsorted(starts, row_starts) + torch.arange(most, device=starts.device)
    used = (starts[which.clamp_(max=len(starts) - 1)] - row_starts).clamp_(max=length)
    return torch.nn.functional.pad(used, (0, length + 1 - most), value=length), used.diff().amax(1)
