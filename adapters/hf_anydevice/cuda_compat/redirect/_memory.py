"""`torch.cuda`'s memory figures, from whatever the device's runtime keeps."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..._messages import warn_once
from ...backends import Backend
from ...patching import Original, Patcher
from ._callers import called_by_script, show
from ._devices import CudaFunctions


class Memory(CudaFunctions):
    def empty_cache(self) -> None:
        if self._devices.count:
            self._backend.empty_cache()

    def ipc_collect(self) -> None:
        """Only CUDA shares memory between processes, so there is none to collect."""

    def memory_allocated(self, device: Any = None) -> int:
        return self._figure("memory_allocated", device, self._backend.allocated_memory)

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._figure("max_memory_allocated", device, self._peak)

    def memory_reserved(self, device: Any = None) -> int:
        held = getattr(self._module, "driver_allocated_memory", self._backend.allocated_memory)
        return self._figure("memory_reserved", device, held)

    def max_memory_reserved(self, device: Any = None) -> int:
        def estimate() -> int:
            return max(self.memory_reserved(device), self.max_memory_allocated(device))

        return self._figure("max_memory_reserved", device, estimate)

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        card = self._devices.card(device)
        if hasattr(self._module, "reset_peak_memory_stats"):
            self._module.reset_peak_memory_stats(card)
        else:
            self._backend.reset_peak_memory()

    def reset_accumulated_memory_stats(self, device: Any = None) -> None:
        if hasattr(self._module, "reset_accumulated_memory_stats"):
            self._module.reset_accumulated_memory_stats(self._devices.card(device))

    memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        memory = self._backend.memory(self._devices.card(device))
        return (self._unknown(), 0) if memory is None else (memory.free, memory.total)

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        allocated = {"current": self.memory_allocated(device), "peak": self.max_memory_allocated(device)}
        reserved = {"current": self.memory_reserved(device), "peak": self.max_memory_reserved(device)}
        kinds = {"active": allocated, "allocated": allocated, "reserved": reserved}
        stats = {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in kinds[kind].items()}
        if hasattr(self._module, "memory_stats"):
            stats.update(self._module.memory_stats(self._devices.card(device)))
        return stats

    def memory_summary(self, device: Any = None, abbreviated: bool = False) -> str:
        figures = {
            "Allocated": self.memory_allocated(device),
            "Peak allocated": self.max_memory_allocated(device),
            "Reserved": self.memory_reserved(device),
            "Total": self.mem_get_info(device)[1],
        }
        rows = (f"{label:<16}{size / 2**20:>12,.1f} MiB" for label, size in figures.items())
        return "\n".join([f"Memory of {self._devices[self._devices.card(device)]}", *rows])

    def set_per_process_memory_fraction(self, fraction: float, device: Any = None) -> None:
        card = self._devices.card(device)
        if not hasattr(self._module, "set_per_process_memory_fraction"):
            warn_once(f"{self._devices.type} cannot limit a process's memory, so the limit is ignored.")
        elif self._devices.count == 1:  # a runtime for one card takes no number
            self._module.set_per_process_memory_fraction(fraction)
        else:
            self._module.set_per_process_memory_fraction(fraction, card)

    def _figure(self, name: str, device: Any, otherwise: Any) -> int:
        if not self._devices.count:
            return 0
        if hasattr(self._module, name):
            return getattr(self._module, name)(*() if device is None else (self._devices.card(device),))
        if device is not None:
            self._devices.card(device)  # a card that is not there is refused
        return self._unknown() if (size := otherwise()) is None else size

    def _peak(self) -> int | None:
        if (peak := self._backend.peak_memory()) is None and self._backend.allocated_memory() is not None:
            warn_once(
                f"this torch keeps no memory peak for {self._devices.type}; the present use is reported."
            )
            return self._backend.allocated_memory()
        return peak

    def _unknown(self) -> int:
        warn_once(f"{self._devices.type} does not report its memory, so torch.cuda's figures read 0.")
        return 0


def catch_out_of_memory(backend: Backend, patch: Patcher) -> None:
    """Make `except torch.cuda.OutOfMemoryError` work where the device raises a plain RuntimeError.

    Python evaluates that name while the error is in flight, so it can name the class of this very error.
    """
    own = torch.cuda.OutOfMemoryError

    def matching(module: object) -> type[BaseException]:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, own) and backend.is_out_of_memory(error):
            return type(error)
        return own

    show(torch.cuda, {"OutOfMemoryError": property(matching)}, patch)
    # `show` would slow down every `torch.x`. Python asks `__getattr__` only for a name that is missing.
    if vars(torch).pop("OutOfMemoryError", None) is None:
        return
    patch.on_undo(lambda: vars(torch).update(OutOfMemoryError=own))
    stock: Original = vars(torch)["__getattr__"]

    def find(name: str) -> Any:
        # torch mutes its own uses of these by the caller's module, which is now this one.
        if name in torch._deprecated_attrs:
            return torch._deprecated_attrs[name]()
        if name != "OutOfMemoryError":
            return stock(name)
        return matching(torch) if called_by_script() else own

    patch.set(torch, "__getattr__", find)
