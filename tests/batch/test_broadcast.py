import pytest
import torch

from megatron_mmdata.batch.broadcast import device_of


@pytest.mark.parametrize(
    ("backend", "accelerator", "expected"),
    [
        ("undefined", "cuda", "cuda:3"),
        ("undefined", "cpu", "cpu"),
        ("nccl", "cuda", "cuda:3"),
        ("gloo", "cuda", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda", "cpu"),
    ],
)
def test_a_broadcast_uses_a_device_that_its_group_has(monkeypatch, backend, accelerator, expected):
    """Torch's own code gives the configuration that a group would have on such a machine."""
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    config = torch.distributed.BackendConfig(torch.distributed.Backend(backend))
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: str(config))
    assert device_of(None) == torch.device(expected)
