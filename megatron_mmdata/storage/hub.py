"""Finds the small files of a model, in a folder or on the Hugging Face Hub."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import RecipeError
from ..keys import digest_of
from ..runtime.threads import sleep_or_cancel
from .atomic import claim
from .client import TOO_MANY_REQUESTS, refusal
from .hub_data import is_offline
from .retry import MAX_QUOTA_SECONDS, MAX_QUOTA_WAITS, causes_of, http_status

log = logging.getLogger("megatron_mmdata")

POLL_SECONDS = 0.1
USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")
"""A model of which the Hub's cache has one of these files counts as downloaded."""


class ModelFiles:
    """ModelFiles are the files of the tokenizer or the processor that a key of the recipe names.

    Attributes:
        key: The recipe's key, for messages.
        name: Its value, which is a path, or a name on the Hub that may end in `@REVISION`.
        repository: The name on the Hub, without a revision.
        revision: The branch, tag or commit. Once a file has been found it is that file's commit, so that all match.
        file: The file that it names, if it names one.
        folder: The folder of the model's files, or None if they are on the Hub.
    """

    def __init__(self, key: str, name: str, local_path: str) -> None:
        """`local_path` is where the model lies if `name` is a path."""
        self.key = key
        self.name = name
        self.repository, _, revision = name.partition("@")
        self.revision = revision or None
        self.file: Path | None = None
        self.folder: Path | None = None
        if os.path.isfile(local_path):
            self.file = Path(local_path)
            self.folder = self.file.parent
        elif os.path.isdir(local_path):
            self.folder = Path(local_path)
        elif name.startswith((".", "/", "~")) or name.endswith(".json") or self.repository.count("/") > 1:
            raise RecipeError(f"`{key}`: {local_path} does not exist. Check the path; it is relative to the recipe.")

    def find(self, file: str) -> Path | None:
        """Returns the local path of one of the model's files, or None if the model has no such file."""
        if self.folder is None:
            return self._download(file)
        path = self.folder / file
        return path if path.is_file() else None

    def settings(self, file: str) -> dict[str, Any]:
        """Returns the contents of a JSON file, which are empty if the model has no such file."""
        path = self.find(file)
        if path is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise RecipeError(f"`{self.key}`: {path} cannot be read ({error}). Fetch it again.") from error

    def _download(self, file: str) -> Path | None:
        try:
            path = self._cached_or_downloaded(file)
        except Exception as error:
            if _says_not_found(error):
                return None
            if is_offline() and self._is_downloaded():
                return None
            raise RecipeError(
                f"`{self.key}` is {self.name!r}, which is no file or folder here, and its {file} could not be fetched "
                f"from the Hugging Face Hub ({type(error).__name__}). Check the name, log in if the model is gated, "
                "or give the path of a local copy."
            ) from error
        if path is not None:
            self.revision = path.parents[file.count("/")].name
        return path

    def _cached_or_downloaded(self, file: str) -> Path | None:
        """Takes a file from the Hub's cache. Thousands of ranks must not all ask for it, nor see it change."""
        from huggingface_hub import try_to_load_from_cache

        while (cached := try_to_load_from_cache(self.repository, file, revision=self.revision)) is None:
            with _claim_download(digest_of(self.repository, file)) as is_mine:
                if is_mine and try_to_load_from_cache(self.repository, file, revision=self.revision) is None:
                    return self._request(file)
            sleep_or_cancel(POLL_SECONDS)
        return Path(cached) if isinstance(cached, str) else None  # the cache also knows which files do not exist

    def _request(self, file: str) -> Path:
        """Downloads a file, and waits for a rate limit as often as a read would."""
        from huggingface_hub import hf_hub_download

        for _ in range(MAX_QUOTA_WAITS):
            try:
                return Path(hf_hub_download(self.repository, file, revision=self.revision))
            except Exception as error:
                seconds = _seconds_over_quota(error)
                if seconds is None:
                    raise
            log.warning("The Hub's rate limit is used up. Trying again for %s in %.0f s.", self.name, seconds + 1)
            sleep_or_cancel(seconds + 1)
        return Path(hf_hub_download(self.repository, file, revision=self.revision))

    def _is_downloaded(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        cached = [try_to_load_from_cache(self.repository, file, revision=self.revision) for file in USUAL_FILES]
        return any(isinstance(path, str) for path in cached)


@contextlib.contextmanager
def _claim_download(key: str) -> Iterator[bool]:
    """Gives whether this rank is the one to download a file, among those that share the Hub's cache."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, ".locks")
    with contextlib.ExitStack() as stack:
        is_mine = True
        with contextlib.suppress(OSError):  # The cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            is_mine = bool(stack.enter_context(claim(folder / key)))
        yield is_mine


def _seconds_over_quota(error: Exception) -> float | None:
    """Returns how long to wait, if an error of `hf_hub_download` is due to a rate limit."""
    for cause in causes_of(error):
        if http_status(cause) == TOO_MANY_REQUESTS:
            seconds = refusal(
                "", TOO_MANY_REQUESTS, getattr(getattr(cause, "response", None), "headers", {})
            ).retry_after
            return seconds if seconds <= MAX_QUOTA_SECONDS else None
    return None


def _says_not_found(error: Exception) -> bool:
    """Returns whether an error of `hf_hub_download` means that the model lacks the file."""
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        # A mirror answers with a bare 404, which the client takes for a failed connection.
        response = getattr(error.__cause__, "response", None)
        return getattr(response, "status_code", None) == 404
    return isinstance(error, EntryNotFoundError)
