"""The package's errors, and helpers for their messages. A message names the file or key, the cause and the remedy."""

import numbers
import re
import reprlib


class MMDataError(Exception):
    """The base of every error that this package raises on purpose."""


class RecipeError(MMDataError, ValueError):
    """The recipe or an argument is wrong, or does not suit the topology or the checkpoint."""


class DataError(MMDataError):
    """A file is missing or damaged, or too many of its samples are unusable."""


class PastLimit(ValueError):
    """A reader refuses input that may be sound, but is too large. This reaches the user as a DataError."""


_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 80
_SHORT_REPR.maxother = 80
_SHORT_REPR.maxlevel = 2
_URL_CREDENTIALS = re.compile(r"://[^/\s]*@")


def shown(value: object) -> str:
    """Returns a user's value for a message: shortened, with control characters escaped and no URL's credentials."""
    return _URL_CREDENTIALS.sub("://", _SHORT_REPR.repr(value))


def check_count(name: str, value: object, minimum: int) -> int:
    """Returns an argument as an int, or raises RecipeError unless it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise RecipeError(f"{name} is {shown(value)}. Use a whole number, {minimum} or more.")
    return int(value)
