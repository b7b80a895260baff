"""Operators that the device lacks, or refuses for some shapes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...ops.kernels import kernel_library
from ...patching import Condition, Patcher, fix
from .._conditions import RAISES_ON_MISSING_OPERATORS

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "missing-operators",
    "torch",
    prevents="errors",
    symptom="CTC loss, antialiased resizing and other operators without a kernel raise NotImplementedError.",
    upstream="https://github.com/pytorch/pytorch/issues/141287",
    when=[RAISES_ON_MISSING_OPERATORS],
)
def missing_operators(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops import cpu

    key = torch._C._dispatch_key_for_device(backend.device_type)
    library = kernel_library(torch, patch)
    for name in cpu.operators_without_kernel(key):
        library.impl(name, functools.partial(cpu.run_on_cpu, name, backend), key)


@fix(
    "refused-types",
    "torch",
    prevents="errors",
    symptom="conv_transpose3d in half precision, bicubic or antialiased resizing of uint8 pictures, and "
    "convolutions and scattered products of integers raise.",
    upstream="https://github.com/pytorch/pytorch/issues/160739",
    when=[Condition(lambda backend: backend.name == "mps", "only Metal's kernels have this gap")],
    releases_on={"mps": {"torch": ">=2.9"}},  # an older one cannot hand out the kernel to try first
)
def refused_types(torch: Any, backend: Backend, patch: Patcher) -> None:
    from . import _refused_types

    _refused_types.install(backend, kernel_library(torch, patch))


@fix(
    "adaptive-pooling",
    "torch",
    prevents="errors",
    symptom="Adaptive average pooling raises when the output size does not divide the input's.",
    upstream="https://github.com/pytorch/pytorch/issues/96056",
    when=[Condition(lambda backend: not backend.pools_to_any_size, "this device pools to any size")],
    releases_on={"mps": {"torch": "<2.16"}},
)
def adaptive_pooling(torch: Any, backend: Backend, patch: Patcher) -> None:
    from ...ops import cpu

    operator = torch.ops.aten.adaptive_avg_pool2d.default

    def pool(images: Any, size: list[int]) -> Any:
        sides = list(zip(images.shape[-2:], size, strict=False))
        shrinks = all(want > 0 and have % want == 0 for have, want in sides)
        grows = all(have > 0 and want % have == 0 for have, want in sides)
        if shrinks or grows:
            return operator.decompose(images, size)
        if _pools_rightly(torch.device(backend.device_type)):
            patch.retired = "this device pools to any size"
            return operator.decompose(images, size)
        with cpu.noted("adaptive_avg_pool2d", f"has no {backend.name} kernel for sizes that do not divide"):
            return operator(images.cpu(), size).to(images.device)

    # Above autograd, so that the backward runs on the CPU as well; the plain key serves inference mode.
    key = torch._C._dispatch_key_for_device(backend.device_type)
    library = kernel_library(torch, patch)
    library.impl(operator, pool, key)
    library.impl(operator, pool, f"Autograd{key}")


@functools.cache
def _pools_rightly(device: Any) -> bool:
    """Starts the driver, so it waits for the first call that it matters to."""
    import torch

    from ..._modes import unobserved

    def results(images: Any, size: tuple[int, int]) -> Any:
        pooled = torch.ops.aten._adaptive_avg_pool2d(images, size)
        gradient = torch.ops.aten._adaptive_avg_pool2d_backward(pooled, images)
        return torch.cat([pooled.flatten(), gradient.flatten()]).cpu()

    with unobserved():
        images = torch.arange(35, dtype=torch.float32, device="cpu").sin().view(1, 1, 5, 7)
        try:
            return all(
                torch.allclose(results(images.to(device), size), results(images, size), atol=1e-5)
                for size in ((3, 4), (8, 9), (3, 9))
            )
        except RuntimeError:
            return False
