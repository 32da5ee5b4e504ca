"""The client for http:// and https://, which makes ranged GETs over connections that it keeps open."""

import base64
import contextlib
import functools
import http.client
import logging
import os
import re
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

import urllib3

from ..runtime.threads import read_timeout, sleep_or_cancel
from .client import Client, RequestError, Status, refusal, replaced
from .retry import is_retryable
from .urls import is_web, real

MAX_IDLE_CONNECTIONS = 256
MAX_REDIRECTS = 10
MAX_DRAINED_BYTES = 1 << 16
"""Reading so much of an unwanted reply costs less than a new connection."""
NO_RETRIES = urllib3.Retry(False)  # ours have the back-off and the reports
PARTIAL_CONTENT = 206
RANGE_NOT_SATISFIABLE = 416
"""This status says that the object ends before the range."""

_thread_state = threading.local()


class HttpClient(Client):
    """HttpClient sends nothing but GETs, since a presigned URL does not allow HEAD."""

    def open(self, url: str, max_bytes: int) -> tuple[Status, bytes]:
        with _get(real(url), 0, max_bytes) as reply:
            size = 0 if reply.status == RANGE_NOT_SATISFIABLE else _object_size(reply)
            if size is None:
                raise RequestError("the server does not tell its size", url)
            head = _read_body(reply, 0, min(max_bytes, size)) if size else b""
            return Status(size, _version(reply)), head

    def fetch(self, url: str, offset: int, size: int, expected: Status) -> bytes:
        with _get(real(url), offset, size) as reply:
            has_shrunk = reply.status == RANGE_NOT_SATISFIABLE
            if has_shrunk or _version(reply) != expected.version or _object_size(reply) not in (None, expected.size):
                raise replaced(url)
            return _read_body(reply, offset, size)


# Replies


def _read_body(reply: urllib3.BaseHTTPResponse, offset: int, size: int) -> bytes:
    """Returns the wanted range out of a reply, which may start earlier if the server ignores ranges."""
    to_skip = offset - _body_offset(reply)
    while to_skip > 0:
        skipped = reply.read(min(to_skip, 1 << 20))
        if not skipped:
            break
        to_skip -= len(skipped)
        sleep_or_cancel()
    if to_skip != 0:
        return b""
    if reply.length_remaining == size:
        return reply.read()  # this copies less
    return reply.read(size)


def _body_offset(reply: urllib3.BaseHTTPResponse) -> int:
    """Returns the byte of the object at which the reply's body starts."""
    if reply.status != PARTIAL_CONTENT:
        return 0
    match = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
    return int(match[1]) if match else 0


def _object_size(reply: urllib3.BaseHTTPResponse) -> int | None:
    """Returns the size of the whole object, if the reply tells it."""
    header = "Content-Range" if reply.status == PARTIAL_CONTENT else "Content-Length"
    size = reply.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _version(reply: urllib3.BaseHTTPResponse) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


# Requests


@contextlib.contextmanager
def _get(url: str, offset: int, size: int) -> Iterator[urllib3.BaseHTTPResponse]:
    """Requests a range, follows redirects, and gives the reply with its body unread."""
    range_header = {"Range": f"bytes={offset}-{offset + size - 1}"}
    location = url
    with _as_request_error(url):
        for redirects in range(MAX_REDIRECTS + 1):
            route = _route(location)
            login = {} if redirects else route.login  # so that it never goes to another host
            reply = route.pool.urlopen(
                "GET",
                route.target,
                headers={**range_header, **login},
                timeout=read_timeout(),
                retries=NO_RETRIES,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
                decode_content=False,
            )
            try:
                redirect = reply.get_redirect_location()
                if not redirect:
                    if reply.status >= 300 and reply.status != RANGE_NOT_SATISFIABLE:
                        raise refusal(url, reply.status, reply.headers)
                    yield reply
                    return
            finally:
                _release(reply)
            location = urljoin(location, redirect)
            if not is_web(location):
                raise RequestError("the server redirects to a URL that is not HTTP", url)
    raise RequestError(f"the server redirects more than {MAX_REDIRECTS} times", url)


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
    return _Route(pool, target, _basic_login(parts, "Authorization"))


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
