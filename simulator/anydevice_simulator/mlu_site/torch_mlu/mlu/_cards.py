"""Counting and naming cards."""

from __future__ import annotations

import torch

from anydevice_simulator import cards

Card = torch.device | str | int | None


def device_count() -> int:
    """Starts no driver: the real one asks the management library."""
    return cards.count()


def index_of(card: Card) -> int:
    """Starts the driver, as does every call that names a card."""
    torch.get_device_module("mlu")._lazy_init()
    if isinstance(card, str | torch.device):
        device = torch.device(card)
        if device.type != "mlu":
            raise ValueError(f"Expected a mlu device, but got: {device}")
        card = device.index
    return cards.current() if card is None else card
