"""What Megatron-LM's vision-language scripts can take. Their models are written into them."""

from collections.abc import Iterator
from typing import Any

from ..errors import RecipeError
from ..models.scripts import MIMO_IDS, MIMO_KINDS
from ..stream.stream import Stream
from .job import Job


def check_media(job: Job, style: str, stream: Stream) -> None:
    if style == "llava" or (style == "mimo" and job.model_provider in MIMO_KINDS):
        faults = list((_llava if style == "llava" else _mimo)(job, stream))
        if faults:
            raise RecipeError(f"{job.script} cannot train on this recipe:\n  " + "\n  ".join(faults))


def _fixed_size(modality: Any) -> tuple[int, int] | None:
    buckets: Any = () if modality.processing else modality.geometry.buckets
    return buckets[0].size if len(buckets) == 1 else None


def _mimo(job: Job, stream: Stream) -> Iterator[str]:
    kinds, vocabulary = {each.name: each for each in stream.modalities}, stream.tokenizer.vocabulary
    for name, modality in kinds.items():
        if name not in MIMO_KINDS[job.model_provider or ""]:
            yield f"`--model-provider {job.model_provider}` has no encoder for {name}. Change it, or remove `{name}`."
        elif modality.processing or (name != "audio" and not _fixed_size(modality)):
            yield f"Its encoders take one size. Give `{name}` keys of its own, in place of buckets or that processor."
        is_free = MIMO_IDS[name] >= vocabulary.size or MIMO_IDS[name] in vocabulary.special_ids
        if not is_free and modality.token_id != MIMO_IDS[name]:
            yield f"It takes the id {MIMO_IDS[name]} for {name}, and `tokenizer` has that for text. Use its model's."
    if "image" in kinds and (video := stream.recipe.video) and (video.has_size() or video.tokens):
        yield "It has one encoder for pictures and frames. Remove `video.size` and `video.tokens`."
    if "audio" in kinds and stream.recipe.audio and stream.recipe.audio.pool != 1:
        yield "Its Whisper pools nothing. Remove `audio.pool`."


def _llava(job: Job, stream: Stream) -> Iterator[str]:
    images: Any = stream.modalities[0] if [each.name for each in stream.modalities] == ["image"] else None
    if not images or _fixed_size(images) != (job.img_h, job.img_w):
        yield f"It takes pictures alone, of `--img-h` by `--img-w`. Write `image.size: [{job.img_h}, {job.img_w}]`."
        return
    summaries = [shard.summary for shards in stream.shards.values() for shard in shards.known()]
    if any(each.media < each.documents for each in summaries):
        yield "It cannot broadcast a micro-batch with no picture, and some documents have none. Leave those out."
    if any(each.media > each.documents + each.breaks for each in summaries):
        embeddings = (job.img_h // job.patch_dim) * (job.img_w // job.patch_dim) + (not job.disable_vision_class_token)
        if images.geometry.buckets[0].tokens < embeddings:
            yield f"It would cut the text after several pictures. Write `image.tokens: {embeddings}`, as its model has."
        if job.context_parallel_size > 1 or job.sequence_parallel:
            yield "Under cp or sequence parallelism it takes one picture a row, and some documents have more."
