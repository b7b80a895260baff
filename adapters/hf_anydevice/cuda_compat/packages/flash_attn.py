"""flash_attn: its attention, rotary embeddings, norms and loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import attention
from ...attention import bert_padding
from ...attention._rotary import apply_rotary_emb
from . import _norms, _rotary, refuse

# The release whose signatures and semantics these are.
VERSION = "2.8.3"


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the part of it that punishes large logits."""
    if process_group is not None:
        refuse("flash_attn's loss over a vocabulary that is split between cards")
    logits = _norms.widened(logits) if logit_scale == 1 else _norms.widened(logits) * logit_scale
    losses = torch.nn.functional.cross_entropy(
        logits, labels.long(), ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    if not lse_square_scale:
        return losses, torch.zeros_like(losses)
    penalties = lse_square_scale * logits.logsumexp(-1).square() * (labels != ignore_index)
    return losses + penalties, penalties.detach()


class CrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        *,
        return_z_loss: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "none", "sum"):
            raise NotImplementedError(f"reduction is 'mean', 'none' or 'sum', not {reduction!r}")
        self.ignore_index, self.reduction, self.return_z_loss = ignore_index, reduction, return_z_loss
        self._options = options

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        both = cross_entropy_loss(input, target, ignore_index=self.ignore_index, **self._options)
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            both = both[0].sum() / count, both[1].sum() / count
        return both if self.return_z_loss else both[0]


def _named(module: object, *names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names}


_FUNCTIONS = _named(attention, *(name for name in attention.__all__ if name.startswith("flash_attn")))
_OF_RELEASE_1 = {name.replace("varlen", "unpadded"): function for name, function in _FUNCTIONS.items()}
_TURNING = ("RotaryEmbedding", "apply_rotary_emb_kv_", "apply_rotary_emb_qkv_", "apply_rotary_emb_torch")
CONTENTS: dict[str, dict[str, object]] = {
    "flash_attn": _FUNCTIONS | {"__version__": VERSION},
    "flash_attn.flash_attn_interface": _FUNCTIONS | _OF_RELEASE_1,
    "flash_attn.bert_padding": _named(bert_padding, *bert_padding.__all__),
    "flash_attn.layers.rotary": _named(_rotary, *_TURNING)
    | dict.fromkeys(("apply_rotary_emb", "apply_rotary_emb_func"), apply_rotary_emb),
    "flash_attn.losses.cross_entropy": {"CrossEntropyLoss": CrossEntropyLoss},
    "flash_attn.ops.layer_norm": _norms.LAYER,
    "flash_attn.ops.rms_norm": _norms.RMS,
    "flash_attn.ops.triton.cross_entropy": {"cross_entropy_loss": cross_entropy_loss},
    "flash_attn.ops.triton.layer_norm": _norms.TRITON,
    "flash_attn.ops.triton.rotary": _named(_rotary, "apply_rotary"),
}
