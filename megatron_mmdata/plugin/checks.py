"""Refuses the flags that would hang or train wrongly on a recipe's rows.

Every rank has the same flags, so every rank refuses, and none is left waiting for the others.
"""

import logging
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import torch

from ..compat import trainer_tokenizer
from ..errors import RecipeError
from ..index.shard import Shard
from ..media.base import Modality
from ..models.scripts import MIMO_IDS, MIMO_KINDS
from ..recipe.recipe import Recipe
from ..recipe.topology import Topology
from ..runtime import process
from ..stream.sources import validation_sets
from ..stream.splits import sources_in
from ..stream.stream import Stream
from ..tokenize.base import Tokenizer
from . import schedulers
from .flags import contradicted_flags, ignored_flags, refused_flags
from .job import Job, Wording

log = logging.getLogger("megatron_mmdata")

OWN_SCRIPT = Wording.own_script
GRAPHS_WITHOUT_SEQUENCES = {"mlp", "moe", "moe_router", "moe_preprocess"}
"""The parts of a layer that read no `cu_seqlens`, whose shape changes from one micro-batch to the next."""
TOKENIZER_PROBE = "The 3 quick foxes jumped over 1,024 lazy dogs; ATGGCC, MKTAYIAK."


def shapes_vary_between_stages(job: Job, recipe: Recipe) -> bool:
    """Returns whether a micro-batch has another shape than the [rows, seq_length] that pipeline stages expect."""
    joins_rows = recipe.layout == "thd" and job.largest_micro_batch > 1
    return job.pipeline_model_parallel_size > 1 and (joins_rows or recipe.pad == "tight") and not job.scheduler


def validation_set_names(job: Job, recipe: Recipe) -> list[str]:
    """Returns the sources or groups that are validated apart.

    `--validation-set-names` chooses them if it names such. Otherwise it only labels the recipe's own sets.
    """
    known = {each.name for source in recipe.sources for each in source.lineage()}
    if job.validation_set_names and known.issuperset(job.validation_set_names):
        return list(job.validation_set_names)
    return validation_sets(recipe)


def check_flags(args: Namespace, recipe: Recipe, topology: Topology, *, is_resumed: bool = False) -> None:
    """Raises one error that names all that would hang or train wrongly, and warns once of all that has no effect.

    A resumed run goes on as it began, so it is only warned of a flag that asks for other rows than it has had.
    """
    job = Job.from_args(args)
    style = job.style(recipe)
    faults = list(refused_flags(args))
    doubts = [*ignored_flags(args), *_doubts(args, job, recipe), *schedulers.doubts(job, topology)]
    unmet = [*contradicted_flags(args, recipe), *_unmet_by_the_layout(job, recipe)]
    if is_resumed:
        doubts += unmet
    else:
        faults += unmet
    faults += [*_data_order(job, recipe), *_validation(job, recipe), *_shapes(job, recipe), *_graphs(job, recipe)]
    if job.scheduler:
        faults += schedulers.faults(job, recipe)
    elif style == "batch":
        faults += _own_script(job, recipe)
    elif style != "bridge":  # its forward steps are checked in bridge/steps.py
        faults += _stock_script(job, recipe)
    if faults:
        raise RecipeError(f"These {job.wording.noun} would hang or train wrongly:\n  " + "\n  ".join(faults))
    if process.rank() == 0 and doubts:
        log.warning("megatron-mmdata: check these %s:\n  %s", job.wording.noun, "\n  ".join(doubts))


def _data_order(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.dataloader_type == "cyclic":
        yield "`--dataloader-type cyclic` reshuffles by dp size, so no resume is exact. Use `single` or `external`."
    if job.phase_transition_iterations:
        flag = job.flag("phase_transition_iterations")
        yield f"{flag} would replay the stream at each phase. Use the recipe's `phases`."
    if job.fim_data and not any(source.fim for source in recipe.sources):
        yield "`--fim-data` is given, but no source of the recipe has `fim`. Add it to the sources that it is for."
    if job.train_full_dataset:
        lengths = f"{job.flag('train_iters')} or {job.flag('train_samples')}"
        yield f"{job.flag('train_full_dataset')} needs an end, and the stream has none. Use {lengths}."
    if job.mmdata_align is not None and recipe.align not in ("auto", job.mmdata_align):
        flag = job.flag("mmdata_align")
        yield f"{flag} is {job.mmdata_align}, but the recipe has `align: {recipe.align}`. Remove one."


def _validation(job: Job, recipe: Recipe) -> Iterator[str]:
    verb = job.wording.verb
    full, several = job.flag("full_validation"), job.flag("multiple_validation_sets")
    if (job.eval_iters or job.full_validation) and not sources_in(recipe, "valid"):
        remedy = f"Add one, or {verb.lower()} {job.flag('eval_iters', 0)}."
        yield f"Megatron would evaluate, but the recipe has no valid split. {remedy}"
    if job.multiple_validation_sets and not job.full_validation:
        yield f"Megatron takes {several} only with {full}. {verb} that too."

    labels = job.validation_set_names or ()
    names = validation_set_names(job, recipe)
    labels_the_one_set = job.full_validation and len(labels) == 1
    if labels and not job.has_validation_sets and not labels_the_one_set:
        yield f"{job.flag('validation_set_names')} names separate sets. {verb} {several} and {full}."
    elif labels and job.has_validation_sets and len(labels) != len(names):
        yield (
            f"{job.flag('validation_set_names')} has {len(labels)} names, but the sets are {', '.join(names)}. Give a "
            "label for each, or only names of the recipe's sources and groups."
        )

    has_model_parallelism = job.tensor_model_parallel_size * job.pipeline_model_parallel_size > 1
    reads_one_row = job.full_validation and job.dataloader_type != "external"
    if reads_one_row and has_model_parallelism and job.rows_in_micro_batch("valid") > 1:
        yield f"{full} reads one row, but other ranks expect more. Use {job.flag('dataloader_type', 'external')}."


def _shapes(job: Job, recipe: Recipe) -> Iterator[str]:
    lengths = recipe.seq_lengths.values()
    if job.seq_length not in (None, *lengths) and job.total_seq_length not in lengths:
        listed = " and then ".join(map(str, lengths))
        yield f"{job.flag('seq_length')} is {job.seq_length}, but the recipe has {listed}. Make them equal."
    if shapes_vary_between_stages(job, recipe) and job.variable_seq_lengths is False:
        yield (
            "Pipeline stages expect [rows, seq_length], and these micro-batches have another shape. Use "
            f"{job.flag('micro_batch_size', 1)} with `pad: fixed`, or the runner, which sets "
            "`args.variable_seq_lengths`."
        )
    if job.tp_comm_overlap and recipe.pad == "tight":
        yield f"{job.flag('tp_comm_overlap')} has buffers of one size, and `pad: tight` changes it. Use `pad: fixed`."
    if job.context_parallel_size > 1 and recipe.objective == "mlm" and recipe.layout == "bshd":
        yield (
            "Transformer Engine takes no padding mask under cp, so a bidirectional model would attend to padding. "
            f"Use `layout: thd`, or {job.flag('context_parallel_size', 1)}."
        )


def _graphs(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.cuda_graph_impl == "none":
        return
    graphs = f"CUDA graphs ({job.flag('cuda_graph_impl', job.cuda_graph_impl)})"
    parts = {getattr(part, "name", part) for part in job.cuda_graph_modules}
    if recipe.pad == "tight":
        yield f"{graphs} need one shape, and `pad: tight` changes it. Use `pad: fixed`."
    elif recipe.layout == "thd" and not (parts and parts <= GRAPHS_WITHOUT_SEQUENCES):
        yield (
            f"{graphs} cannot hold the `cu_seqlens` of packed rows. Use `layout: bshd`, or leave attention and "
            f"Mamba out of {job.flag('cuda_graph_modules')}."
        )
    elif job.cuda_graph_impl == "full_iteration" and job.style(recipe) in ("batch", "mimo", "llava"):
        yield f"{graphs} take only a dict of tensors of one shape. Use `local` or `transformer_engine`."


def _own_script(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.mmdata_broadcast and job.dataloader_type != "external":
        yield "`--mmdata-broadcast` needs `--dataloader-type external`. Pass it."
    if job.context_parallel_size > 1 and not recipe.has_media:  # MimoModel slices for itself
        for name in ("attention_cp_layout", "linear_cp_layout"):
            if getattr(job, name) != "zigzag":
                yield f"{job.flag(name)} is {getattr(job, name)}, but batches are sliced in zigzag. Remove it."


def _stock_script(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.pad != "fixed":
        yield f"Megatron's scripts need rows of one length. Use `pad: fixed`. {OWN_SCRIPT}"
    if job.mmdata_broadcast:
        yield f"Megatron's scripts broadcast for themselves. Remove `--mmdata-broadcast`. {OWN_SCRIPT}"
    scripts_that_cannot = {
        "causal": ("pretrain_bert.py",),
        "mlm": ("pretrain_gpt.py", "pretrain_hybrid.py", "pretrain_mamba.py"),
    }
    if job.script in scripts_that_cannot[recipe.objective]:
        yield f"{job.script} cannot train on `objective: {recipe.objective}`. Change the recipe or the script."
    if job.language_model_type or job.script in ("pretrain_t5.py", "pretrain_mimo.py"):
        name = "examples/multimodal/train.py" if job.language_model_type else job.script
        yield f"{name} reads keys that these rows lack. Use examples/mimo/train.py or pretrain_vlm.py. {OWN_SCRIPT}"
        return
    if job.use_packed_sequence is not None and not recipe.has_media:
        yield f"{job.script} needs pictures, and the recipe has no `image` section. Add one."
    checks = {"gpt": _gpt, "bert": _bert, "mimo": _mimo, "llava": _llava}
    if job.style(recipe) in checks:
        yield from checks[job.style(recipe)](job, recipe)


def _gpt(job: Job, recipe: Recipe) -> Iterator[str]:
    if job.overlap_moe_expert_parallel_comm and recipe.layout == "bshd" and recipe.settled_packing != "concat":
        yield (
            "With `--overlap-moe-expert-parallel-comm`, Megatron's script takes no padding mask, so the MoE router's "
            "losses would count padding. Remove it, or use `packing: concat`."
        )
    if recipe.layout == "bshd":
        if given := job.first_given("sft", "dataloader_inter_document_masking"):
            flag = job.flag(given)
            yield f"{flag} expects packed rows, and the recipe has `layout: bshd`. Remove it, or use `layout: thd`."
        return
    if not job.takes_packed_rows:
        ways = "`--sft` with `--no-create-attention-mask-in-dataloader`"
        if job.packing_flag != "sft":
            ways = f"{job.flag(job.packing_flag)}, or {ways}"
        yield f"The rows are packed, and the script must be told. Pass {ways}. {OWN_SCRIPT}"
    elif not job.sft and job.context_parallel_size > 1:
        yield "`--dataloader-inter-document-masking` slices packed rows wrongly under cp. Pass `--sft` in its place."
    if job.sft and job.create_attention_mask_in_dataloader:
        yield "Packed rows have no attention mask. Pass `--no-create-attention-mask-in-dataloader`."
    if job.sft and job.full_validation:
        yield (
            "Under `--sft`, `--full-validation` counts a filler row as a loss of 0. Remove `--full-validation` or, "
            "with no cp, pass `--dataloader-inter-document-masking` in place of `--sft`."
        )
    if job.overlap_moe_expert_parallel_comm:
        yield (
            "With `--overlap-moe-expert-parallel-comm`, Megatron's script drops `cu_seqlens`, so documents would "
            f"attend to each other. Remove it, or use `layout: bshd` and `packing: concat`. {OWN_SCRIPT}"
        )
    if recipe.objective == "mlm" and _has_gaps(job, recipe):
        yield f"These rows cannot tell a bidirectional model of a document's padding. Use `align: 1`. {OWN_SCRIPT}"


def _bert(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.layout != "bshd" or recipe.settled_packing != "none":
        yield f"Megatron's BERT takes one document a row. Use `layout: bshd` and `packing: none`. {OWN_SCRIPT}"
    if job.bert_binary_head:
        yield "The rows are no sentence pairs. Pass `--bert-no-binary-head`."
    if job.full_validation:
        yield "Megatron's BERT script divides by zero on a filler row. Remove `--full-validation`."


def _mimo(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.layout == "bshd" and recipe.settled_packing != "none":
        yield "MIMO's script keeps no documents apart under `layout: bshd`. Use `packing: none`, or `layout: thd`."
    if recipe.objective == "mlm":
        yield "MimoModel passes on no attention mask, so a bidirectional model would see padding. Use `causal`."
    if job.script in ("pretrain_gpt.py", "pretrain_bert.py", "pretrain_hybrid.py", "pretrain_mamba.py"):
        yield f"{job.script} would train on placeholders and never see the media. Use a script for MimoModel."


def _llava(job: Job, recipe: Recipe) -> Iterator[str]:
    if recipe.settled_packing != "none" or recipe.objective != "causal":
        yield f"{job.script} takes one causal document a row. Use `packing: none`. {OWN_SCRIPT}"


def _has_gaps(job: Job, recipe: Recipe) -> bool:
    """Returns whether packed documents are followed by padding of their own."""
    align = job.mmdata_align or recipe.align
    return recipe.layout == "thd" and (job.context_parallel_size > 1 or align not in ("auto", 1))


def _unmet_by_the_layout(job: Job, recipe: Recipe) -> Iterator[str]:
    """Yields a message for each flag of the model that would not do what it says on these rows."""
    if job.reset_attention_mask and recipe.layout == "bshd" and recipe.settled_packing != "none":
        has_mask = job.style(recipe) == "gpt" and job.create_attention_mask_in_dataloader
        if not (has_mask and job.transformer_impl in (None, "local")):  # causal kernels read no mask
            yield (
                "`--reset-attention-mask` would not keep documents apart, since only the local attention reads that "
                "mask. Use packed rows (`layout: thd`, or `--dataloader-inter-document-masking`), or remove it."
            )
    splits_rows = job.sequence_parallel or job.context_parallel_size > 1 or recipe.pad == "tight"
    joins_rows = recipe.layout == "thd" and job.micro_batch_size > 1
    if job.num_experts and "seq_aux_loss" in job.moe_router_load_balancing_type and joins_rows and splits_rows:
        remedy = f"Use {job.flag('micro_batch_size', 1)}."
        yield f"Here `seq_aux_loss` cannot tell a micro-batch's packed rows apart. {remedy}"


def _doubts(args: Namespace, job: Job, recipe: Recipe) -> Iterator[str]:
    """Yields a message for each flag that has no effect, or that may fail on some GPUs."""
    if job.dataloader_type == "external" and getattr(args, "num_workers", 2) not in (2, job.mmdata_workers):
        yield "`--num-workers` has no effect with `--dataloader-type external`. Use `--mmdata-workers`."
    if job.dataloader_type != "external" and job.mmdata_workers not in (None, getattr(args, "num_workers", None)):
        yield "`--mmdata-workers` has an effect only with `--dataloader-type external`. Use `--num-workers`."
    if recipe.objective == "mlm" and _has_gaps(job, recipe) and job.transformer_impl == "transformer_engine":
        before_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0)
        if before_hopper or getattr(job.attention_backend, "name", None) in ("flash", "unfused"):
            yield (
                "Packed MLM rows with padding between documents need cuDNN's attention or flash-attn 3, and so an "
                "H100 or later. If Transformer Engine finds no backend, use `align: 1` and no cp, or `layout: bshd`."
            )


# These checks need the indexed data.


def check_streams(job: Job, recipe: Recipe, streams: Sequence[Stream], model_vocab_size: int | None) -> None:
    """Raises if the model or its script cannot take what these streams hold."""
    sources = {name: shards.examples() for stream in streams for name, shards in stream.shards.items()}
    for name, shards in sources.items():
        _check_loss_inputs(job, job.style(recipe), name, shards)
    for stream in streams:
        size = stream.tokenizer.vocabulary.size
        if model_vocab_size and size > model_vocab_size:
            raise RecipeError(
                f"The recipe has {size} ids, but the model only {model_vocab_size}. Give Megatron the same "
                f"tokenizer, or {job.wording.vocabulary(size)}."
            )
        _check_media(job, job.style(recipe), stream)
    if streams and job.mmdata_recipe and (job.tokenizer_model or job.vocab_file):
        _check_same_tokenizer(job, streams[0].tokenizer)


def _check_same_tokenizer(job: Job, ours: Tokenizer) -> None:
    """Raises if the flags name another tokenizer than the recipe, since the checkpoint would be used with that one."""
    theirs = trainer_tokenizer()
    if theirs is None or not ours.reads_text or job.tokenizer_type in ("SFTTokenizer", "MultimodalTokenizer"):
        return  # those two tokenize only conversations
    special = set(ours.vocabulary.special_ids)
    encoded, _ = ours.encode(pa.array([TOKENIZER_PROBE], pa.large_string()))
    our_ids = encoded.tolist()
    their_ids = theirs.tokenize(TOKENIZER_PROBE)
    if [each for each in our_ids if each not in special] != [each for each in their_ids if each not in special]:
        flag = job.flag("tokenizer_model" if job.tokenizer_model else "vocab_file")
        raise RecipeError(
            f"{flag} gives other ids than the recipe's `tokenizer`, {ours.name!r}, with which the model would be "
            "trained. Name the same tokenizer in both, or remove Megatron's tokenizer flags."
        )


def check_encoder_use(job: Job, shards: Iterable[Shard]) -> None:
    """Refuses the flags under which other ranks would wait for the encoder's gradients on a rank that has no media."""
    name = job.first_given("overlap_grad_reduce", "use_megatron_fsdp", "use_torch_fsdp2")
    if not name or all(shard.summary.media >= shard.summary.documents for shard in shards):
        return
    message = f"Some micro-batches may be text only, and {job.flag(name)} hangs if a rank skips a trained encoder."
    if job.mmdata_style != "batch":
        raise RecipeError(f"{message} Remove it.")
    if process.rank() == 0:
        log.warning("megatron-mmdata: %s Freeze the encoder, run it on a blank picture, or remove the flag.", message)


def _check_loss_inputs(job: Job, style: str, source: str, shards: Sequence[Shard]) -> None:
    """Refuses pairs, weights and `keep` fields where the loss would not use them."""
    has_pairs = any(shard.summary.paired for shard in shards)
    has_kept_fields = any(shard.summary.kept for shard in shards)
    if job.scheduler and (has_pairs or has_kept_fields):
        raise RecipeError(
            f"Source {source!r} has preference pairs or `keep` fields, which {job.flag(job.scheduler)} would part or "
            "drop. Remove the flag: steps are still dealt by cost."
        )
    if style == "batch":
        return
    hint = job.wording.own_script
    if has_pairs:
        raise RecipeError(
            f"Source {source!r} has preference pairs, and Megatron's scripts would train on the rejected answers. "
            f"Write `completion: chosen` to train on the chosen ones alone. {hint}".rstrip()
        )
    if style == "bert" and any(shard.summary.weighted for shard in shards):
        raise RecipeError(
            f"Source {source!r} has `loss_weight`, but Megatron's BERT takes a mask of 0 and 1. Remove the key. {hint}"
        )
    if has_kept_fields and process.rank() == 0:
        log.warning("megatron-mmdata: Megatron's scripts read no `keep` field of source %r. %s", source, hint)


def _check_media(job: Job, style: str, stream: Stream) -> None:
    """Refuses media that do not fit the models which are written into Megatron-LM's vision-language scripts."""
    faults = []
    if style == "llava":
        faults = list(_llava_media(job, stream))
    elif style == "mimo" and job.model_provider in MIMO_KINDS:
        faults = list(_mimo_media(job, stream))
    if faults:
        raise RecipeError(f"{job.script} cannot train on this recipe:\n  " + "\n  ".join(faults))


def _fixed_size(modality: Modality) -> tuple[int, int] | None:
    buckets = modality.buckets
    return buckets[0].size if len(buckets) == 1 else None


def _mimo_media(job: Job, stream: Stream) -> Iterator[str]:
    kinds = {each.name: each for each in stream.modalities}
    vocabulary = stream.tokenizer.vocabulary
    for name, modality in kinds.items():
        if name not in MIMO_KINDS[job.model_provider or ""]:
            yield f"`--model-provider {job.model_provider}` has no encoder for {name}. Change it, or remove `{name}`."
        elif not modality.has_one_shape:
            yield f"Its encoders take one size. Give `{name}` keys of its own, in place of buckets or that processor."
        is_free = MIMO_IDS[name] >= vocabulary.size or MIMO_IDS[name] in vocabulary.special_ids
        if not is_free and modality.token_id != MIMO_IDS[name]:
            yield f"It takes the id {MIMO_IDS[name]} for {name}, and `tokenizer` has that for text. Use its model's."
    video = stream.recipe.video
    if "image" in kinds and video and (video.has_size() or video.tokens):
        yield "It has one encoder for pictures and frames. Remove `video.size` and `video.tokens`."
    if "audio" in kinds and stream.recipe.audio and stream.recipe.audio.pool != 1:
        yield "Its Whisper pools nothing. Remove `audio.pool`."


def _llava_media(job: Job, stream: Stream) -> Iterator[str]:
    images = stream.modalities[0] if [each.name for each in stream.modalities] == ["image"] else None
    if not images or _fixed_size(images) != (job.img_h, job.img_w):
        yield f"It takes pictures alone, of `--img-h` by `--img-w`. Write `image.size: [{job.img_h}, {job.img_w}]`."
        return
    summaries = [shard.summary for shards in stream.shards.values() for shard in shards.examples()]
    if any(each.media < each.documents for each in summaries):
        yield "It cannot broadcast a micro-batch with no picture, and some documents have none. Leave those out."
    if any(each.media > each.documents + each.breaks for each in summaries):
        embeddings = (job.img_h // job.patch_dim) * (job.img_w // job.patch_dim) + (not job.disable_vision_class_token)
        if (images.buckets[0].tokens or 0) < embeddings:
            yield f"It would cut the text after several pictures. Write `image.tokens: {embeddings}`, as its model has."
        if job.context_parallel_size > 1 or job.sequence_parallel:
            yield "Under cp or sequence parallelism it takes one picture a row, and some documents have more."
