"""Where a sequence's tokens lie in a KV cache, paged or not. All of it is worked out on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import check_batch, read_integers


class CacheLayout(NamedTuple):
    """A cache that is not paged has one page a sequence: its row."""

    pages: Tensor  # (B, pages a sequence)
    page_size: int

    def locate(self, sequences: Sequence[int], places: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Indices into the cache's first two dimensions for `places` (len(sequences), n)."""
        pages = self.pages[list(sequences)].gather(1, places // self.page_size)
        return pages.to(device), (places % self.page_size).to(device)


def read_block_table(block_table: Tensor, cache: Tensor, lengths: Sequence[int], q: Tensor) -> CacheLayout:
    pages = read_integers("block_table", block_table, ("batch", "pages"), q)
    check_batch("block_table", len(pages), len(lengths))
    page_count, page_size = cache.shape[:2]
    if max(lengths, default=0) > pages.shape[1] * page_size:
        raise ValueError(
            f"block_table lists {pages.shape[1]} pages of {page_size} tokens, too few for {max(lengths)}"
        )
    first_places = torch.arange(pages.shape[1], device="cpu") * page_size
    used = pages[first_places < torch.tensor(lengths, device="cpu")[:, None]]
    if ((used < 0) | (used >= page_count)).any():
        raise ValueError(f"block_table names a page outside the cache's {page_count}")
    return CacheLayout(pages, page_size)
