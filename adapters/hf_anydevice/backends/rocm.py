"""AMD GPUs, which torch presents as `cuda`."""

from __future__ import annotations

import torch

from .base import Backend, Hardware


class Rocm(Backend):
    name = "rocm"
    device_type = "cuda"
    distributed_backend = "nccl"
    fork_safe_variable = "PYTORCH_NVML_BASED_CUDA_CHECK"
    out_of_memory_texts = ("HIP out of memory.",)
    poses_as_cuda = True
    has_errata = True
    kernel_variables = (
        "HSA_OVERRIDE_GFX_VERSION",
        "TORCH_BLAS_PREFER_HIPBLASLT",
        "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
        "TORCH_ROCM_FA_PREFER_CK",
    )

    def is_present(self) -> bool:
        return torch.version.hip is not None

    def has_fp8_hardware(self) -> bool:
        return torch.cuda.get_device_properties(0).gcnArchName.startswith(("gfx94", "gfx95", "gfx12"))

    def hardware(self, card: int) -> Hardware:
        build = str(torch.version.hip)
        chip = torch.cuda.get_device_properties(card).gcnArchName.partition(":")[0]
        return Hardware(chip, ".".join(build.split(".")[:2]), build)

    def is_recording_graph(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def allocated_memory(self) -> int:
        """Attention asks in each layer, and `memory_allocated` would first flatten 160 figures in Python."""
        figures = torch.cuda.memory_stats_as_nested_dict()  # empty until the driver has started
        return figures["allocated_bytes"]["all"]["current"] if figures else 0

    def has_tf32(self) -> bool:
        return torch.cuda.get_device_properties(0).gcnArchName.startswith(("gfx94", "gfx95"))

    def allow_tf32(self, allowed: bool) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
