"""The device's generator."""

from __future__ import annotations

from typing import Any

import pytest
import torch
from torch.utils.checkpoint import checkpoint


def test_manual_seed_reaches_it(device: torch.device) -> None:
    def draw(seed: int) -> list[float]:
        torch.manual_seed(seed)
        return torch.rand(4, device=device).tolist()

    assert draw(1) == draw(1) != draw(2)


@pytest.mark.of("mps", "rocm", "mlu", "vulkan")
def test_dropout_leaves_the_generator_of_the_cpu_alone(device: torch.device) -> None:
    state = torch.get_rng_state()
    torch.nn.functional.dropout(torch.ones(64, device=device))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.of("mps", "rocm", "mlu", "vulkan")
def test_its_state_is_a_few_bytes_on_the_cpu_and_replays(device: torch.device, runtime: Any) -> None:
    state = runtime.get_rng_state()
    assert (state.device.type, state.dtype, len(state)) == (
        "cpu",
        torch.uint8,
        44 if device.type == "mps" else 16,
    )
    first = torch.rand(4, device=device).tolist()
    runtime.set_rng_state(state)
    assert torch.rand(4, device=device).tolist() == first


@pytest.mark.of("mps", "rocm", "mlu")
def test_a_state_of_another_size_is_refused(runtime: Any) -> None:
    with pytest.raises(RuntimeError, match="wrong size"):
        runtime.set_rng_state(torch.zeros(5, dtype=torch.uint8))


@pytest.mark.of("mps", "rocm", "mlu", "vulkan")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout_except_on_mps(reentrant: bool, device: torch.device) -> None:
    ones = torch.ones(256, device=device, requires_grad=True)
    kept = checkpoint(torch.nn.functional.dropout, ones, use_reentrant=reentrant)
    kept.sum().backward()
    assert ones.grad is not None
    assert torch.equal(ones.grad, kept) == (device.type != "mps")
