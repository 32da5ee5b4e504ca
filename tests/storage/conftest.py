"""Web servers on 127.0.0.1 that count what they are asked, and fail as they are told."""

import contextlib
import http.server
import mmap
import os
import re
import threading
from urllib.parse import urlsplit

import pytest
from media_support import captioned, write_tar


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_GET(self):
        server, target = self.server, urlsplit(self.path)
        with server.lock:
            server.requests.append(self.path)
            server.headers.append(self.headers)
            number = len(server.requests)
        fault = server.fault(number)
        path = server.folder / (self.path.partition("?id=")[2] or target.path[1:])
        self.close_connection = fault in ("stall", "cut", "close")
        if fault == "stall":
            server.released.wait(30)
        elif isinstance(fault, tuple):
            self.reply(429, {"Retry-After": fault[0]})
        elif fault and "/" in fault:
            self.reply(302, {"Location": fault}, b"moved")
        elif (fault and fault.isdecimal()) or not path.is_file():
            self.reply(int(fault or 404), {}, b"no")
        else:
            self.send_file(path, fault)

    do_HEAD = do_GET

    def send_file(self, path, fault):
        data = path.read_bytes() if path.stat().st_size < 1 << 20 else _mapped(path)
        size = len(data)
        headers = {"ETag": "same" if "?id=" in self.path else str(path.stat().st_mtime_ns)}
        if fault == "no version":
            headers = {}
        if fault in ("ignore", "no size") or "Range" not in self.headers:
            self.server.sent_whole.append("Range" in self.headers)
            return self.reply(200, headers, data[:], fault)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= size or (fault == "strict" and last >= size):
            return self.reply(416, headers | {"Content-Range": f"bytes */{size}"})
        first, last = {
            "short": (first, min(last, first + 9999)),
            "wide": (max(0, first - 100), last + 100),
            "late": (first + 1, last),
        }.get(fault, (first, last))
        body = data[first : last + 1]
        self.server.sent.append(len(body))
        whole = "*" if fault == "no total" else size
        self.reply(206, headers | {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{whole}"}, body, fault)

    def reply(self, status, headers, body=b"", fault=None):
        self.send_response(status)
        if fault == "no size":
            headers, body = headers | {"Transfer-Encoding": "chunked"}, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            headers = headers | {"Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


def _mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.folder, self.url = folder, f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.lock, self.released = threading.Lock(), threading.Event()
        self.requests, self.headers, self.connections, self.sent = [], [], [], []
        self.sent_whole = []
        """This says of each reply with a whole file whether a range was asked for."""
        self.fault = lambda _: None
        """Of a request, by its number."""

    def forget(self):
        for seen in (self.requests, self.headers, self.sent):
            seen.clear()

    def handle_error(self, *_):
        pass


@pytest.fixture
def local_only(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(tmp_path / "node"))
    monkeypatch.setenv("MMDATA_RETRY_SECONDS", "1.5")


@pytest.fixture
def serve(tmp_path, local_only):
    """Starts a server of the folder `web`."""
    (tmp_path / "web").mkdir()
    with contextlib.ExitStack() as stack:

        def start(tls=None):
            server = stack.enter_context(Server(tmp_path / "web", tls))
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
            stack.callback(server.released.set)
            return server

        yield start


@pytest.fixture
def server(serve):
    server = serve()
    write_tar(server.folder / "a.tar", captioned(range(30)))
    return server
