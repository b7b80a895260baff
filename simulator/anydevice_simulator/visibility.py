"""How many cards the `*_VISIBLE_DEVICES` variables leave."""

from __future__ import annotations

import itertools
import os


def visible_cards(cards: int, *variables: str) -> int:
    """The first variable that is set decides. As on hardware, a bad entry ends the list."""
    for variable in variables:
        if variable in os.environ:
            entries = (entry.strip() for entry in os.environ[variable].split(","))
            return len(set(itertools.takewhile(set(map(str, range(cards))).__contains__, entries)))
    return cards
