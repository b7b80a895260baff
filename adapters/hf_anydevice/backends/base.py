"""What a device can do, and how to ask it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._releases import is_older
from . import probes

_HAS_GQA = not is_older("torch", "2.5")


class Memory(NamedTuple):
    """Bytes on one card. What torch has cached but does not use counts as free."""

    free: int
    total: int


class Hardware(NamedTuple):
    """What decides, beside torch's release, which kernels a card runs."""

    # Such as "M2 Max" or "gfx1100".
    chip: str
    # The release of macOS or of ROCm. Empty where the device has no such thing.
    system: str = ""
    # Whatever else tells one driver from another.
    driver: str = ""


class Backend:
    """The defaults suit a runtime modelled on `torch.cuda`; a subclass states where its own differs.

    Attributes and `is_present` start no driver, so a fix may use them during an import. The other methods may
    start it, and belong inside the wrappers.
    """

    name: str
    device_type: str
    # Whether transformers and accelerate have heard of this device type at all.
    is_known_upstream = True
    # Whether the device is NVIDIA's in name only, so that NVIDIA's libraries and switches do not reach it.
    poses_as_cuda = False
    # True while `hf-anydevice run` sends whatever names CUDA to this device.
    is_redirected_to = False
    # torch.distributed's backend for tensors on the device, if it has one.
    distributed_backend: str | None = None
    # While this variable is 1, the runtime's `is_available` leaves forked children usable.
    fork_safe_variable: str | None = None
    # A GPU built into the processor: there is one, and its memory is the machine's.
    shares_host_memory = False
    # Words that its out-of-memory errors hold. Any `torch.OutOfMemoryError` counts as well.
    out_of_memory_texts: tuple[str, ...] = ()
    pins_memory = True
    # Whether autocast exists for it at all. `why_no_autocast` answers for one dtype on this card.
    has_autocast = True
    converts_float8 = True
    # Whether a non-blocking copy keeps its source alive until it has been read.
    copies_safely_without_blocking = True
    copies_safely_from_threads = True
    # Whether its module has what `torch.utils.checkpoint` looks for before it saves a generator's state.
    replays_rng_in_checkpoints = True
    # Whether model code, written before the device had autocast, names the CPU in its place.
    is_taken_for_cpu_in_autocast = False
    # Whether an operator without a kernel raises, where other runtimes run it on the CPU by themselves.
    raises_on_missing_operators = False
    # Whether it builds and keeps a graph for each operator and shape, which also makes each call slow.
    compiles_each_shape = False
    pools_to_any_size = True
    # Whether its compiled flex attention gives only the result, and only for common shapes.
    has_partial_flex_attention = False
    # Whether the table of errata has rows for it, and the variables that make torch choose other kernels.
    has_errata = False
    kernel_variables: tuple[str, ...] = ()

    def is_present(self) -> bool:
        raise NotImplementedError

    def load(self) -> None:
        """Import the runtime, which the user named, or raise a `UsageError` that says what to install."""

    @property
    def module(self) -> Any:
        return getattr(torch, self.device_type)

    def is_available(self) -> bool:
        return self.module.is_available()

    def seems_idle(self) -> bool:
        """Whether a device is there and unused, as far as can be told without starting its driver."""
        return False

    def description(self) -> str:
        """The hardware's name."""
        return self.module.get_device_name()

    def hardware(self, card: int) -> Hardware:
        return Hardware(self.module.get_device_name(card))

    def selected(self, card: int) -> AbstractContextManager[object]:
        """Within it, questions that name no card are about this one."""
        return self.module.device(card) if hasattr(self.module, "device") else nullcontext()

    def is_recording_graph(self) -> bool:
        """Whether kernels are being recorded for replay, so that nothing may wait for the device."""
        return False

    def is_software_renderer(self) -> bool:
        return False

    def owns(self, device: torch.device | str | int | None) -> bool:
        """Reads a `device_map` entry too: a number is a card, and `"disk"` is no device.

        Under the redirect "cuda" is this device as well, since a fix may meet it before it is translated.
        """
        if isinstance(device, int):
            return self.is_available()  # a plug-in can stand idle beside the GPU that the number means
        kind = str(device).partition(":")[0]
        return kind == self.device_type or (kind == "cuda" and self.is_redirected_to)

    def card_count(self) -> int:
        return self.module.device_count()

    def synchronize(self) -> None:
        self.module.synchronize()

    def rng_states(self) -> list[Tensor] | None:
        """The state of each card's generator, or None where it cannot be read."""
        return self.module.get_rng_state_all()

    def set_rng_state(self, state: Tensor, card: int) -> None:
        self.module.set_rng_state(state, card)

    def why_no_autocast(self, dtype: torch.dtype) -> str | None:
        """None if mixed precision in this dtype really runs, with a loss scaler for float16."""
        return None

    def float64(self) -> Literal["true", "rounded", "refused"]:
        """What becomes of float64: a device that rounds it accepts the dtype and computes in float32."""
        return "true"

    def holds_float64(self) -> bool:
        """Whether a tensor on the device can have that dtype, even if its values are rounded."""
        return self.float64() != "refused"

    def has_sparse_tensors(self, *operators: str) -> bool:
        """With kernels for these operators: a device may hold them and not compute. Starts no driver."""
        key = "Sparse" + torch._C._dispatch_key_for_device(self.device_type)
        registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return all(f"aten::{name}" in registered for name in ("_coalesce", *operators))

    def kernel_language(self) -> Literal["Metal", "Triton"] | None:
        """In which of the languages of our kernels it can be programmed on this machine."""
        return "Triton" if probes.runs_triton(self.device_type) else None

    def has_fp8_hardware(self) -> bool:
        return False

    def has_tf32(self) -> bool:
        return False

    def allow_tf32(self, allowed: bool) -> None:
        """Set the device's own switches."""

    def memory(self, device: torch.device | int | None = None) -> Memory | None:
        free, total = self.module.mem_get_info(device)
        return Memory(
            free + self.module.memory_reserved(device) - self.module.memory_allocated(device), total
        )

    def total_memory(self, device: torch.device) -> int | None:
        return self.module.get_device_properties(device).total_memory

    def fits_one_tensor(self, values: int, size: int) -> bool:
        """Whether operators take a tensor of so many values and bytes, however much memory is free."""
        return True

    def memory_bandwidth(self) -> float:
        """Bytes a second, as the maker states it, or 0 if that is unknown."""
        return 0

    def allocated_memory(self) -> int | None:
        return self.module.memory_allocated()

    def cached_memory(self) -> int | None:
        """What `empty_cache` could give back. None where the runtime does not say."""
        return self.module.memory_reserved() - self.module.memory_allocated()

    def peak_memory(self) -> int | None:
        """None where the runtime keeps no peak."""
        return self.module.max_memory_allocated()

    def reset_peak_memory(self) -> None:
        self.module.reset_peak_memory_stats()

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def drop_graphs(self) -> None:
        """Frees the graphs that a device with `compiles_each_shape` has kept."""
        getattr(self.module, "clear_graph_cache", self.empty_cache)()

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, torch.cuda.OutOfMemoryError):  # every device's class, under its oldest name
            return True
        message = str(error).lower() if isinstance(error, RuntimeError) else ""
        return any(text.lower() in message for text in self.out_of_memory_texts)

    def fuses_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        enable_gqa: bool,
    ) -> bool:
        """Whether torch's attention would serve this call without building the score matrix."""
        return torch_fuses_attention(query, key, value, mask, dropout_p, is_causal, enable_gqa)


def torch_fuses_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, gqa: bool
) -> bool:
    if gqa and not _HAS_GQA:
        return False
    choice = torch._fused_sdp_choice(query, key, value, mask, dropout_p, causal, **gqa_option(gqa))
    return choice not in (torch._C._SDPBackend.MATH.value, torch._C._SDPBackend.ERROR.value)


def gqa_option(enable_gqa: bool) -> dict[str, Any]:
    """torch 2.4 has no such argument."""
    return {"enable_gqa": True} if enable_gqa else {}
