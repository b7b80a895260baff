"""Which device sentence-transformers takes when none is named."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ...patching import Condition, Original, Patcher, fix
from .._conditions import NOT_CUDA
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend


@fix(
    "sentence-transformers-device",
    "sentence_transformers",
    prevents="slowness",
    symptom="sentence-transformers runs on the CPU without a word.",
    upstream=f"{SOURCE}/util/environment.py",
    when=[
        NOT_CUDA,
        Condition(
            lambda backend: not (backend.is_known_upstream and backend.shares_host_memory),
            "sentence-transformers finds this device",
        ),
    ],
)
def default_device(library: Any, backend: Backend, patch: Patcher) -> None:
    from ...backends import best_device

    @patch.around(library.util, "get_device_name")
    def name(original: Original) -> str:
        found = original()
        if found != "cpu" or not backend.is_available():
            return found
        if "LOCAL_RANK" in os.environ and backend.card_count() > 1:
            return f"{backend.device_type}:{os.environ['LOCAL_RANK']}"
        return str(best_device())

    owner = next(
        cls for cls in library.SentenceTransformer.__mro__ if "start_multi_process_pool" in vars(cls)
    )

    @patch.around(owner, "start_multi_process_pool")
    def start_pool(original: Original, self: Any, target_devices: Any, **options: Any) -> Any:
        if target_devices is None and backend.is_known_upstream and backend.is_available():
            target_devices = [f"{backend.device_type}:{card}" for card in range(backend.card_count())]
        return original(self, target_devices=target_devices, **options)
