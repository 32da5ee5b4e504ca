"""Reads where the sources stood at the end of the stage that a recipe's `start_after` names."""

import io
import json
import os
import pickle
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..errors import RecipeError
from ..recipe.recipe import Recipe
from ..storage.files import exists, read_file
from ..storage.urls import is_url
from .defaults import as_resumed
from .fingerprint import Fingerprint, saved_fingerprint

RECORD_FILE = "mmdata_stream.json"
STATE_FILE = "mmdata_state.json"
"""A checkpoint of Transformers' Trainer has the Loader's state in this file."""
TRACKER_FILE = "latest_checkpointed_iteration.txt"
"""Megatron writes the number of a run's latest checkpoint into this file."""
MAX_STATE_BYTES = 1 << 30
ZIP_MAGIC = b"PK\x03\x04"
WHAT_TO_NAME = "Name a run's `--save` folder, one checkpoint in it, or a file with what `Loader.state_dict()` returned."


class _Saved(NamedTuple):
    path: str
    state: Mapping[str, Any]
    fingerprint: Fingerprint


def read_earlier_stage(recipe: Recipe) -> Fingerprint:
    """Returns the fingerprint, with its position, that the checkpoint or the state under `start_after` holds."""
    assert recipe.start_after
    path, stored, fingerprint = _read_saved("`start_after`", recipe.index_spec().locate(recipe.start_after))
    if fingerprint["settings"]["stream"] != "train":
        raise RecipeError(f"`start_after` names {path}, which is not the state of a training stream. {WHAT_TO_NAME}")
    if stored.get("rest_of_step"):
        raise RecipeError(f"`start_after` names {path}, which was saved within a step. Save one between two steps.")
    if "position" not in fingerprint:
        raise RecipeError(
            f"`start_after` names {path}, which does not say where each source stood. Resume that stage with this "
            "version for one step, and name the checkpoint or the state that it then saves."
        )
    return fingerprint


def after_earlier_stage(recipe: Recipe, earlier: Fingerprint) -> Recipe:
    """Returns the recipe with the unset keys as the earlier stage had them, so that it has the same documents."""
    defaults = earlier["defaults"].copy()
    defaults["recipe"] = {**defaults["recipe"], "exclude_keeps_inputs": None, "max_bad": None}  # these shape none
    return as_resumed(recipe, defaults)


def has_earlier_stage(recipe: Recipe) -> bool:
    """Returns whether `start_after` names something that is still there."""
    if not recipe.start_after:
        return False
    path = recipe.index_spec().locate(recipe.start_after)
    return is_url(path) or os.path.exists(path)


def settled(recipe: Recipe, checkpoint: str | None = None) -> Recipe:
    """Returns a recipe with the values that a new run of it has, or a run that resumes from `checkpoint`."""
    if checkpoint:
        saved = _read_saved("`--checkpoint`", checkpoint).fingerprint
        return replace(as_resumed(recipe, saved["defaults"]), start_after=None)
    return after_earlier_stage(recipe, read_earlier_stage(recipe)) if recipe.start_after else recipe


def _read_saved(key: str, named: str) -> _Saved:
    """Reads the state, or the latest stream of the checkpoint's record, that a key or an option has `named`."""
    path = _file_of(key, named)
    stored = _read(key, path)
    if stored.get("starts"):
        stored = stored["starts"][-1]
    try:
        return _Saved(path, stored, saved_fingerprint(stored))
    except RecipeError as error:
        raise RecipeError(f"{key} names {path}. {error}") from None


def _file_of(key: str, path: str) -> str:
    """Returns the file that a path names, or the record of a folder's latest checkpoint."""
    if not is_url(path) and os.path.isfile(path):
        return path
    candidates = [posixpath.join(path, RECORD_FILE), posixpath.join(path, STATE_FILE)]
    tracker = posixpath.join(path, TRACKER_FILE)
    iteration = read_file(tracker, 100).strip() if exists(tracker) else b""
    if iteration.isdigit():
        candidates.insert(0, posixpath.join(path, f"iter_{int(iteration):07d}", RECORD_FILE))
    if is_url(path):
        candidates.append(path)
    for candidate in candidates:
        if exists(candidate):
            return candidate
    raise RecipeError(f"{key} names {path}, which has no {RECORD_FILE} and is no file. {WHAT_TO_NAME}")


def _read(key: str, path: str) -> Mapping[str, Any]:
    """Returns what a file of JSON, or one that `torch.save` wrote, holds."""
    try:
        data = read_file(path, MAX_STATE_BYTES)
        is_of_torch = data.startswith(ZIP_MAGIC)
        stored = torch.load(io.BytesIO(data), "cpu", weights_only=True) if is_of_torch else json.loads(data)
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError):
        stored = None  # the error might quote a file that is none of ours
    if not isinstance(stored, Mapping):
        raise RecipeError(f"{key} names {path}, which cannot be read as a saved state. {WHAT_TO_NAME}")
    return stored
