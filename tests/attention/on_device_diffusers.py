"""diffusers' attention backends, with none of their packages. test_devices.py runs this on a device."""

import pytest
import torch
from torch.testing import assert_close

dispatch = pytest.importorskip("diffusers.models.attention_dispatch")

from anydevice_conformance.suites.diffusers import _small  # noqa: E402

FLUX, CPU = "FluxTransformer2DModel", torch.device("cpu")
OF_OTHER_VENDORS = ("_sage_qk", "_native_npu", "_native_xla")
BACKENDS = [name.value for name in dispatch.AttentionBackendName if not name.startswith(OF_OTHER_VENDORS)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_gives_the_cpus_result(backend, device):
    model = _small.model(FLUX)
    expected = _small.call(model, CPU)
    model.to(device).set_attention_backend(backend)
    assert_close(_small.call(model, device).cpu(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("backend", ["flash_varlen_hub", "_flash_3_varlen_hub", "xformers"])
def test_a_mask_with_gaps(backend, device):
    states = torch.randn(2, 9, 2, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(18).view(2, 9) % 4 != 1
    expected = dispatch.dispatch_attention_fn(states, states, states, mask)
    with dispatch.attention_backend(backend):
        out = dispatch.dispatch_attention_fn(*[states.to(device)] * 3, mask.to(device))
    assert_close(out.cpu(), expected)


@pytest.mark.parametrize("backend", ["flash_hub", "flash_varlen_hub", "_flash_3_hub"])
def test_a_window(backend, device):
    states = torch.randn(1, 9, 2, 8, generator=torch.Generator().manual_seed(0))
    near = (torch.arange(9)[:, None] - torch.arange(9)).abs() <= 2
    expected = dispatch.dispatch_attention_fn(states, states, states, near)
    with dispatch.attention_backend(backend):
        window = {"window_size": (2, 2)}
        out = dispatch.dispatch_attention_fn(*[states.to(device)] * 3, attention_kwargs=window)
    assert_close(out.cpu(), expected)


@pytest.mark.parametrize("name", ["UNet2DConditionModel", "SD3Transformer2DModel", "AutoencoderKL"])
def test_asking_for_xformers_changes_no_result(name, device):
    model = _small.model(name).to(device)
    expected = _small.call(model, device)
    model.enable_xformers_memory_efficient_attention()
    assert torch.equal(_small.call(model, device), expected)
