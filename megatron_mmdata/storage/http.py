"""Makes GET requests over connections that it keeps open, through proxies and redirects, and within rate limits."""

import base64
import contextlib
import functools
import http.client
import logging
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import urllib3

from ..runtime.threads import read_timeout
from .client import RequestError, over_quota, refusal, seconds_to_reset
from .retry import is_retryable
from .urls import is_web

MAX_IDLE_CONNECTIONS = 256
MAX_REDIRECTS = 10
MAX_DRAINED_BYTES = 1 << 16
"""Reading so much of an unwanted reply costs less than a new connection."""
NO_RETRIES = urllib3.Retry(False)  # ours have the back-off and the reports
RANGE_NOT_SATISFIABLE = 416
"""This status says that the object ends before the range."""

Origin = tuple[str, str | None, int]
"""An Origin is a scheme, a host and a port."""

_thread_state = threading.local()
_quota_resets: dict[tuple[Origin, bool], float] = {}
"""This says when each rate limit that is used up allows requests again."""


class Reply(NamedTuple):
    """A Reply is the response at the end of any redirects, with its body unread."""

    response: urllib3.BaseHTTPResponse
    location: str
    """The redirects led to this URL. It may be signed, and must not be shown."""


@contextlib.contextmanager
def get(
    url: str, headers: dict[str, str], *, token: str | None = None, known_location: str | None = None
) -> Iterator[Reply]:
    """Requests a URL that has its credentials, or the `known_location` to which it redirects.

    The login in the URL, or the bearer `token`, goes only to the URL's own scheme, host and port.
    """
    location = known_location or url
    try:
        own = _route(url)
    except ValueError:  # Its message may quote the URL.
        raise RequestError("its host or port, or that of the proxy, is not valid", url) from None
    with _as_request_error(url):
        login = {"Authorization": f"Bearer {token}"} if token else own.login
        for _ in range(MAX_REDIRECTS + 1):
            route = _route(location)
            response = _request(url, route, {**headers, **(login if route.origin == own.origin else route.login)})
            try:
                redirect = response.get_redirect_location()
                if not redirect:
                    if response.status >= 300 and response.status != RANGE_NOT_SATISFIABLE:
                        raise refusal(url, response.status, response.headers)
                    yield Reply(response, location)
                    return
            finally:
                _release(response)
            location = urljoin(location, redirect)
            if not is_web(location):
                raise RequestError("the server redirects to a URL that is not HTTP", url)
    raise RequestError(f"the server redirects more than {MAX_REDIRECTS} times", url)


def _request(url: str, route: "_Route", headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
    """Makes one request, unless the server has said that it would be over the rate limit."""
    quota = (route.origin, route.target.startswith("/api/"))  # The Hub counts its API apart from its files.
    seconds_left = _quota_resets.get(quota, 0.0) - time.monotonic()
    if seconds_left > 0:
        raise over_quota(url, seconds_left)
    response = route.pool.urlopen(
        "GET",
        route.target,
        headers=headers,
        timeout=read_timeout(),
        retries=NO_RETRIES,
        redirect=False,
        assert_same_host=False,
        preload_content=False,
        decode_content=False,
    )
    if "RateLimit" in response.headers and (seconds := seconds_to_reset(response.headers)):
        _quota_resets[quota] = time.monotonic() + seconds
    return response


def _release(reply: urllib3.BaseHTTPResponse) -> None:
    """Frees a reply's connection. One whose reply has been read to its end is back in its pool already."""
    if reply.connection is None:
        return
    if reply.length_remaining is not None and reply.length_remaining <= MAX_DRAINED_BYTES:
        reply.drain_conn()
    reply.close()
    reply.release_conn()


@contextlib.contextmanager
def _as_request_error(url: str) -> Iterator[None]:
    """Turns whatever a request raises into a RequestError, and meanwhile keeps urllib3 out of the log."""
    _thread_state.in_request = True
    try:
        yield
    except RequestError:
        raise
    except (urllib3.exceptions.LocationValueError, http.client.HTTPException, ValueError) as error:
        raise RequestError(type(error).__name__, url, retryable=True) from None  # its message quotes the URL
    except urllib3.exceptions.HTTPError as error:
        cause = _innermost(error)
        prefix = "the proxy: " if isinstance(error, urllib3.exceptions.ProxyError) else ""
        retryable = not isinstance(cause, ssl.SSLCertVerificationError)
        raise RequestError(f"{prefix}{cause}", url, retryable=retryable) from None
    except OSError as error:
        cause_text = error.strerror or str(error) or type(error).__name__
        raise RequestError(cause_text, url, retryable=is_retryable(error)) from None
    finally:
        _thread_state.in_request = False


def _innermost(error: Exception) -> Exception:
    """Returns the socket's own error, which urllib3 wraps in several of its own."""
    for inner in (*error.args, error.__cause__):
        if isinstance(inner, Exception):
            return _innermost(inner)
    return error


def _is_not_our_request(_: logging.LogRecord) -> bool:
    """Filters urllib3's log, which would show a request's URL with the query that signs it."""
    return not getattr(_thread_state, "in_request", False)


# Connections


class _Route(NamedTuple):
    """A _Route is all that is worked out from a URL before a request can be sent."""

    origin: Origin
    pool: urllib3.HTTPConnectionPool
    target: str
    login: dict[str, str]


@functools.lru_cache(maxsize=256)
def _route(url: str) -> _Route:
    parts = urlsplit(url)
    pool = _pool(_origin(parts))
    target = quote(parts.path or "/", "/%:@+=,;~!$&'()*")
    if parts.query:
        target += f"?{parts.query}"
    if pool.proxy is not None and parts.scheme == "http":  # a proxy forwards http, and tunnels https
        target = _origin(parts) + target
    origin = (parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
    return _Route(origin, pool, target, _basic_login(parts, "Authorization"))


@functools.lru_cache(maxsize=64)
def _pool(origin: str) -> urllib3.HTTPConnectionPool:
    """Returns the connections to one host, which go through the environment's proxy if there is one."""
    scheme, _, host = origin.partition("://")
    # Left to itself, urllib3 would load the certificates again for each connection.
    context = ssl.create_default_context() if scheme == "https" else None
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=MAX_IDLE_CONNECTIONS, ssl_context=context).connection_from_url(origin)
    proxy_parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    manager = urllib3.ProxyManager(
        _origin(proxy_parts),
        proxy_headers=_basic_login(proxy_parts, "Proxy-Authorization"),
        maxsize=MAX_IDLE_CONNECTIONS,
        ssl_context=context,
    )
    return manager.connection_from_url(origin)


def _origin(parts: SplitResult) -> str:
    """Returns the scheme, host and port, without a user or a password."""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _basic_login(parts: SplitResult, header: str) -> dict[str, str]:
    """Returns the header for the user and the password in a URL, if it has them."""
    if not parts.username:
        return {}
    secret = unquote(f"{parts.username}:{parts.password or ''}").encode()
    return {header: f"Basic {base64.b64encode(secret).decode()}"}


def _forget_connections() -> None:
    """Runs in a forked child, which would get its parent's replies if it used the same connections."""
    _route.cache_clear()
    _pool.cache_clear()


os.register_at_fork(after_in_child=_forget_connections)
logging.getLogger("urllib3.connection").addFilter(_is_not_our_request)
logging.getLogger("urllib3.connectionpool").addFilter(_is_not_our_request)
