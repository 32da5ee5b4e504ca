"""This module reads a source's `processor_kwargs` for the built-in modalities, which know the usual budgets."""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import RecipeError
from ..recipe.schema import integer, real
from ..recipe.sections import Source

KEYWORD_GROUPS = {"image": "images_kwargs", "video": "videos_kwargs", "audio": "audio_kwargs"}
PIXEL_KEYWORDS = ("min_pixels", "max_pixels")
FRAME_KEYWORDS = ("fps", "num_frames", "max_frames")


class Budget(NamedTuple):
    """A Budget is what a source allows its pictures or videos, under the names that Transformers' processors take."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None


def budget_of(source: Source, kind: str, keywords: tuple[str, ...]) -> Budget:
    """Returns a source's budget for a kind of media that takes these keywords, and refuses any other that is for it."""
    group = KEYWORD_GROUPS[kind]
    own = source.processor_kwargs.get(group, {})
    if not isinstance(own, Mapping):
        raise RecipeError(f"Source {source.name!r}: `processor_kwargs.{group}` is not a mapping. Make it one.")
    for keyword in own:
        if keyword not in keywords:
            raise no_effect(source, f"{group}.{keyword}", keywords)
    given = {**source.processor_kwargs, **own}
    values = {}
    for keyword in keywords:
        if given.get(keyword) is not None:
            read = real(1e-6) if keyword == "fps" else integer(1) if keyword in PIXEL_KEYWORDS else integer(1, 4096)
            values[keyword] = read(given[keyword], f"processor_kwargs.{keyword}")
    return Budget(**values)  # type: ignore[arg-type]


def no_effect(source: Source, keyword: str, known: tuple[str, ...]) -> RecipeError:
    """Returns the error for a keyword that the built-in modalities would not use."""
    remedy = f"Use {', '.join(f'`{each}`' for each in known)}" if known else "Remove it"
    return RecipeError(
        f"Source {source.name!r}: `processor_kwargs.{keyword}` has no effect on the media of this recipe. "
        f"{remedy}, or give the recipe a `processor` that takes it."
    )
