"""Which calls get a fused kernel, and what the others cost."""

from __future__ import annotations

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as attention

from anydevice_simulator import releases

_LENGTH = 512


def _keeps_the_scores(
    device: torch.device, dtype: torch.dtype, key_heads: int = 8, mask: Tensor | None = None
) -> bool:
    """Whether backward is left a matrix of every query against every key, for each head."""
    query = torch.randn(1, 8, _LENGTH, 32, device=device, dtype=dtype, requires_grad=True)
    key = torch.randn(1, key_heads, _LENGTH, 32, device=device, dtype=dtype)
    grouping: dict[str, Any] = {} if key_heads == 8 else {"enable_gqa": True}
    saved = []

    def note(tensor: Tensor) -> Tensor:
        saved.append(tensor.numel() >= 8 * _LENGTH**2 and tensor.is_floating_point() and tensor.stride(1) > 0)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        attention(query, key, key, attn_mask=mask, **grouping)
    return any(saved)


def _skip_without_fused_kernels(device: torch.device) -> None:
    card = torch.get_device_module(device).get_device_properties(0)
    fused = releases.ROCM_FUSED_CARDS()
    if not (card.major in (5, 6) if device.type == "mlu" else card.gcnArchName.startswith(fused)):
        pytest.skip("this card has no fused attention by default")


@pytest.mark.of("mps")
def test_training_is_fused_from_its_release_on(device: torch.device) -> None:
    assert _keeps_the_scores(device, torch.float32) != releases.MPS_FUSES_TRAINING()


@pytest.mark.of("mps")
@pytest.mark.skipif(not releases.MPS_KEEPS_PEAK(), reason="this torch keeps no peak for MPS")
def test_inference_builds_no_scores_and_backward_always_does(device: torch.device) -> None:
    query = torch.randn(1, 8, 2 * _LENGTH, 32, device=device)
    scores = 4 * 8 * (2 * _LENGTH) ** 2
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    attention(query, query, query)
    assert (torch.accelerator.max_memory_allocated() - before < scores) == releases.MPS_FUSES_INFERENCE()
    attention(query.requires_grad_(), query, query).sum().backward()
    assert torch.accelerator.max_memory_allocated() - before >= scores


@pytest.mark.of("vulkan", "ocl")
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
@pytest.mark.skipif(not releases.ATTENTION_GROUPS_HEADS(), reason="this torch has no enable_gqa")
def test_grouped_heads_with_a_mask_are_not_fused(device: torch.device) -> None:
    mask = torch.ones(_LENGTH, _LENGTH, dtype=torch.bool, device=device).tril()
    assert _keeps_the_scores(device, torch.float16, key_heads=2, mask=mask)


@pytest.mark.of("mps")
def test_what_becomes_of_dropout_when_no_gradient_is_needed(device: torch.device) -> None:
    query = torch.randn(1, 2, 8, 64, device=device)
    if releases.MPS_DROPOUT_WITHOUT_GRAD() == "refused":
        with pytest.raises(NotImplementedError, match="does not support dropout"):
            attention(query, query, query, dropout_p=0.5)
    else:
        draws = [attention(query, query, query, dropout_p=0.5).cpu() for _ in range(2)]
        assert ("ignored" if torch.equal(*draws) else "applied") == releases.MPS_DROPOUT_WITHOUT_GRAD()
    assert attention(query.requires_grad_(), query, query, dropout_p=0.5).requires_grad


@pytest.mark.parametrize("training", [False, True])
def test_a_fully_masked_row_gives_zeros_or_on_old_torch_nan(training: bool, device: torch.device) -> None:
    query = torch.randn(1, 2, 16, 64, device=device, requires_grad=training)
    mask = torch.ones(16, 16, dtype=torch.bool).tril(-1).to(device)
    if device.type == "mps" and releases.MASKED_ROWS_ARE_ZERO() and not releases.MPS_FUSES_INFERENCE():
        pytest.skip("Metal's own softmax gave NaN for some of these releases (pytorch issue 156707)")
    row = attention(query, query, query, attn_mask=mask)[:, :, 0].cpu()
    assert (row == 0 if releases.MASKED_ROWS_ARE_ZERO() else row.isnan()).all()


def test_is_causal_aligns_top_left(device: torch.device) -> None:
    query, key = torch.randn(1, 2, 4, 64, device=device), torch.randn(1, 2, 16, 64, device=device)
    torch.testing.assert_close(
        attention(query, key, key, is_causal=True)[:, :, 0], key[:, :, 0], atol=1e-2, rtol=0
    )
