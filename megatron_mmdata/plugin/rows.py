"""Chooses what a job's script reads in the place of a Batch."""

from collections.abc import Callable
from typing import Any

from ..batch.batch import Batch
from ..models.inputs import Arguments, Target
from ..models.styles import STYLES
from ..recipe.recipe import Recipe
from .job import Job
from .padding import PADDING_KEY, needs_padding_mask, padding_of

Convert = Callable[[Batch], Any]
"""A Convert makes what a script reads. It is pickled with a dataset."""


class ScriptRows:
    """Turns a Batch of whole rows into the rows of one of Megatron's own scripts."""

    def __init__(self, style: str, job: Job, recipe: Recipe) -> None:
        to_rows = STYLES[style].for_script
        assert to_rows is not None
        self._to_rows = to_rows
        self._adds_padding = needs_padding_mask(job, recipe, style)
        self._target = Target(
            dtype=job.params_dtype,
            encoder_arguments={"pixel_values": job.mmdata_image_input} if job.mmdata_image_input else None,
            model_provider=job.model_provider,
            square_mask=job.create_attention_mask_in_dataloader,
            mask_documents=job.reset_attention_mask,
            eod_id=recipe.eod_id,
        )

    def __call__(self, batch: Batch) -> Arguments:
        rows = self._to_rows(batch, self._target)
        if self._adds_padding:
            rows[PADDING_KEY] = padding_of(batch)
        return rows
