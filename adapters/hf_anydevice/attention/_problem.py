"""What the kernels are asked, and what they answer.

Inside the package q is (B, Lq, H, D), k is (B, Lk, Hk, D) and v is (B, Lk, Hk, Dv).
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Band(NamedTuple):
    """Query i stands at key i + offset, and sees `left` keys before it and `right` after. -1 is all."""

    offset: int
    left: int
    right: int

    def keys_seen(self, first_query: int, query_stop: int, key_count: int) -> tuple[int, int]:
        """The start and stop of the keys that any of these queries sees."""
        start = 0 if self.left < 0 else max(0, first_query + self.offset - self.left)
        stop = key_count if self.right < 0 else min(key_count, query_stop + self.offset + self.right)
        return start, stop

    def simplified(self, query_count: int, key_count: int) -> Band:
        """The same band without the limits that hide nothing."""
        left = -1 if self.left >= query_count - 1 + self.offset else self.left
        right = -1 if self.right >= key_count - 1 - self.offset else self.right
        return Band(self.offset, left, right)


class Options(NamedTuple):
    scale: float
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    dropout_p: float = 0.0
    slopes: Tensor | None = None  # (1 or B, H)
    sinks: Tensor | None = None  # (H,)
    wants_lse: bool = False
    wants_weights: bool = False
    deterministic: bool = False


class Result(NamedTuple):
    out: Tensor  # (B, Lq, H, Dv)
    lse: Tensor | None = None  # (B, H, Lq)
    weights: Tensor | None = None  # (B, H, Lq, Lk), with the sign bit set where dropped

    def with_probs(self) -> tuple[Tensor, Tensor, Tensor]:
        """What flash_attn returns for `return_attn_probs=True`."""
        assert self.lse is not None
        return self.out, self.lse, self.out.new_empty(0) if self.weights is None else self.weights
