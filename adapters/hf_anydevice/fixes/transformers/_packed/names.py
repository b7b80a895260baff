"""Where transformers would put a checkpoint's tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Found(NamedTuple):
    target: str
    # What rearranges the tensor on its way, if anything, and which of its inputs the tensor is.
    converter: Any = None
    position: int = 0


class Names:
    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self.shapes, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, WeightConverter)]
        self._by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}

    def find(self, name: str) -> Found | None:
        target, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.shapes
        )
        if target not in self.shapes:
            return Found(name) if name in self.shapes else None
        if pattern is None:
            return Found(target)
        converter = self._by_pattern[pattern]
        return Found(target, converter, converter.source_patterns.index(pattern))
