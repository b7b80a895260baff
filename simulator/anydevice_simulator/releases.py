"""What differs between releases of torch, and where each fact was read.

The profiles behave by this table, and the `runtime` suite holds real hardware to it. Paths are within each
release's macOS wheel; "binary" is the strings or the code of its libtorch_cpu. Every release from OLDEST to
NEWEST was read. A newer one is taken to be like NEWEST.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Generic, TypeVar

Release = tuple[int, int]
OLDEST: Release = (2, 4)
NEWEST: Release = (2, 16)

_Value = TypeVar("_Value")
_OPERATORS = "torchgen/packaged/ATen/native/native_functions.yaml"


def named(version: str) -> Release:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def installed() -> Release:
    import torch

    return named(torch.__version__)


def text(release: Release) -> str:
    return "{}.{}".format(*release)


@dataclasses.dataclass(frozen=True)
class Fact(Generic[_Value]):
    """`history` gives the value from each release on. Its first entry holds for older ones too."""

    history: dict[str, _Value]
    source: str

    def at(self, release: Release) -> _Value:
        values = [value for first, value in self.history.items() if named(first) <= max(release, OLDEST)]
        return values[-1]

    def __call__(self) -> _Value:
        return self.at(installed())


def _since(release: str, source: str) -> Fact[bool]:
    return Fact({"2.4": False, release: True}, source)


# Every device

HAS_ACCELERATOR_MODULE = _since("2.6", "torch/accelerator")
ATTENTION_GROUPS_HEADS = _since("2.5", f"enable_gqa in {_OPERATORS}")
MASKED_ROWS_ARE_ZERO = _since("2.5", f"_safe_softmax in {_OPERATORS}")

# Apple. Its missing operators are read from the installed release's own table; MPS_OPERATORS is a sample.

MPS_OLDEST_MACOS = Fact(
    {"2.4": (12, 3), "2.5": (13, 0), "2.9": (14, 0), "2.15": (15, 0)},
    "binary: 'The MPS backend is supported on'. 2.5 names too old a macOS there (pytorch issue 139425)",
)
MPS_FUNCTIONS = {
    "is_available": _since("2.5", "torch/mps/__init__.py"),
    "recommended_max_memory": _since("2.5", "torch/mps/__init__.py"),
    "Stream": _since("2.15", "torch/mps/streams.py"),
}
MPS_KEEPS_PEAK = _since("2.13", "DeviceAllocator in torch/include/ATen/mps/MPSAllocatorInterface.h")
MPS_LOADER_REFUSES_PINNING = _since("2.7", "torch/utils/data/dataloader.py")
MPS_AUTOCAST_DTYPES: Fact[tuple[str, ...]] = Fact(
    {"2.4": (), "2.5": ("float16",), "2.6": ("float16", "bfloat16")}, "torch/amp/autocast_mode.py"
)
MPS_FLOAT8_DTYPES: Fact[tuple[str, ...]] = Fact(
    {"2.4": (), "2.15": ("e4m3fn",), "2.16": ("e4m3fn", "e8m0fnu")}, "torch/include/ATen/mps/MPSGuardImpl.h"
)
MPS_POOLS_TO_ANY_SIZE = _since("2.16", "binary: the messages that began 'Adaptive pool MPS' are gone")
MPS_FUSES_INFERENCE = _since("2.13", "binary: the prefill_attention kernels")
MPS_FUSES_TRAINING = _since(
    "2.16", f"_scaled_dot_product_efficient_attention in {_OPERATORS}; binary: _fused_sdp_choice_mps"
)
MPS_DROPOUT_WITHOUT_GRAD = Fact(
    {"2.4": "applied", "2.5": "ignored", "2.13": "refused", "2.16": "applied"},
    "binary: attention calls _scaled_dot_product_attention_math_for_mps from 2.5 to 2.15, and that says "
    "'does not support dropout' from 2.13 (pytorch pull request 184126)",
)
MPS_MENDS_FLAT_PRODUCTS = _since("2.14", "the release notes: pytorch pull request 183535")
MPS_OPERATORS = {
    "_fused_adamw_": _since("2.5", _OPERATORS),
    "_amp_update_scale_": _since("2.8", _OPERATORS),
    "_ctc_loss": _since("2.14", _OPERATORS),
    "_linalg_eigh": _since("2.14", _OPERATORS),
    "_linalg_svd": _since("2.14", _OPERATORS),
    "_upsample_bilinear2d_aa_backward": _since("2.14", _OPERATORS),
    "linalg_matrix_exp": _since("2.14", _OPERATORS),
    "poisson": _since("2.14", _OPERATORS),
    "take": _since("2.15", _OPERATORS),
    "mode": Fact({"2.4": False}, _OPERATORS),
}

# AMD

_FUSED_SINCE_2_8 = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
ROCM_FUSED_CARDS: Fact[tuple[str, ...]] = Fact(
    {"2.4": ("gfx90a", "gfx942"), "2.8": _FUSED_SINCE_2_8, "2.16": (*_FUSED_SINCE_2_8, "gfx1250")},
    "the cards on which torch/testing/_internal/common_cuda.py tests them",
)
ROCM_FUSES_BY_FLAG = _since("2.8", "the same file")
ROCM_ANSWERS_ON_TF32 = _since("2.7", "is_tf32_supported in torch/cuda/__init__.py")

# Cambricon and OpenCL have no rows: their newest public source is for torch 2.4, and is taken for all.
