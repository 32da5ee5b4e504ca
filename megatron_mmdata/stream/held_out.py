"""Keeps a resumed run's held-out streams apart from its training stream, in a program that opens each by itself.

Only the training Loader is given the state, which may say that the run holds out other documents than a new run would.
So the process remembers the defaults of the run that it has resumed, for the other streams of the same recipe.
"""

import dataclasses
import gc
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from ..errors import RecipeError
from ..recipe.recipe import Recipe
from .defaults import Defaults

KEYS_OF_ONE_STREAM = ("seq_length", "phases", "align")
"""The recipes of one run's streams may differ in these."""


class _Opened(NamedTuple):
    """An _Opened says of which run a held-out stream is, and by what it holds out."""

    run: Hashable
    by: str


_resumed: dict[Hashable, Defaults] = {}
_held_out: "weakref.WeakKeyDictionary[object, _Opened]" = weakref.WeakKeyDictionary()


def resumed_defaults(recipe: Recipe) -> Defaults | None:
    """Returns the defaults of the recipe's run, if this process last started that by resuming it."""
    return _resumed.get(_run_of(recipe)) if _resumed else None


def note_training(recipe: Recipe, saved: Defaults | None) -> None:
    """Notes that a run has started, with the `saved` defaults if it is resumed.

    It raises if a held-out stream is open which has documents that the run trains on.
    """
    run = _run_of(recipe)
    if saved is None:
        _resumed.pop(run, None)
        return
    by = recipe.split.by or saved["recipe"]["split.by"]

    def has_other_split() -> bool:
        return any(opened.run == run and opened.by != by for opened in _held_out.values())

    if has_other_split():
        gc.collect()  # a stream that the program has dropped does not count
    if has_other_split():
        raise RecipeError(
            f"This run holds out its documents by {by}, but a held-out split was opened without knowing that, and has "
            f"documents that are trained on. Write `split: {{by: {by}}}` in the recipe."
        )
    _resumed[run] = saved


def note_held_out(stream: object, recipe: Recipe, by: str) -> None:
    """Notes a held-out stream of a recipe, for as long as the program keeps it."""
    if recipe.split.holds_out and recipe.split.by is None:
        _held_out[stream] = _Opened(_run_of(recipe), by)


def _run_of(recipe: Recipe) -> Hashable:
    names = (field.name for field in dataclasses.fields(recipe) if field.compare)
    return tuple(getattr(recipe, name) for name in names if name not in KEYS_OF_ONE_STREAM)
