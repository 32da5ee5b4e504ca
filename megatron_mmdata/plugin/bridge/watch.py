"""Follows each micro-batch from the forward step into the model, with torch's module hooks.

A list of steps cannot speak for a step of the user's own, nor for a model that drops what its step gave it. So the
first micro-batches are checked where it matters, at the attention layers. MoE layers get the padding mask that a step
or a model has dropped.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_q_cu_seqlens
from megatron.bridge.training.utils.pg_utils import get_pg_collection
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.utils import get_model_config
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from ...batch.batch import cp_slots
from ...errors import RecipeError
from ...models.inputs import Arguments
from ...models.padding import UnmaskedPadding
from ..rows import Tap
from .model import unwrapped
from .rows import MicroBatch
from .steps import PADDED_ROWS, ForwardStep

MIXERS = ("self_attention", "mixer", "mamba_mixer")
"""The names under which a decoder layer holds the part that mixes tokens."""
CHECKED_MICRO_BATCHES = 4
"""The check waits for the device, so it ends after so many. A packed micro-batch of one document does not count."""
TRUST_STEP = "If your step sees to that in another way, set `dataset.trust_step=True`."


class WatchedStep:
    """Stands in for the forward step. `call` is that step, with Bridge's state bound to it if it takes one."""

    def __init__(self, call: Callable[..., Any], step: ForwardStep, *, packed: bool, scheduled: bool) -> None:
        self._call = call
        self._scheduled = scheduled
        self._watch_of = functools.cache(functools.partial(_ChunkWatch, step=step, packed=packed))

    def __call__(self, data_iterator: Any, model: Module, *more: object, **options: object) -> object:
        watch = self._watch_of(model)
        watch.begin_micro_batch()
        if data_iterator is not None and not self._scheduled:  # a scheduler packs and slices in its own way
            data_iterator = Tap(data_iterator, watch.note_micro_batch)
        return self._call(data_iterator, model, *more, **options)

    @staticmethod
    def reads_batch_on_skip(config: object, groups: object) -> bool:
        """Tells Bridge to pass over the rows of `iterations_to_skip` on every pipeline stage, since all read them."""
        return True


class _ChunkWatch:
    """Holds the hooks on one model chunk, and what they need to know of the chunk's current micro-batch."""

    def __init__(self, chunk: Module, step: ForwardStep, packed: bool) -> None:
        self._chunk = chunk
        self._step = step
        self._packed = packed
        self._config = get_model_config(chunk)
        self._slots: int | None = None
        self._boundaries: torch.Tensor | None = None
        self._padding_mask: torch.Tensor | None = None
        self._supplied_mask: torch.Tensor | None = None
        self._unmasked_padding = UnmaskedPadding()
        self._checks: dict[Module, RemovableHandle] = {}
        self._checks_left = CHECKED_MICRO_BATCHES

        models = [module for module in chunk.modules() if _is_decoder_model(module)]
        if packed and not models:
            raise RecipeError(
                "The model holds none of Megatron's language models, so nothing shows that it keeps packed documents "
                f"apart. Use {PADDED_ROWS}. {TRUST_STEP}"
            )
        self._mixers = [mixer for model in models for mixer in _mixers_of(model)]
        if packed:
            self._check_attention_can_pack()
        if self._config.num_moe_experts:
            for model in models:
                self._hook_padding_mask(model)

    def _check_attention_can_pack(self) -> None:
        """Refuses the layers that cannot use the boundaries, even if they get them. Gemma 4 has both kinds."""
        text_config = getattr(self._config, "text_config", None)
        if getattr(text_config, "use_bidirectional_attention", None) == "vision":
            cause = "lets the tokens of a picture see each other through one mask for the whole row"
        elif any(isinstance(getattr(mixer, "core_attention", None), DotProductAttention) for mixer in self._mixers):
            cause = "uses Megatron's own attention, and not Transformer Engine's"
        else:
            return
        name = type(unwrapped(self._chunk)).__name__
        raise RecipeError(f"{name} {cause}, so it cannot keep packed documents apart. Use {PADDED_ROWS}. {TRUST_STEP}")

    def begin_micro_batch(self) -> None:
        self._slots = self._boundaries = self._padding_mask = None
        for handle in self._checks.values():  # of layers that the last micro-batch did not call
            handle.remove()
        self._checks.clear()
        if self._checks_left > 0:
            for mixer in self._mixers:
                self._checks[mixer] = mixer.register_forward_pre_hook(self._check_mixer, with_kwargs=True)
            self._checks_left -= 1

    def note_micro_batch(self, rows: MicroBatch) -> None:
        self._slots = rows["position_ids"].shape[-2:].numel()
        self._boundaries = rows.get("cu_seqlens_q")
        self._padding_mask = rows.get("padding_mask")
        if self._checks and self._boundaries is not None and len(self._boundaries) == 2:
            self._checks_left += 1

    def _check_mixer(self, mixer: Module, positional: tuple[object, ...], named: Arguments) -> None:
        # Each hook runs once, since a recomputation may later call the layer for an earlier micro-batch.
        self._checks.pop(mixer).remove()
        inputs = [*positional, *named.values()]
        if self._packed:
            params = next((value for value in inputs if isinstance(value, PackedSeqParams)), None)
            if not self._has_our_boundaries(params):
                raise RecipeError(
                    f"Under {self._step_and_model()}, {type(mixer).__name__} does not get the boundaries of the packed "
                    f"rows, so documents would attend to each other. Use {PADDED_ROWS}, or give the model "
                    f"`packed_seq_params` as `gpt_step.forward_step` does. {TRUST_STEP}"
                )
        hidden_states = named.get("hidden_states", inputs[0])
        if self._is_not_sliced(hidden_states):
            raise RecipeError(
                f"Under {self._step_and_model()}, nothing cuts the rows for context parallelism, so every cp rank "
                f"would train on all tokens at wrong positions. Set `model.context_parallel_size=1`. {TRUST_STEP}"
            )

    def _has_our_boundaries(self, params: PackedSeqParams | None) -> bool:
        if self._boundaries is None:
            return params is not None
        if len(self._boundaries) == 2:  # one document needs none, and Nemotron-Omni drops them
            return True
        if params is None:
            return False
        _, theirs = get_packed_seq_q_cu_seqlens(params)
        # The end is left out, because a step may add padding there or cut it off.
        return theirs is not None and set(self._boundaries[:-1].tolist()) <= set(theirs.flatten().tolist())

    def _is_not_sliced(self, hidden_states: torch.Tensor) -> bool:
        groups = get_pg_collection(self._chunk)
        if groups.cp.size() == 1 or self._slots is None or (self._step.takes and self._step.takes.slices_for_cp):
            return False
        shares = groups.tp.size() if self._config.sequence_parallel else 1
        return bool(hidden_states.shape[:2].numel() * shares == self._slots)

    def _step_and_model(self) -> str:
        return f"`{self._step.name}` with {type(unwrapped(self._chunk)).__name__}"

    def _hook_padding_mask(self, model: LanguageModule) -> None:
        model.decoder.register_forward_pre_hook(self._give_decoder_the_mask, with_kwargs=True)
        if getattr(model, "mtp", None) is not None:
            model.mtp.register_forward_pre_hook(self._give_mtp_the_mask, with_kwargs=True)

    def _give_decoder_the_mask(self, decoder: Any, positional: tuple[object, ...], named: Arguments) -> object:
        self._supplied_mask = None
        if self._padding_mask is None or named.get("padding_mask") is not None:
            return None
        hidden_states = named.get("hidden_states") if decoder.pre_process else decoder.input_tensor
        mask = self._local_share(self._padding_mask)
        has_our_layout = (named.get("packed_seq_params") is not None) == self._packed
        fits = isinstance(hidden_states, torch.Tensor) and hidden_states.shape[:2] == mask.shape[::-1]
        # Bridge's own steps refuse a mask under these graphs, which may hold the router.
        has_graphs = self._config.cuda_graph_impl == "transformer_engine"
        if "padding_mask" not in named or not has_our_layout or not fits or has_graphs:
            cause = f"Under {self._step_and_model()}, no padding mask can be given"
            self._unmasked_padding.count(self._padding_mask, cause)
            return None
        self._supplied_mask = mask
        return positional, named | {"padding_mask": mask}

    def _give_mtp_the_mask(self, mtp: Module, positional: tuple[object, ...], named: Arguments) -> object:
        if self._supplied_mask is None or "padding_mask" not in named:
            return None
        return positional, named | {"padding_mask": self._supplied_mask}

    def _local_share(self, mask: torch.Tensor) -> torch.Tensor:
        """Cuts a mask of [rows, slots] as the hidden states are cut, for context and then for sequence parallelism."""
        groups = get_pg_collection(self._chunk)
        mask = mask.cuda(non_blocking=True)
        cp_rank, cp_size = groups.cp.rank(), groups.cp.size()
        if cp_size > 1 and self._config.attention_cp_layout == "contiguous":
            mask = mask.chunk(cp_size, 1)[cp_rank]
        elif cp_size > 1:
            boundaries = None if self._boundaries is None else self._boundaries.to(mask.device)
            mask = mask.index_select(1, cp_slots(boundaries, mask.shape[1], cp_rank, cp_size, mask.device))
        if self._config.sequence_parallel:
            mask = mask.chunk(groups.tp.size(), 1)[groups.tp.rank()]
        return mask.contiguous()


def _is_decoder_model(module: Module) -> bool:
    return isinstance(module, LanguageModule) and hasattr(module, "decoder")


def _mixers_of(model: LanguageModule) -> Iterator[Module]:
    for name, module in model.decoder.named_modules():
        if name.rpartition(".")[2] in MIXERS and not isinstance(module, IdentityOp):
            yield module
