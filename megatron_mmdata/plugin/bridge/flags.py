"""Reads a Bridge configuration as Megatron's flags, and lets messages name its settings as the user writes them."""

from argparse import Namespace
from dataclasses import fields
from typing import Any

from ..job import Job, Wording

Config = Any
"""Bridge's ConfigContainer or one of its sections, which have no type information."""

SECTIONS = ("train", "validation", "checkpoint", "logger", "model", "ddp", "dist")
OURS = ("align", "media_cost", "allow_changed_stream", "mean_loss")


class ConfigWording(Wording):
    """Names a setting by its section of the configuration, as in `model.seq_length=4096`."""

    noun = "settings"
    verb = "Set"
    own_script = ""

    def __init__(self, config: Config) -> None:
        self._sections = dict.fromkeys(shape_of(config), "model")
        for section in reversed(SECTIONS):
            self._sections.update(dict.fromkeys(dir(getattr(config, section)), section))

    def setting(self, name: str, value: object = None) -> str:
        if name == "mmdata_no_balance":
            return "`dataset.balance=False`"
        if name.startswith("mmdata_") or name == "dataloader_type":
            dotted = f"dataset.{name.removeprefix('mmdata_')}"
        elif name in self._sections:
            dotted = f"{self._sections[name]}.{name}"
        else:
            return super().setting(name, value)
        return f"`{dotted}`" if value is None else f"`{dotted}={value}`"

    def vocabulary(self, size: int) -> str:
        return f"`model.vocab_size={size}`"


def transformer_of(config: Config) -> Config:
    return getattr(config.model, "transformer", config.model)


def shape_of(config: Config) -> dict[str, Any]:
    return vars(config.model) | vars(transformer_of(config))


def has_scheduler(config: Config) -> bool:
    """Returns whether Megatron's packing scheduler takes each step's documents, and packs them itself."""
    model = shape_of(config)
    return bool(model.get("sequence_packing_scheduler") or model.get("dynamic_context_parallel"))


def flags_of(config: Config) -> Namespace:
    """Returns the configuration under the names of Megatron's flags, nearly all of which Bridge has kept."""
    model = shape_of(config)
    settings: dict[str, object] = {}
    for section in reversed(SECTIONS):  # where two sections have a name, the earlier one counts
        settings.update(model if section == "model" else vars(getattr(config, section)))
    flags = {each.name: settings.get(each.name) for each in fields(Job)}
    for name in ("recipe", *OURS):
        flags[f"mmdata_{name}"] = getattr(config.dataset, name)
    flags.update(
        mmdata_style="bridge",
        mmdata_wording=ConfigWording(config),
        mmdata_no_balance=not config.dataset.balance,
        num_experts=model.get("num_moe_experts"),
        padded_vocab_size=model.get("vocab_size"),
    )
    # Bridge resumes from a non-persistent checkpoint even if it has no folder to load from.
    flags["load"] = config.checkpoint.load or config.checkpoint.save or config.checkpoint.non_persistent_global_ckpt_dir
    if model.get("ernie_per_row_loss"):  # the model asks for a mean of its own
        flags["mmdata_mean_loss"] = True
    if _has_frozen_encoders(model):  # no rank waits for their gradients
        flags.update(overlap_grad_reduce=False, use_megatron_fsdp=False, use_torch_fsdp2=False)
    return Namespace(**flags)


def _has_frozen_encoders(model: dict[str, Any]) -> bool:
    """Returns whether the model has encoders of media, and trains none of them nor of their projections."""
    prefixes = ("freeze_vision_", "freeze_audio_", *(["freeze_sound_"] if model.get("has_sound") else []))
    frozen = [value for name, value in model.items() if name.startswith(prefixes)]
    return bool(frozen) and all(frozen)
