"""The Triton kernels, with no GPU. `tox -e kernels` installs Triton, which `make test` goes without."""

import dataclasses
import functools
from pathlib import Path

import pytest
import torch
from samples import VARIANTS, sample

from interpreters import run

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TARGETS = ("gfx906", "gfx90a", "gfx942", "gfx1100", "gfx1151", "gfx1201", "sm_90")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture(scope="module", autouse=True)
def kernels():
    pytest.importorskip("triton")
    from hf_anydevice.kernels import triton

    return triton


def test_in_the_interpreter():
    """Triton chooses the interpreter as it is imported, so that needs a process of its own."""
    run("-m", "pytest", "-q", HERE / "in_triton_interpreter.py", TRITON_INTERPRET="1")


def test_the_benchmark_runs_in_the_interpreter():
    script = HERE.parents[1] / "benchmarks" / "gpu_kernels.py"
    printed = run(script, TRITON_INTERPRET="1").stdout
    assert "no speed" in printed and printed.count("right") >= 10
    assert "Tiling(" in run(script, "--sweep", "--format", "Q4_0", TRITON_INTERPRET="1").stdout


@functools.cache
def small(name):
    return sample(name, 32, 512)


def on_meta(name, rows, columns, stack=()):
    """A launch is specialised by the encoding, and by each part's type and whether it is under 2 GB."""
    encoding, parts = small(name).encoding, small(name).parts
    sides = zip(encoding.block, (32, 512), (rows, columns), strict=True)
    block = tuple(side if step == old else step for step, old, side in sides)
    grown = rows * columns / (32 * 512)
    return dataclasses.replace(encoding, rows=rows, columns=columns, block=block), {
        role: torch.empty(*stack, int(part.numel() * grown) + 1, dtype=part.dtype, device="meta")
        for role, part in parts.items()
    }


def build_product(kernels, target, name, rows, columns, dtype, has_bias=False, stack=()):
    from triton_builds import build

    encoding, parts = on_meta(name, rows, columns, stack)
    empty = functools.partial(torch.empty, dtype=dtype, device="meta")
    bias, experts = empty(*stack, rows) if has_bias else None, empty(2, dtype=torch.int64) if stack else None
    return build(target, lambda: kernels.product(empty(2, columns), encoding, parts, bias, experts))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", VARIANTS)
def test_builds_spill_nothing(kernels, name, target):
    """Every format on every card. The types, the shapes and the kinds of call take turns."""
    from triton_builds import build

    turn = list(VARIANTS).index(name) + TARGETS.index(target)
    rows, columns = [(4096, 4096), (4096, 14336), (5760, 2816), (2**17, 2**16)][turn % 4]
    dtype, is_mixture = DTYPES[turn % 3], turn % 4 == 2
    product = build_product(kernels, target, name, rows, columns, dtype, is_mixture, (32,) * is_mixture)
    wanted = torch.empty(2, dtype=torch.int64, device="meta") if turn % 5 == 0 else slice(0, 1024)
    expand = build(target, lambda: kernels.expand(*on_meta(name, rows, columns), wanted, dtype))
    assert (product.spills, product.scratch, expand.spills, expand.scratch) == (0, 0, 0, 0)
    assert product.shared <= 2048, "more than the last sum passes through shared memory"

    encoding = small(name).encoding
    # AWQ's word is as wide as a thread's rows, and NVIDIA cannot load wide from an address that is only even.
    is_narrow = name.startswith("awq") or (target == "sm_90" and name in ("q4_0", "q8_0", "q6_k"))
    plan, _ = kernels._matrix(*on_meta(name, rows, columns))
    own = kernels.product_tiling(plan, 64 if target.startswith("gfx9") else 32).own
    codes = 0 if is_narrow else own * plan.run * (8 if plan.bits == 8 else encoding.bits) // 128
    assert product.wide_loads >= codes + plan.run * dtype.itemsize // 16


@pytest.mark.parametrize("target", ["gfx906", "gfx1100"])
@pytest.mark.parametrize("name", ["compressed4-channel", "fp8-blocks", "gptq4", "awq", "nf4-packed-scales"])
def test_builds_of_odd_sizes_spill_nothing(kernels, name, target):
    _, column_step, row_step = VARIANTS[name]
    found = build_product(kernels, target, name, 4096 + row_step, 4096 + column_step, torch.bfloat16)
    assert (found.spills, found.scratch) == (0, 0)


@pytest.mark.parametrize("target", ["gfx906", "gfx942"])
def test_a_spill_is_seen(kernels, target, monkeypatch):
    monkeypatch.setattr(kernels, "product_tiling", lambda *_: kernels.Tiling(8, 64))
    assert build_product(kernels, target, "q5_k", 4096, 4096, torch.bfloat16).spills
