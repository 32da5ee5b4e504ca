"""Pretrains a GPT on a causal recipe, packed or padded."""

from functools import partial
from typing import Any

from common import language_model, pretrain, token_loss

import megatron_mmdata as mm


def forward_step(data_iterator: Any, model: Any) -> tuple[Any, Any]:
    inputs, loss_inputs = mm.get_batch(data_iterator)
    return model(**inputs), partial(token_loss, loss_inputs["loss_mask"])


if __name__ == "__main__":
    pretrain(partial(language_model, causal=True), forward_step)
