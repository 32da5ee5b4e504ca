"""Ranges, connections, proxies, redirects and certificates."""

import base64
import datetime
import ipaddress
import multiprocessing
import os
import random
import ssl

import pytest

import megatron_mmdata as mm
from megatron_mmdata.storage.client import RequestError
from megatron_mmdata.storage.files import open_file, read_file, read_range, status_of
from megatron_mmdata.storage.urls import public
from megatron_mmdata.storage.web import HttpClient

LOGIN = f"Basic {base64.b64encode(b'me:hunter@2').decode()}"


def with_login(url):
    return url.replace("//", "//me:hunter%402@")


def assert_reads(server, url, offsets):
    status, data = status_of(url), (server.folder / "a.tar").read_bytes()
    for offset in offsets:
        assert read_range(url, offset, 600, status, url) == data[offset : offset + 600]


def test_one_connection_serves_all_reads_and_outlasts_a_refusal(server):
    assert_reads(server, f"{server.url}/a.tar", range(20))
    with pytest.raises(mm.DataError, match="HTTP 404"):
        status_of(f"{server.url}/gone")
    assert_reads(server, f"{server.url}/a.tar", range(20, 40))
    assert (len(server.requests), len(server.connections)) == (44, 1)


@pytest.mark.parametrize("fault", ["close", "ignore"])
def test_a_connection_that_is_closed_or_has_an_unread_reply_is_not_used_again(server, fault):
    (server.folder / "a.tar").write_bytes(bytes(range(251)) * 1000)
    server.fault = lambda _: fault
    assert_reads(server, f"{server.url}/a.tar", range(4))
    assert len(server.connections) == len(server.requests) == (5 if fault == "close" else 4)


@pytest.mark.parametrize("fault", ["short", "wide", "strict", "ignore", "no size", "no total", "no version"])
@pytest.mark.parametrize("size", [3, 300_000])
def test_any_reply_that_a_server_may_give_is_read_right(server, monkeypatch, fault, size):
    monkeypatch.setenv("MMDATA_CACHE_GB", "0")
    draw, url = random.Random(size), f"{server.url}/a"
    (server.folder / "a").write_bytes(data := draw.randbytes(size))
    server.fault = lambda _: fault
    status = status_of(url)
    assert status.size == size and read_file(url, size) == data
    for _ in range(20):
        start, end = sorted(draw.sample(range(size + 1), 2))
        assert read_range(url, start, end - start, status, url) == data[start:end]
    assert server.sent_whole.count(False) <= 1
    assert len(server.sent_whole) <= 6 or size == 3
    (server.folder / "a").write_bytes(data[::-1])
    assert status_of(url) != status and read_file(url, size) == data[::-1]


def test_short_replies_between_faults_add_up(server):
    (server.folder / "a").write_bytes(data := random.Random(0).randbytes(90_000))
    server.fault = lambda number: "short" if number % 4 else "503"
    assert read_file(f"{server.url}/a", len(data)) == data


@pytest.mark.parametrize("fault", [None, "short", "ignore"])
@pytest.mark.parametrize("new_size", [200_000, 10])
def test_the_bytes_of_two_versions_are_never_joined(server, fault, new_size):
    (server.folder / "a").write_bytes(bytes(200_000))
    server.fault = lambda _: fault
    with open_file(f"{server.url}/a") as file, pytest.raises(mm.DataError, match="replaced"):
        (server.folder / "b").write_bytes(b"1" * new_size)
        os.utime((server.folder / "b").rename(server.folder / "a"), (1, 1))
        file.read()


def test_a_reply_that_starts_too_late_is_not_taken(server, monkeypatch):
    monkeypatch.setenv("MMDATA_RETRY_SECONDS", "0.1")
    status = status_of(url := f"{server.url}/a.tar")
    server.fault = lambda _: "late"
    with pytest.raises(mm.DataError, match="not the range that was asked for"):
        read_range(url, 5, 9, status, url)


def test_a_forked_child_has_connections_of_its_own(server):
    assert_reads(server, url := f"{server.url}/a.tar", [0])
    child = multiprocessing.get_context("fork").Process(target=assert_reads, args=(server, url, [1, 2]), daemon=True)
    child.start()
    child.join(30)
    assert_reads(server, url, [3])
    assert (child.exitcode, len(server.connections)) == (0, 2)


def test_the_proxy_is_the_environments(serve, server, monkeypatch):
    proxy, direct = serve(), serve()
    monkeypatch.setenv("http_proxy", with_login(proxy.url))
    monkeypatch.setenv("no_proxy", direct.url.removeprefix("http://"))
    assert_reads(server, f"{server.url}/a.tar", [0])
    assert_reads(server, f"{direct.url}/a.tar", [0])
    assert not server.requests and proxy.requests == [f"{server.url}/a.tar"] * 2
    assert (proxy.headers[0]["Proxy-Authorization"], proxy.headers[0]["Host"]) == (LOGIN, server.url[7:])
    assert [headers["Proxy-Authorization"] for headers in direct.headers] == [None] * 2


def test_a_redirect_takes_the_range_along_but_not_the_login(serve, server):
    other, url = serve(), public(f"{with_login(server.url)}/a.tar")
    server.fault = lambda _: f"{other.url}/a.tar"
    assert_reads(server, url, [5, 9])
    assert [headers["Authorization"] for headers in server.headers + other.headers] == [LOGIN] * 3 + [None] * 3
    assert len(server.connections) == len(other.connections) == 1
    server.forget()
    server.fault = lambda number: "/a.tar" if number % 2 else None
    assert_reads(server, url, [7])
    assert [headers["Authorization"] for headers in server.headers] == [LOGIN] * 4  # its own host gets it again
    for location, cause in ((f"{server.url}/a.tar", "more than 10 times"), ("ftp://127.0.0.1/a", "not HTTP")):
        server.fault = lambda _, location=location: location
        with pytest.raises(mm.DataError, match=cause):
            status_of(url)


def test_a_certificate_must_be_trusted(serve, tmp_path, monkeypatch, caplog):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day, pem = datetime.datetime.now(), datetime.timedelta(2), serialization.Encoding.PEM
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(host, False)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "pem").write_bytes(secret + unsigned.sign(key, hashes.SHA256()).public_bytes(pem))
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "pem")
    (tmp_path / "web" / "a").write_bytes(b"abc")

    with pytest.raises(mm.DataError, match=r"CERTIFICATE_VERIFY_FAILED.*Check the path and the rights"):
        status_of(f"{serve(tls).url}/a")
    assert "Trying again" not in caplog.text
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pem"))
    server = serve(tls)
    assert [read_file(f"{server.url}/a", 9) for _ in range(3)] == [b"abc"] * 3 and len(server.connections) == 1


@pytest.mark.parametrize(
    ("fault", "status", "retryable", "retry_after"),
    [
        ("404", 404, False, 0),
        ("403", 403, False, 0),
        ("503", 503, True, 0),
        (("7",), 429, True, 7),
        ("cut", None, True, 0),
    ],
)
def test_a_failed_request_carries_its_facts_and_no_credential(server, fault, status, retryable, retry_after):
    server.fault = lambda _: fault
    url = public(f"{server.url.replace('://', '://me:hunter2@')}/a.tar?sig=hunter2")
    with pytest.raises(RequestError) as failure:
        HttpClient().open(url, 1000)
    error = failure.value
    assert (error.status, error.retryable, error.retry_after) == (status, retryable, retry_after)
    assert error.url.startswith(f"{server.url}/a.tar") and "hunter2" not in f"{error} {vars(error)}"
