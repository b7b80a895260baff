"""The `torch.cuda` that the script sees. Its memory figures and streams have files of their own."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._messages import NeedsNvidia, warn_once
from ...patching import Original, Patcher
from . import _memory, _streams
from ._callers import add_library, show
from ._devices import CudaFunctions, Devices, rewrite_arguments
from ._nvidia_only import why_not_redirected

# Scripts parse it, and compare it with the release that brought bfloat16 or flash attention.
_CUDA_RELEASE = "12.4"
_NVIDIA_ONLY = {
    "CUDA graphs": ("CUDAGraph", "graph", "graph_pool_handle", "make_graphed_callables"),
    "CUDA's own handles": ("ExternalStream", "cudart", "current_blas_handle", "get_stream_from_external"),
    "CUDA's allocator": ("CUDAPluggableAllocator", "MemPool", "caching_allocator_alloc", "memory_snapshot"),
    "NVIDIA's management library": ("clock_rate", "memory_usage", "power_draw", "temperature", "utilization"),
}


def install(devices: Devices, patch: Patcher) -> None:
    backend = devices.backend
    # This loads a plug-in that is installed but not yet imported. It must meet the true torch.cuda.
    if not hasattr(torch, devices.type):
        backend.card_count()
    add_library(getattr(backend.module, "__module__", backend.module.__name__).partition(".")[0])

    shown = redirects(devices)
    # Timing loops call it often and it answers no question, so every caller gets the same function.
    patch.set(torch.cuda, "synchronize", synchronizer(devices))
    show(torch.cuda, shown, patch)
    for module in (torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs):
        show(module, {name: value for name, value in shown.items() if name in vars(module)}, patch)
    show(torch.version, {"cuda": _CUDA_RELEASE}, patch)
    show(torch.backends.cuda, {"is_built": lambda: True}, patch)
    _memory.catch_out_of_memory(backend, patch)
    _ignore_nsight_marks(patch)
    _translate_neutral_calls(devices, patch)

    @patch.around(torch.cuda, "_lazy_init")
    def explain(original: Original) -> NoReturn:
        raise NeedsNvidia(why_not_redirected(backend))


def redirects(devices: Devices) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: _refusal(name, what, devices.type) for what, names in _NVIDIA_ONLY.items() for name in names
    }
    for part in (_Cards(devices), _Random(devices), _memory.Memory(devices)):
        found.update((name, getattr(part, name)) for name in dir(part) if not name.startswith("_"))
    found.update(_streams.redirects(devices))
    return found


@dataclasses.dataclass(frozen=True)
class _Properties:
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


class _Cards(CudaFunctions):
    def is_available(self) -> bool:
        return self._devices.count > 0

    def device_count(self) -> int:
        return self._devices.count

    def init(self) -> None:
        torch.empty(0, device=self._devices["cuda"])

    def is_initialized(self) -> bool:
        return getattr(self._module, "is_initialized", self.is_available)()

    def current_device(self) -> int:
        return self._devices.card()

    def set_device(self, device: Any) -> None:
        if not _means_no_change(device):
            card = self._devices.card(device)
            if hasattr(self._module, "set_device"):
                self._module.set_device(card)

    @contextlib.contextmanager
    def device(self, device: Any) -> Iterator[None]:
        previous = -1 if _means_no_change(device) else self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(previous)

    def device_of(self, obj: Any) -> contextlib.AbstractContextManager[None]:
        return self.device(obj.device if self._backend.owns(obj.device) else -1)

    def can_device_access_peer(self, device: Any, peer_device: Any) -> bool:
        cards = self._devices.card(device), self._devices.card(peer_device)
        return hasattr(self._module, "can_device_access_peer") and self._module.can_device_access_peer(*cards)

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return self.is_available() and self._backend.why_no_autocast(torch.bfloat16) is None

    def is_tf32_supported(self) -> bool:
        return self._backend.has_tf32()

    def get_device_name(self, device: Any = None) -> str:
        return self.get_device_properties(device).name

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        """On NVIDIA's scale, where scripts read 8 as "has bfloat16". A vendor's own numbers would mislead."""
        self._devices.card(device)
        return (8, 0) if self.is_bf16_supported() else (7, 0)

    def get_arch_list(self) -> list[str]:
        return ["sm_{}{}".format(*self.get_device_capability())] if self.is_available() else []

    def get_device_properties(self, device: Any = None) -> _Properties:
        card = self._devices.card(device)
        own = getattr(self._module, "get_device_properties", lambda card: None)(card)
        name = getattr(own, "name", None) or self._backend.description()
        cores = getattr(own, "multi_processor_count", 1)
        total = self._backend.total_memory(self._devices[card]) or 0
        return _Properties(name, *self.get_device_capability(card), total, cores)


class _Random(CudaFunctions):
    def manual_seed(self, seed: int) -> None:
        if self._devices.count:
            (getattr(self._module, "manual_seed", None) or self._module.manual_seed_all)(int(seed))

    def manual_seed_all(self, seed: int) -> None:
        if self._devices.count:
            (getattr(self._module, "manual_seed_all", None) or self._module.manual_seed)(int(seed))

    def seed(self) -> None:
        self.manual_seed(torch.Generator().seed())

    def seed_all(self) -> None:
        self.manual_seed_all(torch.Generator().seed())

    def initial_seed(self) -> int:
        if hasattr(self._module, "initial_seed"):
            return self._module.initial_seed()
        return torch.Generator(self._devices["cuda"]).set_state(self.get_rng_state()).initial_seed()

    def get_rng_state(self, device: Any = "cuda") -> Tensor:
        card = self._devices.card(device)
        if (states := self._backend.rng_states()) is None:
            raise NeedsNvidia(
                f"The state of the {self._devices.type} generator cannot be read. Save the seed instead."
            )
        return states[card]

    def get_rng_state_all(self) -> list[Tensor]:
        return [self.get_rng_state(card) for card in range(self._devices.count)]

    def set_rng_state(self, new_state: Tensor, device: Any = "cuda") -> None:
        card = self._devices.card(device)
        if new_state.numel() == self.get_rng_state(card).numel():
            self._backend.set_rng_state(new_state, card)
            return
        warn_once(
            f"this random state was saved on another kind of device, so {self._devices.type} is seeded "
            "from it. The run is repeatable, but draws other numbers than it would have there."
        )
        digest = hashlib.sha256(bytes(new_state.tolist())).digest()
        with _Cards(self._devices).device(card):
            self.manual_seed(int.from_bytes(digest[:7], "little"))

    def set_rng_state_all(self, new_states: Iterable[Tensor]) -> None:
        # A checkpoint from a machine with more cards has states to spare.
        for card, state in zip(range(self._devices.count), new_states, strict=False):
            self.set_rng_state(state, card)


def synchronizer(devices: Devices) -> Callable[..., None]:
    module = devices.backend.module

    def synchronize(device: Any = None) -> None:
        if device is None:
            return module.synchronize()
        card = devices.card(device)
        return module.synchronize(card) if devices.count > 1 else module.synchronize()

    return synchronize


def _means_no_change(device: Any) -> bool:
    return device is None or (isinstance(device, int) and device < 0)


def _refusal(name: str, what: str, device_type: str) -> type:
    """Raises when called. It is a class, so that annotations and `isinstance` can still name it."""

    def refuse(cls: type, *arguments: Any, **options: Any) -> NoReturn:
        raise NeedsNvidia(
            f"torch.cuda.{name} needs {what}, for which hf-anydevice has no substitute on {device_type}. "
            "Turn off the option of the script that uses it."
        )

    return type(name, (), {"__new__": refuse, "__module__": "torch.cuda"})


def _nothing(*arguments: Any, **options: Any) -> int:
    return 0


@contextlib.contextmanager
def _no_range(*arguments: Any, **options: Any) -> Iterator[None]:
    yield


NSIGHT_MARKS: dict[str, object] = {
    **dict.fromkeys(("mark", "range_end", "range_pop", "range_push", "range_start"), _nothing),
    "range": _no_range,
}


def _ignore_nsight_marks(patch: Patcher) -> None:
    """They do nothing, as on NVIDIA when no profiler is attached."""
    show(torch.cuda.nvtx, NSIGHT_MARKS, patch)
    show(torch.cuda.profiler, {"start": _nothing, "stop": _nothing, "profile": _no_range}, patch)
    show(torch.cuda, {"set_sync_debug_mode": _nothing, "get_sync_debug_mode": _nothing}, patch)


def _translate_neutral_calls(devices: Devices, patch: Patcher) -> None:
    """These functions serve any device, but the script may pass them a CUDA one."""
    rewrite_arguments(patch, torch.random, "fork_rng", device_type=devices.kind, devices=devices.each_like)
    if hasattr(torch, "accelerator"):
        helpers = importlib.import_module("torch.accelerator._utils")
        rewrite_arguments(patch, helpers, "_get_device_index", device=devices.like)
