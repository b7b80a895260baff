"""Puts a variant's settings before the Metal files."""

from __future__ import annotations

from importlib import resources

import torch

from ._plan import KINDS, Settings

VALUES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}
# The tokens that share one pass over the weights.
SEVERAL = 4


def source(settings: Settings, dtype: torch.dtype) -> str:
    has_table = settings.codes not in ("absent", "int8")
    roles = ("codes", "scales", "zeros", "offsets", "groups")
    macros = {
        "READ": f"read_{settings.family}",
        "BITS": settings.bits,
        "ZERO": settings.zero,
        "TABLE_SIZE": 2**settings.bits if has_table else 0,
        "IS_BY_COLUMN": int(settings.family in ("gptq", "awq")),
        "HAS_OFFSETS": int(settings.offsets != "absent" or settings.family in ("q4_k", "q5_k")),
        "HAS_TALL_BLOCKS": int(settings.has_tall_blocks),
        "SEVERAL": SEVERAL,
        **{role.upper(): f"Kind::{getattr(settings, role).upper()}" for role in roles},
        **{name.upper(): number for name, number in settings.tiling._asdict().items()},
    }
    folder = resources.files(__package__)
    lines = [
        "#include <metal_stdlib>",
        "using namespace metal;",
        f"typedef {VALUES[dtype]} Value;",
        f"enum class Kind {{ {', '.join(KINDS).upper()} }};",  # Metal reserves names such as float16
        *(f"#define {name} {value}" for name, value in macros.items()),
        *((folder / f"{name}.metal").read_text("ascii") for name in ("numbers", "formats", "skeleton")),
    ]
    return "\n".join(lines)
