"""Calls that have been wrong on some device, for the doctor and for the conformance suite `kernels`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .report import Report
from .session import Verifier

_TORCH = "https://github.com/pytorch/pytorch"
_VULKAN = "torchvulkan 0.2.1"


class Case(NamedTuple):
    run: Callable[[torch.device, torch.dtype], object]
    dtype: torch.dtype
    source: str
    # Quick and safe enough for the doctor.
    is_quick: bool = True


@contextlib.contextmanager
def checking_every_call(device: torch.device) -> Iterator[Report]:
    """It prints and writes nothing, and checks the CPU too if that is the device."""
    with Verifier(checks_all=True, checks_cpu=device.type == "cpu").watching() as report:
        yield report


def numbers(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).to(device)


def _soil_memory(device: torch.device, dtype: torch.dtype, size: int) -> None:
    """A kernel that reads past its operands finds zeros in fresh memory, and so seems right."""
    soiled = [torch.empty(size, dtype=dtype, device=device).fill_(100) for _ in range(3)]
    del soiled


def _long_product(device: torch.device, dtype: torch.dtype) -> object:
    _soil_memory(device, dtype, 16 * 36_000)
    return numbers(device, dtype, 32_771, 16).T @ numbers(device, dtype, 32_771, 17)


def _long_batched_product(device: torch.device, dtype: torch.dtype) -> object:
    _soil_memory(device, dtype, 2 * 16 * 36_000)
    return numbers(device, dtype, 2, 16, 32_767) @ numbers(device, dtype, 2, 32_767, 17)


def _large_head_backward(device: torch.device, dtype: torch.dtype) -> object:
    _soil_memory(device, dtype, 16 * 52_000)
    hidden = numbers(device, dtype, 17, 16).requires_grad_()
    logits = functional.linear(hidden, numbers(device, dtype, 50_257, 16))
    return torch.autograd.grad(logits, hidden, numbers(device, dtype, 17, 50_257))


def _causal_attention(head_size: int) -> Callable[[torch.device, torch.dtype], object]:
    def run(device: torch.device, dtype: torch.dtype) -> object:
        query, key, value = numbers(device, dtype, 3, 1, 4, 64, head_size)
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    return run


def _decoding_with_long_keys(device: torch.device, dtype: torch.dtype) -> object:
    query, (key, value) = numbers(device, dtype, 1, 32, 1, 128), numbers(device, dtype, 2, 1, 2, 1024, 128)
    if torch.__version__ < "2.5":
        return functional.scaled_dot_product_attention(query[:, :2], key, value)
    return functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def _attention_on_transposed_heads(device: torch.device, dtype: torch.dtype) -> object:
    parts = (numbers(device, dtype, 3, batch, 5, 3, 64).transpose(2, 3) for batch in (1, 4))
    return [functional.scaled_dot_product_attention(*heads) for heads in parts]


def _linear_on_single_rows(device: torch.device, dtype: torch.dtype) -> object:
    return functional.linear(*(numbers(device, dtype, *shape) for shape in ((80, 1, 2), (192, 2), (192,))))


def _linear_on_a_huge_batch(device: torch.device, dtype: torch.dtype) -> object:
    shapes = (65_537, 11, 16), (32, 16), (32,)
    return functional.linear(*(numbers(device, dtype, *shape) for shape in shapes))


def _sampling(device: torch.device, dtype: torch.dtype) -> object:
    """One draw in some ten million was zero."""
    chances = functional.pad(torch.ones(32, 8), (0, 2**16 - 8)).to(dtype).to(device)
    return [
        (torch.empty_like(chances).exponential_().shape, torch.multinomial(chances, 1)) for _ in range(16)
    ]


def _converting_download(device: torch.device, dtype: torch.dtype) -> object:
    return torch.empty(10, dtype=torch.float16)[2:].copy_(numbers(device, dtype, 8))


def _update_of_a_transposed_weight(device: torch.device, dtype: torch.dtype) -> object:
    weight, step = numbers(device, dtype, 8, 6).T, numbers(device, dtype, 6, 8)
    return weight.addcmul_(step, step, value=0.1).addcdiv_(step, step.abs() + 1, value=0.1)


def _boolean_plus_number(device: torch.device, dtype: torch.dtype) -> object:
    counts = torch.arange(8).to(dtype).to(device)
    return (counts > 3) + counts, (counts > 3) + 1


def _clamp_to_a_fraction(device: torch.device, dtype: torch.dtype) -> object:
    counts = torch.arange(8).to(dtype).to(device)
    return counts.clamp(1.5, 5.5), counts.clamp_min(1.5), counts.clamp_max(5.5)


CASES = {
    "long-product": Case(_long_product, torch.float32, f"{_TORCH}/issues/193487"),
    "large-head-backward": Case(_large_head_backward, torch.float32, f"{_TORCH}/issues/177116", False),
    "long-batched-product": Case(_long_batched_product, torch.float32, f"{_TORCH}/issues/195163"),
    "causal-attention-float16": Case(_causal_attention(64), torch.float16, f"{_TORCH}/issues/195910"),
    "causal-attention-bfloat16": Case(_causal_attention(64), torch.bfloat16, f"{_TORCH}/issues/195910"),
    "prefill-attention": Case(_causal_attention(128), torch.float16, f"{_TORCH}/pull/191794"),
    # Where it is wrong, it also writes outside its buffers.
    "decoding-with-long-keys": Case(
        _decoding_with_long_keys, torch.bfloat16, f"{_TORCH}/issues/174861", False
    ),
    "transposed-heads": Case(_attention_on_transposed_heads, torch.float32, f"{_TORCH}/issues/163597"),
    "linear-on-single-rows": Case(_linear_on_single_rows, torch.float32, f"{_TORCH}/pull/188619"),
    "linear-on-a-huge-batch": Case(_linear_on_a_huge_batch, torch.float32, f"{_TORCH}/issues/189495", False),
    "sampling": Case(_sampling, torch.float32, f"{_TORCH}/pull/192621", False),
    "converting-download": Case(_converting_download, torch.float32, f"{_TORCH}/issues/189563"),
    "update-of-a-transposed-weight": Case(_update_of_a_transposed_weight, torch.float32, "Adam's update"),
    "boolean-plus-number": Case(_boolean_plus_number, torch.int64, _VULKAN),
    "clamp-to-a-fraction": Case(_clamp_to_a_fraction, torch.int64, _VULKAN),
}
