"""A Bridge configuration as Megatron's flags, and our messages about flags in the configuration's words."""

import contextlib
import logging
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from ...errors import MMDataError
from ..checks import OWN_SCRIPT
from ..job import Job

log = logging.getLogger("megatron_mmdata")

SECTIONS = ("train", "validation", "checkpoint", "logger", "model", "ddp", "dist")
OURS = ("align", "media_cost", "allow_changed_stream", "mean_loss")
OTHER_NAMES = {"mmdata_no_balance": "dataset.balance=False", "dataloader_type": "dataset.dataloader_type"}


def transformer_of(config: Any) -> Any:
    return getattr(config.model, "transformer", config.model)


def shape_of(config: Any) -> dict[str, Any]:
    return vars(config.model) | vars(transformer_of(config))


def has_scheduler(config: Any) -> bool:
    """Returns whether Megatron's packing scheduler takes each step's documents, and packs them itself."""
    model = shape_of(config)
    return bool(model.get("sequence_packing_scheduler") or model.get("dynamic_context_parallel"))


def flags_of(config: Any) -> Namespace:
    """Returns the configuration under the names of Megatron's flags, nearly all of which Bridge has kept."""
    model, dataset = shape_of(config), config.dataset
    sections = [model if name == "model" else vars(getattr(config, name)) for name in SECTIONS]
    flags = {each.name: next((s[each.name] for s in sections if each.name in s), None) for each in fields(Job)}
    flags |= {f"mmdata_{name}": getattr(dataset, name) for name in ("recipe", *OURS)}
    flags |= {"mmdata_style": "bridge", "mmdata_no_balance": not dataset.balance}
    flags |= {"num_experts": model.get("num_moe_experts"), "padded_vocab_size": model.get("vocab_size")}
    # Bridge resumes from a non-persistent checkpoint even if it has no folder to load from.
    flags["load"] = config.checkpoint.load or config.checkpoint.save or config.checkpoint.non_persistent_global_ckpt_dir
    if model.get("ernie_per_row_loss"):  # the model asks for a mean of its own
        flags["mmdata_mean_loss"] = True
    if model.get("freeze_vision_model") and model.get("freeze_vision_projection"):  # no rank waits for their gradients
        flags |= dict.fromkeys(("overlap_grad_reduce", "use_megatron_fsdp", "use_torch_fsdp2"), False)
    return Namespace(**flags)


def reworded(message: str, config: Any) -> str:
    def setting(flag: re.Match[str]) -> str:
        name, value = flag[1].replace("-", "_"), f"={flag[2]}" if flag[2] else ""
        if name in OTHER_NAMES or name.startswith("mmdata_"):
            return f"`{OTHER_NAMES.get(name) or name.replace('mmdata_', 'dataset.')}{value}`"
        section = next((each for each in SECTIONS if hasattr(getattr(config, each), name)), None)
        return f"`{section}.{name}{value}`" if section else flag[0]

    message = message.replace("pass `--enable-msc`", "call Megatron's `MultiStorageClientFeature.enable()`")
    message = re.sub(r"`--tokenizer-type NullTokenizer --vocab-size (\d+)`", r"`model.vocab_size=\1`", message)
    message = re.sub(r"`--([a-z0-9-]+)(?: ([^ `]+))?`", setting, message.replace(f" {OWN_SCRIPT}", ""))
    message = re.sub(r"\b([Pp])ass (?=`\w+\.)", lambda verb: "Set " if verb[1] == "P" else "set ", message)
    return message.replace("hese flags", "hese settings")


@contextlib.contextmanager
def in_its_words(config: Any) -> Iterator[None]:
    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = reworded(record.getMessage(), config), ()
        return True

    log.addFilter(reword)
    try:
        yield
    except MMDataError as error:
        error.args = (reworded(str(error), config),)
        raise
    finally:
        log.removeFilter(reword)
