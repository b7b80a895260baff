"""Compiles what a call would launch, for a card that is not there.

Triton's own launcher does all but the launch, so the arguments are specialised as they would be on that card.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from hf_anydevice.kernels import triton as kernels

TARGETS = {
    **{name: GPUTarget("hip", name, 64) for name in ("gfx906", "gfx90a", "gfx942")},
    **{name: GPUTarget("hip", name, 32) for name in ("gfx1100", "gfx1151", "gfx1201")},
    "sm_90": GPUTarget("cuda", 90, 32),
}


class Build(NamedTuple):
    registers: int
    # Registers that are kept elsewhere, be it in other kinds of registers, and bytes of scratch memory.
    spills: int
    scratch: int
    shared: int
    # Instructions that load sixteen bytes.
    wide_loads: int


def build(target, call):
    """`call` takes no arguments and launches one kernel. Its tensors may be on the meta device."""
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGETS[target],
    )
    built, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        built.append(run(function, *arguments, warmup=True, **options))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(kernels, "_warp_size", lambda: TARGETS[target].warp_size),
    ):
        call()
    (kernel,) = built
    return _of_nvidia(kernel) if "ptx" in kernel.asm else _of_amd(kernel)


def _of_amd(kernel):
    assembly = kernel.asm["amdgcn"]

    def field(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", assembly)[1])

    spills = field("vgpr_spill_count") + field("sgpr_spill_count") + assembly.count("v_accvgpr_write")
    wide = len(re.findall(r"(?:global|buffer)_load_(?:dwordx4|b128)", assembly))
    return Build(
        field("vgpr_count"), spills, field("private_segment_fixed_size"), kernel.metadata.shared, wide
    )


def _of_nvidia(kernel):
    """Here a register is spilled to the stack."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack, local = (
        int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")
    )
    return Build(
        registers, stack // 4, local, kernel.metadata.shared, kernel.asm["ptx"].count("ld.global.v4.b32")
    )
