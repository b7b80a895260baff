"""Runs a program on the device and on the CPU, and compares what it gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")


def assert_agrees(
    program: Callable[[torch.device], Any], device: torch.device, tolerance: float = 1e-3
) -> None:
    """`program` gives tensors or numbers, in any nesting. On the CPU it has only to give finite ones."""
    expected = _result(program, CPU)
    leaves = [torch.as_tensor(leaf) for leaf in tree_leaves(expected)]
    assert leaves, "the program gave nothing to compare"
    assert all(leaf.isfinite().all() for leaf in leaves), "the CPU's result is not finite"
    if device != CPU:
        scale = max(float(leaf.abs().max()) for leaf in leaves)
        torch.testing.assert_close(
            _result(program, device), expected, rtol=tolerance, atol=tolerance * min(scale, 1)
        )


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def _result(program: Callable[[torch.device], Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    return tree_map_only(torch.Tensor, lambda one: one.detach().cpu().to_dense().double(), program(device))
