"""Which calls get a fused kernel, and what the others cost."""

from __future__ import annotations

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attention

_LENGTH = 512


def _keeps_the_scores(
    device: torch.device, dtype: torch.dtype, key_heads: int = 8, mask: Tensor | None = None
) -> bool:
    """Whether backward is left a matrix of every query against every key, for each head."""
    query = torch.randn(1, 8, _LENGTH, 32, device=device, dtype=dtype, requires_grad=True)
    key = torch.randn(1, key_heads, _LENGTH, 32, device=device, dtype=dtype)
    saved = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.numel() >= 8 * _LENGTH**2 and tensor.dtype == torch.float32)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        attention(query, key, key, attn_mask=mask, enable_gqa=key_heads != 8)
    return any(saved)


def _skip_without_fused_kernels(device: torch.device) -> None:
    card = torch.get_device_module(device).get_device_properties(0)
    fused = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
    if not (card.major in (5, 6) if device.type == "mlu" else card.gcnArchName.startswith(fused)):
        pytest.skip("this card has no fused attention by default")


@pytest.mark.of("mps", "vulkan", "ocl")
def test_training_keeps_the_whole_score_matrix(device: torch.device) -> None:
    assert _keeps_the_scores(device, torch.float32)


@pytest.mark.of("rocm", "mlu")
def test_half_precision_training_is_fused(device: torch.device) -> None:
    _skip_without_fused_kernels(device)
    assert not _keeps_the_scores(device, torch.float16)


@pytest.mark.of("rocm", "mlu")
def test_float32_is_fused_except_on_mlu(device: torch.device) -> None:
    _skip_without_fused_kernels(device)
    assert _keeps_the_scores(device, torch.float32) == (device.type == "mlu")


@pytest.mark.of("rocm", "mlu")
def test_grouped_heads_with_a_mask_are_not_fused(device: torch.device) -> None:
    mask = torch.ones(_LENGTH, _LENGTH, dtype=torch.bool, device=device).tril()
    assert _keeps_the_scores(device, torch.float16, key_heads=2, mask=mask)


@pytest.mark.of("mps")
def test_dropout_is_refused_when_no_gradient_is_needed(device: torch.device) -> None:
    query = torch.randn(1, 2, 8, 64, device=device)
    with pytest.raises(NotImplementedError, match="does not support dropout"):
        attention(query, query, query, dropout_p=0.5)
    assert attention(query.requires_grad_(), query, query, dropout_p=0.5).requires_grad


@pytest.mark.parametrize("training", [False, True])
def test_a_fully_masked_row_gives_zeros(training: bool, device: torch.device) -> None:
    query = torch.randn(1, 2, 16, 64, device=device, requires_grad=training)
    mask = torch.ones(16, 16, dtype=torch.bool).tril(-1).to(device)
    assert attention(query, query, query, attn_mask=mask)[:, :, 0].abs().sum().item() == 0


def test_is_causal_aligns_top_left(device: torch.device) -> None:
    query, key = torch.randn(1, 2, 4, 64, device=device), torch.randn(1, 2, 16, 64, device=device)
    torch.testing.assert_close(
        attention(query, key, key, is_causal=True)[:, :, 0], key[:, :, 0], atol=1e-2, rtol=0
    )
