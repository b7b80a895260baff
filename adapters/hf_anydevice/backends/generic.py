"""Any device in torch's plug-in slot (PrivateUse1). What it can do is asked or probed, never assumed."""

from __future__ import annotations

import functools
import sys
from typing import Any, Literal

import torch
from torch import Tensor

from .._messages import warn_once
from . import _opencl, _slot, probes
from .base import Backend, Hardware, Memory

# What drivers that compute on the CPU call themselves.
_SOFTWARE_RENDERERS = ("llvmpipe", "lavapipe", "swiftshader", "basic render", "software rasterizer")


class Generic(Backend):
    """Serves a plug-in as it is. A vendor's subclass names it, and may state what cannot be probed."""

    # The module whose import registers the device, and what to tell a user who lacks it or its driver.
    runtime: str | None = None
    how_to_install = "Its maker's instructions say how to install it."
    how_to_get_a_device = "Check that the device's driver is installed."

    is_known_upstream = False
    converts_float8 = False
    out_of_memory_texts: tuple[str, ...] = ("out of memory",)

    # Whether HF_ANYDEVICE_DEVICE names this backend, and the card that it names.
    is_named = False
    named_card: int | None = None

    def is_present(self) -> bool:
        return _slot.occupant() == self.device_type

    def load(self) -> None:
        if self.runtime is not None:
            _slot.load(self.device_type, self.runtime, self.how_to_install)

    @property
    def distributed_backend(self) -> str | None:  # type: ignore[override]
        if not torch.distributed.is_available():
            return None
        return torch.distributed.Backend.default_device_backend_map.get(self.device_type)

    @property
    def raises_on_missing_operators(self) -> bool:  # type: ignore[override]
        return not probes.has_fallback()

    @property
    def has_autocast(self) -> bool:  # type: ignore[override]
        return probes.has_autocast()

    @property
    def pins_memory(self) -> bool:  # type: ignore[override]
        """Unlike the other attributes, this one may start the driver."""
        return probes.pins_memory()

    def is_available(self) -> bool:
        """Whether work that names no device goes here. A tensor can be sent to any card all the same."""
        return bool(self.cards)

    def seems_idle(self) -> bool:
        """Only the driver can tell a GPU from a software renderer, so someone must have asked it before."""
        return bool(vars(self).get("cards")) and not self.allocated_memory()

    def default_device(self) -> torch.device:
        return torch.device(self.device_type, self.cards[0])

    @functools.cached_property
    def cards(self) -> list[int]:
        """The cards that may be chosen for the user, best first."""
        if not self.is_named and (torch.cuda.is_available() or torch.backends.mps.is_available()):
            return []
        if problem := self.why_no_device():
            if self.is_named:
                warn_once(f"{problem} Going on without it.")
            return []
        if self.named_card is not None:
            self._ask("set_device", self.named_card)  # so that a device without an index means it too
            return [self.named_card]
        if self.card_name(0) is None:
            return [0]  # the others could be anything, the CPU too
        hardware = [card for card in range(self.card_count()) if not self.is_software_renderer(card)]
        return hardware or ([0] if self.is_named else [])

    def why_no_device(self) -> str | None:
        """What to tell the user if the plug-in has no device, or not the one that was named."""
        if not self._has_card(0):
            return f"the {self.device_type} plug-in finds no device. {self.how_to_get_a_device}"
        if self.named_card is not None and not self._has_card(self.named_card):
            last = f"{self.device_type}:{self.card_count() - 1}"
            return f"HF_ANYDEVICE_DEVICE names card {self.named_card}, and the last one is {last}."
        return None

    def card_count(self) -> int:
        count = self._ask("device_count")
        return probes.count_cards(self.device_type) if count is None else count

    def card_name(self, card: int) -> str | None:
        name = self._ask("get_device_name", card)
        return name or getattr(self._ask("get_device_properties", card), "name", None)

    def is_software_renderer(self, card: int | None = None) -> bool:
        """False too where the plug-in does not say what its cards are."""
        name = self.card_name(self._card_in_use if card is None else card) if self._has_card(0) else None
        return any(word in (name or "").lower() for word in _SOFTWARE_RENDERERS)

    def description(self) -> str:
        if not self._has_card(0):
            return f"{self.device_type}, with no device"
        return self.card_name(self._card_in_use) or f"{self.device_type}:{self._card_in_use}"

    def hardware(self, card: int) -> Hardware:
        properties = self._ask("get_device_properties", card)
        release = getattr(sys.modules.get(self.runtime or ""), "__version__", "")
        driver = f"{self.runtime} {release}, driver {getattr(properties, 'driver_version', 'unknown')}"
        return Hardware(self.card_name(card) or f"{self.device_type}:{card}", driver=driver)

    def synchronize(self) -> None:
        if hasattr(self.module, "synchronize"):
            self.module.synchronize()
        else:
            torch.empty(1, device=self.device_in_use).cpu()  # a copy to the host waits for the queue

    def rng_states(self) -> list[Tensor] | None:
        if (states := self._ask("get_rng_state_all")) is not None:
            return states
        if not hasattr(self.module, "get_rng_state"):
            return None
        return [self.module.get_rng_state(card) for card in range(self.card_count())]

    def why_no_autocast(self, dtype: torch.dtype) -> str | None:
        name = str(dtype).removeprefix("torch.")
        if not self.has_autocast:
            return f"the {self.device_type} plug-in has no autocast"
        if dtype not in self.autocast_dtypes():
            return f"the {self.device_type} plug-in has no {name} on {self.description()}"
        if dtype == torch.float16 and not probes.scales_loss(self.device_in_use):
            return f"the {self.device_type} plug-in cannot run the loss scaler that {name} needs"
        return None

    def autocast_dtypes(self) -> list[torch.dtype]:
        listed = self._ask("get_amp_supported_dtype")
        return probes.autocast_dtypes(self.device_in_use) if listed is None else listed

    def float64(self) -> Literal["true", "rounded", "refused"]:
        return probes.float64(self.device_in_use)

    def holds_float64(self) -> bool:
        return probes.holds_float64(self.device_in_use)

    def fuses_adamw(self) -> bool:
        """Starts no driver."""
        return probes.has_kernel("_fused_adamw_")

    def memory(self, device: torch.device | int | None = None) -> Memory | None:
        card = self._card_of(device)
        if (figures := self._ask("mem_get_info", card)) is None:
            return None
        return Memory(min(figures[0] + (self.cached_memory(card) or 0), figures[1]), figures[1])

    def total_memory(self, device: torch.device) -> int | None:
        properties = self._ask("get_device_properties", self._card_of(device))
        if (total := getattr(properties, "total_memory", None)) is not None:
            return total
        memory = self.memory(device)
        return None if memory is None else memory.total

    def allocated_memory(self) -> int | None:
        return self._ask("memory_allocated")

    def cached_memory(self, *card: int) -> int | None:
        reserved, allocated = self._ask("memory_reserved", *card), self._ask("memory_allocated", *card)
        return None if reserved is None or allocated is None else reserved - allocated

    def peak_memory(self) -> int | None:
        return self._ask("max_memory_allocated")

    def reset_peak_memory(self) -> None:
        self._ask("reset_peak_memory_stats")

    def empty_cache(self) -> None:
        self._ask("empty_cache")

    def fuses_attention(self, *call: Any, **options: Any) -> bool:
        return probes.has_kernel("_fused_sdp_choice") and super().fuses_attention(*call, **options)

    @property
    def _card_in_use(self) -> int:
        return self.cards[0] if self.cards else 0

    @property
    def device_in_use(self) -> torch.device:
        return torch.device(self.device_type, self._card_in_use)

    def _card_of(self, device: torch.device | int | None) -> int:
        card = device.index if isinstance(device, torch.device) else device
        return self._card_in_use if card is None else card

    def _has_card(self, card: int) -> bool:
        if (available := self._ask("is_available")) is None:
            available = probes.allocates(self.device_type, 0)
        return available and (card == 0 or card < self.card_count())

    def _ask(self, function: str, *arguments: object) -> Any:
        """The plug-in's answer, or None if it has no such function."""
        found = getattr(self.module, function, None)
        return None if found is None else found(*arguments)


class Vulkan(Generic):
    name = device_type = "vulkan"
    runtime = "torchvulkan"
    has_errata = True
    how_to_get_a_device = (
        "Install the GPU's Vulkan 1.3 driver (Debian and Ubuntu: `apt install mesa-vulkan-drivers`); "
        "`vulkaninfo --summary` should then list it."
    )

    @property
    def how_to_install(self) -> str:  # type: ignore[override]
        from .._installer import install_line

        return f"Install it with `{install_line('torchvulkan')}`; it needs torch 2.10 or later."


class OpenCl(Generic):
    name = device_type = "ocl"
    runtime = "pytorch_ocl"
    how_to_install = (
        "Install the wheel for your torch and Python from "
        "https://github.com/artyom-beilis/pytorch_dlprim/releases, or build it there."
    )
    how_to_get_a_device = "Install the GPU's OpenCL driver; `clinfo --list` should then list it."
    has_errata = True
    # The OpenCL bindings report a failed call by its name alone, or by its code.
    out_of_memory_texts = (
        *Generic.out_of_memory_texts,
        "clCreateBuffer",
        "CL_MEM_OBJECT_ALLOCATION_FAILURE",
        "CL_INVALID_BUFFER_SIZE",
        "CL_OUT_OF_RESOURCES",
    )

    def card_name(self, card: int) -> str | None:
        known = _opencl.cards().get(card)
        return known.name if known else super().card_name(card)

    def is_software_renderer(self, card: int | None = None) -> bool:
        known = _opencl.cards().get(self._card_of(card))
        return known.is_cpu if known else super().is_software_renderer(card)

    def total_memory(self, device: torch.device) -> int | None:
        known = _opencl.cards().get(self._card_of(device))
        return known.memory if known else super().total_memory(device)


@functools.cache
def for_unknown_plugin(device_type: str) -> Generic:
    backend = Generic()
    backend.name = backend.device_type = device_type
    return backend
