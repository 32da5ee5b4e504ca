"""Keeps Transformers' Gemma right on packed rows.

A picture's tokens attend to each other in both directions. In packed rows, Transformers 5.27 looks a slot up by its
position in its document, so in sliding layers each document gets the first one's pictures, and text sees its future.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ..compat import Patch, wrap_if_imported


def prepare_gemma() -> None:
    """Corrects the masks of the Gemma families that have been imported. A mask that was right stays the same."""
    wrap_if_imported(Patch.GEMMA_PACKED_PICTURES, _mask_by_slots)


def _mask_by_slots(create_causal_mask: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    from transformers import masking_utils as masks

    given = call.arguments
    has_fault = hasattr(masks, "remap_positions_for_packed_sequence")
    is_whole = all(given.get(name) is None for name in ("attention_mask", "cache", "past_key_values"))
    positions = given.get("position_ids")
    if has_fault and is_whole and given.get("or_mask_function") and positions is not None:
        documents = masks.find_packed_sequence_indices(positions.expand(len(given["inputs_embeds"]), -1))
        if documents is not None:
            limits = filter(None, [given.get("and_mask_function"), masks.packed_sequence_mask_function(documents)])
            given["position_ids"] = None
            given["and_mask_function"] = masks.and_masks(*limits)
    return create_causal_mask(*call.args, **call.kwargs)
