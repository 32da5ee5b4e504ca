"""Finds the small files of a model, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import RecipeError

USUAL_FILES = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")
"""A model of which the Hub's cache has one of these files counts as downloaded."""


class ModelFiles:
    """ModelFiles are the files of the tokenizer or the processor that a key of the recipe names.

    Attributes:
        key: The recipe's key, for messages.
        name: Its value, which is a path or a name on the Hub.
        file: The file that it names, if it names one.
        folder: The folder of the model's files, or None if they are on the Hub.
    """

    def __init__(self, key: str, name: str, local_path: str) -> None:
        """`local_path` is where the model lies if `name` is a path."""
        self.key = key
        self.name = name
        self.file: Path | None = None
        self.folder: Path | None = None
        if os.path.isfile(local_path):
            self.file = Path(local_path)
            self.folder = self.file.parent
        elif os.path.isdir(local_path):
            self.folder = Path(local_path)
        elif name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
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
        import huggingface_hub

        try:
            # The cache comes first: thousands of ranks must not all ask the Hub, nor see it change between starts.
            cached = huggingface_hub.try_to_load_from_cache(self.name, file)
            if cached is None:
                return Path(huggingface_hub.hf_hub_download(self.name, file))
            return Path(cached) if isinstance(cached, str) else None  # the cache also knows which files do not exist
        except Exception as error:
            if _says_not_found(error):
                return None
            if huggingface_hub.constants.HF_HUB_OFFLINE and self._is_downloaded():
                return None
            raise RecipeError(
                f"`{self.key}` is {self.name!r}, which is no file or folder here, and its {file} could not be fetched "
                f"from the Hugging Face Hub ({type(error).__name__}). Check the name, log in if the model is gated, "
                "or give the path of a local copy."
            ) from error

    def _is_downloaded(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return any(isinstance(try_to_load_from_cache(self.name, file), str) for file in USUAL_FILES)


def _says_not_found(error: Exception) -> bool:
    """Returns whether an error of `hf_hub_download` means that the model lacks the file."""
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        # A mirror answers with a bare 404, which the client takes for a failed connection.
        response = getattr(error.__cause__, "response", None)
        return getattr(response, "status_code", None) == 404
    return isinstance(error, EntryNotFoundError)
