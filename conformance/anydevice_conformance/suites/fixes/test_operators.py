"""Operators that some devices lack: the models that need them train, with the CPU's numbers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

import pytest
import torch
from torch.nn import functional

_Step = Callable[[torch.Tensor], torch.Tensor]


def _ctc(values: torch.Tensor) -> torch.Tensor:
    log_probabilities = values[0].transpose(0, 1).log_softmax(-1)
    labels = torch.tensor([[1, 2], [3, 1]], device=values.device)
    return functional.ctc_loss(log_probabilities, labels, torch.tensor([7, 7]), torch.tensor([2, 2]))


def _assert_as_on_cpu(step: _Step, device: torch.device) -> None:
    on_cpu = torch.randn(1, 2, 7, 7, generator=torch.Generator().manual_seed(0)).requires_grad_()
    on_device = on_cpu.detach().clone().to(device).requires_grad_()
    expected, result = step(on_cpu), step(on_device)
    torch.autograd.backward([expected.square().sum(), result.square().sum()])
    assert result.device.type == device.type
    assert on_device.grad is not None
    torch.testing.assert_close(
        (result.cpu(), on_device.grad.cpu()), (expected, on_cpu.grad), atol=1e-4, rtol=1e-3
    )
    with torch.inference_mode():
        torch.testing.assert_close(step(on_device.detach()).cpu(), expected, atol=1e-4, rtol=1e-3)


_MISSING_SOMEWHERE: dict[str, _Step] = {
    "ctc-loss": _ctc,
    "antialiased-bilinear": lambda x: functional.interpolate(x, (3, 3), mode="bilinear", antialias=True),
    "antialiased-bicubic": lambda x: functional.interpolate(x, (3, 3), mode="bicubic", antialias=True),
    "eigenvalues": lambda x: torch.linalg.eigvalsh(x + x.mT),
    "singular-values": lambda x: torch.linalg.matrix_norm(x, "nuc"),
    "most-common": lambda x: x.mode().values,
    "written-in-place": lambda x: x.clone().put_(torch.tensor([3], device=x.device), x.sum().view(1)),
}


@pytest.mark.fix("missing-operators", fails_with="NotImplementedError: .*not currently implemented")
@pytest.mark.parametrize("name", _MISSING_SOMEWHERE)
def test_an_operator_runs_with_gradients(device: torch.device, name: str) -> None:
    _assert_as_on_cpu(_MISSING_SOMEWHERE[name], device)


@pytest.mark.fix("missing-operators", fails_with="NotImplementedError: .*not currently implemented")
def test_a_negative_binomial_can_be_sampled_repeatably(device: torch.device) -> None:
    def draw() -> torch.Tensor:
        torch.manual_seed(0)
        counts = torch.full((4000,), 5.0, device=device)
        return torch.distributions.NegativeBinomial(counts, probs=counts / 10).sample()

    samples = draw()
    assert samples.device.type == device.type
    assert samples.mean().item() == pytest.approx(5, abs=0.3)
    assert torch.equal(samples.cpu(), draw().cpu())


@pytest.mark.fix("adaptive-pooling", fails_with="RuntimeError: Adaptive pool MPS")
@pytest.mark.parametrize("size", [(3, 3), (2, 14), (1, 1)], ids=str)
def test_adaptive_pooling_takes_any_size(device: torch.device, size: tuple[int, int]) -> None:
    _assert_as_on_cpu(torch.nn.AdaptiveAvgPool2d(size), device)


@pytest.fixture
def on_metal(device: torch.device) -> None:
    if device.type != "mps" or not hasattr(torch.library, "get_kernel"):
        pytest.skip("these types are mended on MPS, from torch 2.9")


@pytest.mark.fix("refused-types", fails_with="RuntimeError: ConvTranspose 3D with BF16 or FP16")
@pytest.mark.usefixtures("on_metal")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_transposed_3d_convolution_trains_in_half_precision(
    device: torch.device, dtype: torch.dtype
) -> None:
    torch.manual_seed(0)
    on_cpu, clip = torch.nn.ConvTranspose3d(4, 3, 3, stride=2), torch.randn(2, 4, 3, 5, 5)
    layer = copy.deepcopy(on_cpu).to(device, dtype)
    expected, result = on_cpu(clip), layer(clip.to(device, dtype))
    torch.autograd.backward([expected.square().mean(), result.square().mean()])
    assert (result.device.type, result.dtype) == (device.type, dtype)
    for got, want in ((result, expected), (layer.weight.grad, on_cpu.weight.grad)):
        assert got is not None and want is not None
        assert (got.float().cpu() - want).norm() < 0.02 * want.norm()


@pytest.mark.fix("refused-types", fails_with="RuntimeError: .*(_uchar|only supports floating-point)")
@pytest.mark.usefixtures("on_metal")
@pytest.mark.parametrize(("mode", "antialias"), [("bicubic", False), ("bicubic", True), ("bilinear", True)])
def test_a_uint8_picture_is_resized_to_the_cpus_pixels(
    device: torch.device, mode: str, antialias: bool
) -> None:
    picture = torch.randint(
        256, (1, 3, 48, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    resize = functools.partial(functional.interpolate, size=(22, 22), mode=mode, antialias=antialias)
    result = resize(picture.to(device))
    assert result.device.type == device.type
    assert torch.equal(result.cpu(), resize(picture))


_OF_INTEGERS: dict[str, _Step] = {
    "convolution": lambda x: functional.conv1d(x[None], x[None, :, :2]),
    "scattered-product": lambda x: x.scatter_reduce(1, x % 4, x, "prod"),
    "scattered-in-place": lambda x: x.clone().scatter_reduce_(1, x % 4, x, "prod", include_self=False),
}


@pytest.mark.fix("refused-types", fails_with="RuntimeError: .*(Floating types|int64|_long)")
@pytest.mark.usefixtures("on_metal")
@pytest.mark.parametrize("name", _OF_INTEGERS)
def test_integers_are_computed_exactly(device: torch.device, name: str) -> None:
    values = torch.arange(8).view(2, 4) + 2**26  # their products are too long for a float
    result = _OF_INTEGERS[name](values.to(device))
    assert result.device.type == device.type
    assert torch.equal(result.cpu(), _OF_INTEGERS[name](values))


@pytest.mark.fix("refused-types")
@pytest.mark.usefixtures("on_metal")
def test_a_mistaken_call_still_raises(device: torch.device) -> None:
    clip, numbers = torch.ones(1, 1, 2, 2, 2, device=device), torch.arange(2, device=device)
    with pytest.raises(RuntimeError):
        functional.conv_transpose3d(clip.half(), clip)
    with pytest.raises(RuntimeError):
        numbers.scatter_reduce(0, numbers, numbers.cpu(), "prod")
