"""A real Ray cluster of one node on the loopback address, which contacts nothing outside this machine."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# A cluster from `ray start` reports to Ray's makers that its statistics are off. One from `ray.init` does not.
HEAD = """
import sys, ray
options = {"num_cpus": 2, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 80 << 20}
context = ray.init("local", _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], **options)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes 127.0.0.1 the node's address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""The cluster and each program that connects to it need these."""


@contextlib.contextmanager
def running_ray():
    """Gives the cluster's address. It is started without the test's credentials, as a real one would be."""
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:  # pytest's are too deep for the path of a socket.
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_"))}
        environment = {**inherited, **LOOPBACK, "HOME": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
        with subprocess.Popen([sys.executable, "-c", HEAD, folder], cwd=folder, **options) as head:
            try:
                address = head.stdout.readline().strip()
                assert address.startswith("127.0.0.1:")
                yield address
            finally:
                head.stdin.close()
                try:
                    head.wait(60)
                except subprocess.TimeoutExpired:
                    head.kill()  # Ray's processes end with the one that started them.
