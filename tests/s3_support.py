"""A real S3 server, SeaweedFS, on the loopback address. Tests get it from the `seaweed` and `bucket` fixtures."""

import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest
from support import free_port

RIGHTS = {"admin": ["Admin", "Read", "Write", "List"], "reader": ["Read"]}
"""These are the users. A user's access key is its name, and its secret key is `secret_of` it."""
PORT_OPTIONS = [f"-{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def secret_of(user):
    return f"hunter2-{user}"


class Seaweed:
    def __init__(self, endpoint):
        import botocore.session

        self.endpoint = endpoint
        keys = {"aws_access_key_id": "admin", "aws_secret_access_key": secret_of("admin")}
        self.client = botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=endpoint, **keys)

    def environment(self, user="admin"):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": secret_of(user),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def log_in(self, monkeypatch, user):
        """Makes this process, and those that it starts, use the server as one of the users."""
        import s3fs

        from megatron_mmdata.storage import stores

        for name, value in self.environment(user).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        stores._signed_urls.cache_clear()

    def new_folder(self):
        """Returns the URL of an empty folder. They share a bucket, since each bucket needs a volume."""
        return f"s3://tests/{uuid.uuid4().hex}"

    def objects(self, url):
        """Returns the bytes of every object below a URL, by its name there."""
        bucket, _, folder = url.removeprefix("s3://").partition("/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{folder}/")
        keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
        return {key[len(folder) + 1 :]: self.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def put(self, url, data):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=data)


@contextlib.contextmanager
def running_seaweed():
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    ports = dict(zip(PORT_OPTIONS, _free_ports(len(PORT_OPTIONS)), strict=True))
    identities = [
        {"name": user, "credentials": [{"accessKey": user, "secretKey": secret_of(user)}], "actions": actions}
        for user, actions in RIGHTS.items()
    ]
    with tempfile.TemporaryDirectory(prefix="seaweed-") as folder, open(f"{folder}/log", "wb") as log:
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        command = [
            *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-filer", "-s3"),
            *("-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false", "-master.raftHashicorp"),
            *("-master.electionTimeout=300ms", "-master.heartbeatInterval=100ms"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=30", "-volume.minFreeSpace=0"),
            *(f"{option}={port}" for option, port in ports.items()),
        ]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            _wait_for_port(ports["-s3.port"], server, Path(log.name))
            seaweed = Seaweed(f"http://127.0.0.1:{ports['-s3.port']}")
            seaweed.client.create_bucket(Bucket="tests")
            for name in ("first", "second"):  # A new server keeps an early write waiting for 15 s.
                seaweed.put(f"s3://tests/early/{name}", b"early")
            seaweed.objects("s3://tests/early")
            yield seaweed
        finally:
            server.kill()
            server.wait()
            for port in ports.values():
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return ports


def _wait_for_port(port, server, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
