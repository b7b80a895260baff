"""The sizes and layouts of real language models, which torch's own samples never reach."""

from __future__ import annotations

import psutil
import pytest
import torch
from torch.nn import functional

from ._verdict import numbers, verified

_WORDS = 151_936
_FAR = 2**31
_in_each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["float32", "float16", "bfloat16"]
)


@_in_each_dtype
def test_a_large_vocabulary_trains(device: torch.device, dtype: torch.dtype) -> None:
    with verified(device, dtype):
        table = numbers(device, dtype, _WORDS, 16).requires_grad_()
        tokens = torch.linspace(0, _WORDS - 1, 17).long().to(device)
        logits = functional.linear(functional.embedding(tokens, table) / 4, table)
        functional.cross_entropy(logits.float(), tokens.flip(0)).backward()


@_in_each_dtype
def test_a_token_is_chosen_from_a_large_vocabulary(device: torch.device, dtype: torch.dtype) -> None:
    with verified(device, dtype):
        logits = numbers(device, dtype, 2, _WORDS)
        logits.argmax(-1), logits.topk(50)
        logits.sort()[0].softmax(-1).cumsum(-1)
        torch.multinomial(logits.float().softmax(-1), 1)


@_in_each_dtype
@pytest.mark.parametrize("trains", [False, True], ids=["decoding", "training"])
def test_attention_takes_long_keys(device: torch.device, dtype: torch.dtype, trains: bool) -> None:
    with verified(device, dtype):
        query = numbers(device, dtype, 1, 1, 16 if trains else 1, 64).requires_grad_(trains)
        key, value = (
            numbers(device, dtype, 1, 1, 40_001 + n, 64)[:, :, n:].requires_grad_(trains) for n in (0, 1)
        )
        out = functional.scaled_dot_product_attention(query, key, value)
        if trains:
            out.backward(query.detach())


@_in_each_dtype
def test_a_layer_works_on_strided_views(device: torch.device, dtype: torch.dtype) -> None:
    with verified(device, dtype):
        fused = numbers(device, dtype, 2, 33, 3 * 128).requires_grad_()
        query, key, value = (part.unflatten(-1, (2, 64)).transpose(1, 2) for part in fused.chunk(3, -1))
        query = torch.cat([-query[..., 32:], query[..., :32]], -1) * key[:1, :1].sin()
        out = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        out = functional.layer_norm(out.transpose(1, 2).flatten(2)[:, ::2], [128])
        (functional.silu(out[..., ::2]) * functional.gelu(out[..., 1::2])).square().mean().backward()


@_in_each_dtype
def test_a_cache_is_written_through_views(device: torch.device, dtype: torch.dtype) -> None:
    with verified(device, dtype):
        cache, new = (
            numbers(device, dtype, 2, 2, 300, 64),
            numbers(device, dtype, 2, 3, 2, 64).transpose(1, 2),
        )
        cache.index_copy_(2, torch.tensor([5, 6, 299]).to(device), new)
        cache[:, :, 7:10] = new
        torch.mul(new, 2, out=cache[:, :, 20:26:2])
        torch.mm(new[0, 0].T, new[1, 1], out=cache[0, 0, 100:228:2])
        cache[..., ::2].mul_(2).add_(1).clamp_(max=2).normal_()


def test_elements_beyond_32_bits_are_reached(device: torch.device) -> None:
    """The verifier reads its inputs by the device's copy, so here the values are known beforehand too."""
    size = _FAR + 2**12
    if psutil.virtual_memory().available < 3 * size:
        pytest.skip("this machine has too little free memory")
    try:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        pytest.skip(f"the device has no room for 2 GiB: {error}")
    values = (torch.arange(2**12) % 100).to(torch.uint8).view(64, 64)
    far = memory[_FAR:].view(64, 64)
    with verified(device):
        memory[: 2**12].copy_(torch.zeros(2**12, dtype=torch.uint8))
        far.copy_(values)
        results = [far + 1, far.T.contiguous(), far.float().sum(0), memory[: 2**12]]
    expected = [values + 1, values.T, values.float().sum(0), torch.zeros(2**12, dtype=torch.uint8)]
    torch.testing.assert_close([result.cpu() for result in results], expected)
