"""Operators that some devices lack: the models that need them train, with the CPU's numbers."""

from __future__ import annotations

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
