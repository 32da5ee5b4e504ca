"""The validation sets of `--multiple-validation-sets`."""

import logging
from collections.abc import Callable

from ..errors import DataError
from ..recipe.recipe import Recipe
from ..runtime import process
from ..sources.discover import NoFiles
from ..stream.sources import validation_sets
from ..stream.stream import Stream
from ..stream.subsets import EmptySplit
from .job import Job

log = logging.getLogger("megatron_mmdata")


def set_names(job: Job, recipe: Recipe) -> list[str]:
    """Of sources or groups. `--validation-set-names` chooses them if it names such, and otherwise labels them."""
    known, given = {each.name for source in recipe.sources for each in source.lineage()}, job.validation_set_names
    return list(given) if given and known.issuperset(given) else validation_sets(recipe)


def open_sets(job: Job, recipe: Recipe, open_set: Callable[[str], Stream]) -> list[Stream]:
    streams, lacking = [], dict[str, DataError]()
    for name in set_names(job, recipe):
        try:
            streams.append(open_set(name))
        except (EmptySplit, NoFiles) as error:
            members = [source for source in recipe.sources if name in dict(source.lineage())]
            if job.validation_set_names or (isinstance(error, NoFiles) and not all(map(recipe.retires, members))):
                raise
            lacking[name] = error
    if not streams:
        raise next(iter(lacking.values()))
    if process.rank() == 0:
        for name, cause in lacking.items():
            log.warning("megatron-mmdata: %r gets no validation loss. %s", name, cause)
        labels = job.validation_set_names or range(len(streams))
        listing = ", ".join(f"validation-{label} is {each.source}" for label, each in zip(labels, streams, strict=True))
        print(f"megatron-mmdata: {listing}", flush=True)
    return streams
