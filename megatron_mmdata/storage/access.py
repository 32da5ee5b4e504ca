"""Passes to a helper process what it needs to reach the URLs that this one can."""

import sys
from typing import NamedTuple

from . import hub_data, urls


class Access(NamedTuple):
    """Access holds credentials, and the commits of the Hub that this process reads from."""

    real_by_public: dict[str, str]
    fsspec_settings: dict[str, object]
    hub_start: hub_data.Start

    def __repr__(self) -> str:
        return "Access(...)"


def access() -> Access:
    """Returns this process's access, to be passed to `grant` in a helper process."""
    fsspec = sys.modules.get("fsspec")  # if nobody has imported it, nobody has configured it in code
    return Access(dict(urls.real_by_public), fsspec.config.conf if fsspec else {}, hub_data.current_start())


def grant(given: Access) -> None:
    """Takes over another process's access."""
    urls.real_by_public.update(given.real_by_public)
    hub_data.join_start(given.hub_start)
    if given.fsspec_settings:
        import fsspec

        fsspec.config.conf.update(given.fsspec_settings)
