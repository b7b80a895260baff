"""Cambricon MLU. The device comes with `import torch_mlu`, which is the stub in `mlu_site`."""

from __future__ import annotations

import math
import os

import torch
from torch import Tensor

from .. import accelerator_kernels, build, collectives, corrupt, operator_table, routing, sdpa
from ..native import ops
from ..settings import Settings
from ..visibility import visible_cards

FORK_ERROR = (
    "Cannot re-initialize MLU in forked subprocess. "
    "To use MLU with multiprocessing, you must use the 'spawn' start method"
)
# A sample of the operators that torch_mlu's own list (branch r2.4_develop) does not have.
_MISSING = (
    *("_fused_adagrad_", "_linalg_eigh", "binomial", "bucketize", "geqrf", "heaviside", "linalg_eig"),
    *("linalg_lstsq", "linalg_matrix_exp", "logspace", "mode", "poisson"),
)


def install(settings: Settings) -> None:
    build.load("autocast", "-O0")
    operator_table.overloads(settings.missing)  # a wrong name is refused now, not inside a later import


def create_device(settings: Settings) -> None:
    """What torch_mlu's compiled half does when it is imported."""
    torch.utils.backend_registration.rename_privateuse1_backend("mlu")
    cards = visible_cards(
        settings.devices, "CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
    )
    ops.create("mlu", "MLU", cards, settings.memory, FORK_ERROR)
    if not cards:
        ops.break_runtime("No MLU devices are available")
    ops.compute_float64_in_float32(
        "\033[33m MLU operators don't support 64-bit calculation. so the 64 bit data will be forcibly "
        "converted to 32-bit for calculation. \033[0m"
    )
    if settings.capability < (5, 0):
        ops.refuse_computing(torch.bfloat16, "This MLU has no bfloat16 kernels.")

    missing = operator_table.overloads(_MISSING + settings.missing)
    routing.route_all_but("PrivateUse1", missing, accelerator_kernels.CARD_KERNELS, _absence())
    formulas = {**accelerator_kernels.RECURRENT_FORMULAS, "_has_compatible_shallow_copy_type": _can_swap_data}
    routing.route_formulas("PrivateUse1", formulas)

    def fuses(call: sdpa.Call) -> bool:
        return settings.capability[0] in (5, 6) and _is_worth_fusing(call)

    sdpa.install("PrivateUse1", lambda call: call.suits_flash and fuses(call), fuses)
    collectives.install_cncl()
    corrupt(settings)


def _absence() -> routing.Absence:
    fatal = os.environ.get("ENABLE_FALLBACK_TO_CPU") in ("0", "OFF", "off")
    outcome = (
        "is not currently implemented for the MLU device."
        if fatal
        else "is not currently supported on the MLU backend and will fall back to run on the CPU."
    )
    return routing.Absence(f"The operator '{{}}' {outcome}", fatal)


def _can_swap_data(one: Tensor, other: Tensor) -> bool:
    """torch says no between the CPU and a plug-in, so `Module.to` would untie weights. torch_mlu says yes."""
    return all(tensor.layout == torch.strided and not tensor.is_meta for tensor in (one, other))


def _is_worth_fusing(call: sdpa.Call) -> bool:
    batch, heads, queries, width = call.query.shape
    keys = call.key.shape[2]
    key_blocks = math.ceil(keys / 256)
    if call.query.dtype not in sdpa.HALF or width > 256 or not call.has_equal_heads:
        return False
    is_large = (
        call.attn_mask is None and keys * width >= 5190 and (queries * width >= 5190 or queries >= 1024)
    )
    fills_blocks = queries * keys >= 0.6 * (math.ceil(queries / 512) * 512) * (key_blocks * 256)
    return batch * heads * key_blocks > 12 and (is_large or fills_blocks)
