import os
import re
from pathlib import Path

import pytest
import torch
from simulated_process import attention_is_fused, before, on, since
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.simulate("rocm")
FLAG = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
SHAPE = (1, 4, 16, 8)


@pytest.mark.parametrize(
    ("capability", "has_tf32"),
    [
        on("rocm,arch=gfx90a:xnack-", (9, 0), False),
        on("rocm,arch=gfx942", (9, 4), True),
        on("rocm,arch=gfx1030", (10, 3), False),
    ],
)
def test_what_a_card_says_of_itself(capability, has_tf32):
    assert torch.version.hip and torch.version.cuda is None
    assert torch.cuda.get_device_capability() == capability
    assert torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.__version__ < "2.7" or torch.cuda.is_tf32_supported() == has_tf32
    assert torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0] in torch.cuda.get_arch_list()


@pytest.mark.parametrize(
    "runs",
    [
        on("rocm,arch=gfx1031", False),
        on("rocm,arch=gfx1031", True, HSA_OVERRIDE_GFX_VERSION="10.3.0"),
        on("rocm,arch=gfx1031", False, HSA_OVERRIDE_GFX_VERSION="11.0.0"),
    ],
)
def test_a_card_without_code_fails_at_its_first_kernel(runs):
    assert torch.cuda.is_available()
    tensor = torch.ones(1).cuda()
    if runs:
        assert (tensor + 1).item() == 2
    else:
        with pytest.raises(RuntimeError, match="HIP error: invalid device function"):
            tensor + 1


@pytest.mark.simulate("rocm,devices=2", ROCR_VISIBLE_DEVICES="0", HIP_VISIBLE_DEVICES="0,1")
@since("2.6")
def test_contradicting_visible_devices():
    with pytest.raises(RuntimeError, match="HIP_VISIBLE_DEVICES contains more devices than ROCR"):
        torch.cuda.device_count()


def test_a_card_has_every_property_that_torch_declares():
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    declared = stubs.partition("class _CudaDeviceProperties:")[2].partition("\n\n")[0]
    names = set(re.findall(r"^ +(\w+):", declared, re.MULTILINE))
    assert {"name", "gcnArchName"} < names <= set(vars(torch.cuda.get_device_properties(0)))


def test_float64_is_real():
    assert (torch.ones(1, dtype=torch.float64, device="cuda") + 1e-12).item() > 1


@before("2.8")
@pytest.mark.parametrize("is_fused", [on("rocm,arch=gfx942", True), on("rocm", False, **{FLAG: "1"})])
def test_only_data_centre_cards_fuse_at_first(is_fused):
    assert attention_is_fused("cuda", SHAPE) == is_fused


@since("2.8")
def test_which_calls_are_fused():
    mask = torch.ones(16, 16, dtype=torch.bool, device="cuda")
    assert attention_is_fused("cuda", SHAPE, dropout_p=0.1)
    assert attention_is_fused("cuda", SHAPE, key_heads=2)
    assert attention_is_fused("cuda", SHAPE, attn_mask=mask)
    assert attention_is_fused("cuda", SHAPE, torch.float32)
    assert not attention_is_fused("cuda", SHAPE, key_heads=2, attn_mask=mask)
    assert not attention_is_fused("cuda", SHAPE, torch.float32, key_heads=2)
    assert not attention_is_fused("cuda", SHAPE, attn_mask=mask.float())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        attention_is_fused("cuda", SHAPE, attn_mask=mask)


@pytest.mark.simulate("rocm,arch=gfx942")
def test_fused_dropout_uses_one_mask_for_both_passes():
    query = torch.randn(1, 1, 8, 8, device="cuda")
    value = torch.eye(8, device="cuda").view(1, 1, 8, 8).requires_grad_()
    weights = scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    weights.backward(value.detach())
    assert 0 < weights.count_nonzero() < 64
    torch.testing.assert_close(value.grad, weights.mT)


@pytest.mark.parametrize("is_fused", [on("rocm,arch=gfx1102", True), on("rocm,arch=gfx1030", False)])
@since("2.8")
def test_the_flag_may_be_set_after_the_import(is_fused):
    os.environ[FLAG] = "1"
    assert attention_is_fused("cuda", SHAPE) == is_fused


@pytest.mark.simulate("rocm,arch=gfx1102")
@since("2.8")
def test_the_flag_is_read_once():
    with pytest.warns(UserWarning, match=f"still experimental. Enable it with {FLAG}=1"):
        assert not attention_is_fused("cuda", SHAPE)
    os.environ[FLAG] = "1"
    assert not attention_is_fused("cuda", SHAPE)


@pytest.mark.simulate("rocm,devices=2")
def test_data_parallel():
    layer = torch.nn.Linear(1, 1).cuda()
    torch.nn.DataParallel(layer)(torch.tensor([[1.0], [2.0]], device="cuda")).sum().backward()
    assert layer.weight.grad.item() == 3
