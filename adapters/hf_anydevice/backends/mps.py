"""Apple GPUs, through Metal Performance Shaders."""

from __future__ import annotations

import ctypes
import sys
from typing import Literal

import torch
from torch import Tensor

from .._releases import has_reached, is_older
from .base import Backend, Hardware, Memory

# With it came the answer to `_fused_sdp_choice`. That is no sign, since the CPU's kernel may answer it.
_FUSED_BACKWARD = "aten::_scaled_dot_product_efficient_attention_backward"
# Of the kernel that torch had before it could be asked which calls it fuses.
_HAS_INFERENCE_KERNEL = not is_older("torch", "2.13")
_FUSED_HEAD_SIZES = (32, 64, 72, 80, 96, 128, 256)
_MOST_VALUES = 2**31 - 1  # MPSGraph flattens a tensor for some operators, and takes no longer dimension
_BACKWARD_BYTES_A_SCORE = 3 * 4  # the weights and two gradients, in float32
# Apple's figures in GB/s, rounded, for the lowest of each kind of chip.
_BANDWIDTHS = {"Ultra": 800, "Max": 300, "Pro": 150, "M1": 68, "": 100}
_FIRST_TORCH_WITH = {torch.float16: "2.8", torch.bfloat16: "2.6"}  # float16 waited for its loss scaler


def _chip() -> str:
    """An older torch does not say, so the system is asked."""
    if hasattr(torch.backends.mps, "get_name"):
        return torch.backends.mps.get_name()
    name = ctypes.create_string_buffer(256)
    if sys.platform == "darwin":
        size = ctypes.c_size_t(len(name))
        ctypes.CDLL(None).sysctlbyname(
            b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0)
        )
    return name.value.decode() or "Apple GPU"


def _macos() -> str:
    """torch is asked, since macOS gives a false number to a Python that was built for an older one."""
    has_reached = torch.backends.mps.is_macos_or_newer
    major = max((major for major in range(13, 64) if has_reached(major, 0)), default=12)
    return f"{major}.{max((minor for minor in range(16) if has_reached(major, minor)), default=0)}"


class Mps(Backend):
    name = device_type = "mps"
    shares_host_memory = True
    converts_float8 = False
    out_of_memory_texts = ("MPS backend out of memory", "Invalid buffer size")
    pins_memory = False
    copies_safely_without_blocking = False  # pytorch/pytorch#189690
    copies_safely_from_threads = False  # huggingface/transformers#48029
    replays_rng_in_checkpoints = False  # pytorch/pytorch#127676
    has_autocast = not is_older("torch", "2.5")
    is_taken_for_cpu_in_autocast = True
    raises_on_missing_operators = True
    compiles_each_shape = True  # pytorch/pytorch#181213
    # Read in each release's binary: to try them would start the driver.
    pools_to_any_size = has_reached("torch", "2.16")
    has_partial_flex_attention = True
    has_errata = True
    kernel_variables = ("PYTORCH_MPS_PREFER_METAL", "PYTORCH_MPS_FAST_MATH", "PYTORCH_ENABLE_MPS_FALLBACK")

    def is_present(self) -> bool:
        return torch.backends.mps.is_built()

    def is_available(self) -> bool:
        return torch.backends.mps.is_available()

    def seems_idle(self) -> bool:
        """Until someone has asked, a torch that was built for MPS is taken to have it."""
        cache_info = getattr(torch.backends.mps.is_available, "cache_info", None)
        if cache_info is None:  # the program has put its own answer there
            return False
        return not cache_info().currsize or (self.is_available() and not self.allocated_memory())

    def description(self) -> str:
        return _chip()

    def hardware(self, card: int) -> Hardware:
        return Hardware(_chip().removeprefix("Apple "), _macos())

    def card_count(self) -> int:
        return int(self.is_available())

    def rng_states(self) -> list[Tensor]:
        return [torch.mps.get_rng_state()]

    def set_rng_state(self, state: Tensor, card: int) -> None:
        torch.mps.set_rng_state(state)

    def why_no_autocast(self, dtype: torch.dtype) -> str | None:
        if is_older("torch", release := _FIRST_TORCH_WITH[dtype]):
            return f"it needs torch {release} or later on a Mac, and this is {torch.__version__}"
        if dtype == torch.bfloat16 and not torch.backends.mps.is_macos_or_newer(14, 0):
            return "it needs macOS 14 or later"
        return None

    def kernel_language(self) -> Literal["Metal"] | None:
        return "Metal" if hasattr(torch.mps, "compile_shader") else None

    def float64(self) -> Literal["refused"]:
        return "refused"

    def memory(self, device: torch.device | int | None = None) -> Memory | None:
        import psutil

        if (total := self.total_memory(torch.device("mps"))) is None:
            return None
        # The GPU shares the machine's memory, so other programs can leave less than Metal recommends.
        used = torch.mps.current_allocated_memory()
        available = psutil.virtual_memory().available + self.cached_memory()
        return Memory(max(0, min(total - used, available)), total)

    def total_memory(self, device: torch.device) -> int | None:
        return torch.mps.recommended_max_memory() if hasattr(torch.mps, "recommended_max_memory") else None

    def fits_one_tensor(self, values: int, size: int) -> bool:
        largest_buffer = getattr(torch._C, "_mps_maxBufferLength", None)  # an older torch does not say
        return values <= _MOST_VALUES and (largest_buffer is None or size < largest_buffer())

    def memory_bandwidth(self) -> float:
        return next(figure for kind, figure in _BANDWIDTHS.items() if kind in self.description()) * 1e9

    def allocated_memory(self) -> int:
        return torch.mps.current_allocated_memory()

    def cached_memory(self) -> int:
        return torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()

    def peak_memory(self) -> int | None:
        return torch.accelerator.max_memory_allocated() if _keeps_peak() else None

    def reset_peak_memory(self) -> None:
        if _keeps_peak():
            torch.accelerator.reset_peak_memory_stats()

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
        needs_grad = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
        if torch._C._dispatch_has_kernel_for_dispatch_key(_FUSED_BACKWARD, "MPS"):
            is_fused = super().fuses_attention(query, key, value, mask, dropout_p, is_causal, enable_gqa)
            return is_fused and (not needs_grad or self._backward_fits(query, key))
        has_kernel = query.shape[-1] in _FUSED_HEAD_SIZES and value.shape[-1] == query.shape[-1]
        has_kernel &= query.ndim == key.ndim == 4
        return _HAS_INFERENCE_KERNEL and has_kernel and not needs_grad and dropout_p == 0

    def _backward_fits(self, query: Tensor, key: Tensor) -> bool:
        """Only the forward pass is a kernel. Backward builds the scores, though for one layer at a time."""
        scores = query.shape[:-1].numel() * key.shape[-2]
        return scores * _BACKWARD_BYTES_A_SCORE <= torch.mps.recommended_max_memory()


def _keeps_peak() -> bool:
    # Not probed: on earlier releases the question itself trips an internal assertion.
    return not is_older("torch", "2.13")
