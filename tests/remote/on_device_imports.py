"""Who may import the stand-ins. test_remote.py runs this on a simulated device."""

import importlib.util
import sys

import pytest
import torch

from anydevice_conformance.suites.fixes._remote import model

KERNEL = """
    import triton
    import triton.language as tl

    WIDTH: tl.constexpr = tl.constexpr(8)

    @triton.autotune([triton.Config({"BLOCK": 64}, num_warps=8)], key=["n"])
    @triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
    @triton.jit(do_not_specialize=["n"])
    def scale_rows(pointer, n, BLOCK: tl.constexpr, DTYPE: tl.dtype | None = tl.float32):
        tl.store(pointer, 1)
"""
TRIED = (
    "try:\n    import xformers.ops as xops\n    HAS = True\nexcept ImportError:\n    xops, HAS = None, False"
)


def test_a_kernel_loads_and_its_launch_is_named(tmp_path):
    remote = model(tmp_path, KERNEL, "scale_rows[(triton.cdiv(9, triton.next_power_of_2(3)),)](x, 9)")
    with pytest.raises(RuntimeError, match=r"Triton kernel scale_rows \(in modeling.py\)"):
        remote(None)
    assert "triton" not in sys.modules
    assert importlib.util.find_spec("triton") is None


@pytest.mark.parametrize(
    "name",
    [
        "apex.optimizers.FusedAdam",
        "causal_conv1d.causal_conv1d_fn",
        "flash_attn.ops.fused_dense.FusedDense",
        "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined",
    ],
)
def test_what_has_no_equal_loads_and_is_named_when_called(name, tmp_path):
    remote = model(tmp_path, "from {} import {} as it".format(*name.rsplit(".", 1)), "it(x)")
    with pytest.raises(RuntimeError, match=f"{name} runs only on NVIDIA"):
        remote(None)


def test_an_import_in_a_try_that_raises_again(device, tmp_path):
    top = """
        try:
            from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
        except ImportError:
            raise ImportError("install mamba-ssm")
    """
    remote = model(tmp_path, top, "return rmsnorm_fn(x, self.scale, None, eps=0)").to(device)
    assert remote(torch.full((1, 4), 3.0, device=device)).tolist() == [[1.0] * 4]


def test_an_import_that_is_only_tried_fails_as_before(tmp_path):
    assert model(tmp_path, TRIED, "return HAS")(None) is False
    top = "try:\n    from .kernels import scale_rows\nexcept ImportError:\n    scale_rows = None"
    assert model(tmp_path, top, "return scale_rows", kernels=KERNEL)(None) is None


@pytest.mark.parametrize(
    "demand",
    [
        "assert HAS",
        "if xops is None:\n    raise ImportError('install xformers')",
        "self.unbind = None if xops is None else xops.unbind\nassert self.unbind is not None",
    ],
)
def test_a_tried_import_is_served_once_it_is_demanded(demand, tmp_path):
    assert len(model(tmp_path, TRIED, f"{demand}\nreturn xops.unbind(x, 0)")(torch.ones(3))) == 3
