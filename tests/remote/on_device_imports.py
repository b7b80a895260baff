"""Which imports get a substitute package. test_remote.py runs this on a simulated device."""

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


@pytest.mark.parametrize(
    "top",
    [
        TRIED,
        "import flash_attn\nHAS = True\ntry:\n    import flash_attn.bert_padding\nexcept:\n    HAS = False",
        "HAS = True\ntry:\n    from .kernels import scale_rows\nexcept ImportError:\n    HAS = False",
        "import contextlib\nHAS = False\nwith contextlib.suppress(Exception):\n  import apex\n  HAS = True",
        "def load():\n    import apex\nHAS = True\ntry:\n    load()\nexcept ImportError:\n    HAS = False",
        """
        try:
            try:
                import triton
            except ImportError:
                raise RuntimeError("install triton")
            HAS = True
        except Exception:
            HAS = False
        """,
        "import importlib.util, triton\nHAS = importlib.util.find_spec('triton') is not None",
        "import flash_attn\nfrom transformers import utils\nHAS = utils.is_flash_attn_2_available()",
    ],
)
def test_a_question_about_a_package_gets_the_true_answer(top, tmp_path):
    assert model(tmp_path, top, "return HAS", kernels=KERNEL)(None) is False


@pytest.mark.parametrize(
    "check", ["assert HAS", "if xops is None:\n    raise ImportError('install xformers')"]
)
def test_a_package_that_was_only_tried_is_supplied_at_the_check_that_would_raise(check, tmp_path):
    remote = model(tmp_path, TRIED, f"if x is None:\n    return HAS\n{check}\nreturn len(xops.unbind(x, 0))")
    assert remote(None) is False
    assert remote(torch.ones(3)) == 3


def test_an_import_after_a_failed_try_is_served(tmp_path):
    remote = model(tmp_path, TRIED, "from xformers.ops import unbind\nreturn HAS, len(unbind(x, 0))")
    assert remote(torch.ones(3)) == (False, 3)


def test_a_try_round_an_import_still_compiles_whole(tmp_path):
    forward = "try:\n    from math import pi\nexcept ImportError:\n    pi = 3\nreturn x * pi"
    remote, x = model(tmp_path, forward=forward), torch.ones(2)
    assert torch.equal(torch.compile(remote, backend="eager", fullgraph=True)(x), remote(x))


def test_asking_for_flash_attention_runs_only_the_lines_that_were_skipped(tmp_path):
    top = """
        PreTrainedModel = type("Base", (PreTrainedModel,), {"__module__": __name__})
        PreTrainedModel._supports_flash_attn = PreTrainedModel._supports_flash_attn_2 = True
        steps = []
        try:
            steps.append("before")
            from flash_attn import flash_attn_func
            steps.append("after")
        except ImportError:
            steps.append("fallback")
        else:
            steps.append("else")
    """
    remote = model(tmp_path, top, "return steps")
    assert remote(None) == ["before", "fallback"]
    type(remote)._from_config(remote.config, attn_implementation="flash_attention_2")
    assert remote(None) == ["before", "fallback", "after", "else"]


def test_rescaled_rotary_frequencies_survive_from_pretrained(device, tmp_path):
    top = """
        from flash_attn.layers.rotary import RotaryEmbedding

        class PreTrainedModel(PreTrainedModel):
            def __init__(self, config):
                super().__init__(config)
                self.rotary = RotaryEmbedding(2)
                self.rotary.inv_freq = self.rotary.inv_freq / 4
                self.post_init()
    """
    remote = model(tmp_path, top, "return self.rotary(x)")
    remote.save_pretrained(tmp_path / "saved")
    loaded = type(remote).from_pretrained(tmp_path / "saved").to(device)
    qkv = torch.tensor([1.0, 0.0]).repeat(1, 5, 3, 1, 1)
    torch.testing.assert_close(loaded(qkv.to(device))[0, :, 0, 0, 0].cpu(), (torch.arange(5) / 4).cos())


@pytest.mark.parametrize(
    "name", ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
)
def test_apex_norms_compute_in_the_dtype_of_autocast(name, device, tmp_path):
    norm = model(tmp_path, "from apex import normalization", f"return normalization.{name}(4)")(None).to(
        device
    )
    x = torch.arange(4.0, device=device)
    with torch.autocast(device.type, torch.float16):
        output = norm(x)
    torch.testing.assert_close(output, norm(x).half())
