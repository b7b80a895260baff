"""The memory that gated delta nets and Mamba 2 need where their CUDA kernels are missing."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..._releases import is_older
from ...patching import Patcher, fix
from .._modules import MODEL_FILES, classes_of, visit_model_files, wrap_function
from . import SOURCE

if TYPE_CHECKING:
    from ...backends import Backend
    from ...memory.scans.kinds import Scan

# Each scan in plain torch, and the module of the kernel that transformers would call in its place.
_KERNELS = {
    "torch_chunk_gated_delta_rule": "fla.ops.gated_delta_rule",
    "chunk_kimi_delta_attention": "fla.ops.kda",
    "mamba2_chunk_scan": "mamba_ssm.ops.triton.ssd_combined",
}


@fix(
    "hybrid-scan-memory",
    "transformers.modeling_utils",
    *MODEL_FILES,
    prevents="out of memory",
    symptom="Without their CUDA kernels, gated delta nets and Mamba 2 run out of memory on long texts.",
    upstream=f"{SOURCE}/models/qwen3_5/modeling_qwen3_5.py",
    releases={"transformers": ">=4.57"},
    after=["triangular-solve"],
)
def hybrid_scan_memory(module: Any, backend: Backend, patch: Patcher) -> None:
    def visit(file: ModuleType) -> None:
        names = [name for name in _KERNELS if _defines(file, name) and not _has_kernel(name, backend)]
        if not names:
            return
        from ...memory.scans.layers import around_norm, around_scan

        for name in names:
            wrap_function(file, name, around_scan(_description(name), backend.device_type), patch)
        for norm in filter(_is_gated_norm, classes_of(file)):
            patch.around(norm, "forward")(around_norm)

    if module.__name__ == "transformers.modeling_utils":
        from ...attention.routing.running import record_models

        record_models(module.PreTrainedModel, patch)
    else:
        visit_model_files(module, patch, visit)


def _defines(file: ModuleType, name: str) -> bool:
    return name in vars(file) and getattr(vars(file)[name], "__module__", None) == file.__name__


def _description(name: str) -> Scan:
    from ...memory.scans import kinds

    if name == "torch_chunk_gated_delta_rule":
        return kinds.DELTA_RULE_BY_ROWS if is_older("transformers", "5") else kinds.DELTA_RULE
    return kinds.MAMBA2 if name == "mamba2_chunk_scan" else kinds.KIMI_DELTA_RULE


def _has_kernel(name: str, backend: Backend) -> bool:
    """A model's file has imported the kernel by now, if it can be imported."""
    hub_kernels = sys.modules.get("transformers.integrations.hub_kernels")
    devices = getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    served = devices.get(_KERNELS[name].partition(".")[0], [backend.device_type])
    return _KERNELS[name] in sys.modules and backend.device_type in served


def _is_gated_norm(cls: type) -> bool:
    if not (cls.__name__.endswith("RMSNormGated") and "forward" in vars(cls)):
        return False
    return list(inspect.signature(vars(cls)["forward"]).parameters) == ["self", "hidden_states", "gate"]
