import warnings

import pytest
import torch
from simulated_process import attention_is_fused, on, works_after_fork

pytestmark = pytest.mark.simulate("mlu")
LARGE = (1, 16, 128, 64)


def test_what_the_import_changes():
    assert torch.ones(1).mlu().is_mlu
    assert torch.version.mlu is None
    assert torch.utils.checkpoint.DefaultDeviceType.get_device_type() == "mlu"
    lacking = "is_tf32_supported get_arch_list utilization device_memory_used get_allocator_backend MemPool"
    assert not [name for name in lacking.split() if hasattr(torch.mlu, name)]
    with pytest.raises(RuntimeError, match="has already been set"):
        torch.utils.rename_privateuse1_backend("ocl")


def test_moving_a_model_keeps_weights_tied():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model[1].weight = model[0].weight
    assert model.mlu()[1].weight is model[0].weight


def test_asking_about_bfloat16_poisons_fork_and_counting_does_not():
    assert torch.mlu.device_count() == 1 and works_after_fork("mlu")
    assert torch.mlu.is_bf16_supported() and not works_after_fork("mlu")
    with pytest.raises(TypeError):
        torch.mlu.is_bf16_supported(including_emulation=False)


def test_float64_is_really_float32():
    with pytest.warns(UserWarning, match="don't support 64-bit calculation"):
        one = torch.tensor([1 + 1e-12], dtype=torch.float64).mlu()
    assert one.dtype == torch.float64
    assert one.item() == (one + 1e-12).item() == one.add_(1e-12).item() == 1


@pytest.mark.simulate("mlu,capability=3.0")
def test_autocast_does_not_guard_a_card_without_bfloat16():
    assert not torch.mlu.is_bf16_supported() and not torch.mlu.is_fp8_supported()
    matrix = torch.ones(2, 2, device="mlu")
    with torch.autocast("mlu", torch.bfloat16), pytest.raises(RuntimeError, match="no bfloat16"):
        matrix @ matrix


def test_tf32_switches():
    assert torch.backends.cnnl.allow_tf32
    with pytest.warns(UserWarning, match="cuda API does not take effect"):
        torch.backends.cuda.matmul.allow_tf32 = True
    assert not torch.backends.mlu.matmul.allow_tf32
    torch.set_float32_matmul_precision("high")
    assert torch.backends.mlu.matmul.allow_tf32


@pytest.mark.parametrize("is_fused", [on("mlu", True), on("mlu,capability=3.0", False)])
def test_attention_is_fused_by_card(is_fused):
    assert attention_is_fused("mlu", LARGE, dropout_p=0.1) == is_fused


def test_attention_is_fused_by_shape():
    assert not attention_is_fused("mlu", LARGE, torch.float32)
    assert torch.__version__ < "2.5" or not attention_is_fused("mlu", LARGE, key_heads=4)
    assert not attention_is_fused("mlu", (1, 12, 128, 64))
    assert not attention_is_fused("mlu", (1, 16, 80, 64))
    assert not attention_is_fused("mlu", (1, 16, 32, 264))
    for tokens, fills_its_blocks in ((128, False), (512, True)):
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device="mlu")
        assert attention_is_fused("mlu", (1, 16, tokens, 64), attn_mask=mask) == fills_its_blocks


@pytest.mark.simulate("mlu,missing=cumsum")
def test_a_missing_operator_runs_on_the_cpu_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.ones(2, device="mlu").cumsum(0).cumsum(0).tolist() == [1, 3]
    (warning,) = caught
    assert "'aten::cumsum.out' is not currently supported on the MLU backend" in str(warning.message)


@pytest.mark.simulate("mlu", ENABLE_FALLBACK_TO_CPU="off")
def test_the_fallback_can_be_turned_off():
    with pytest.raises(NotImplementedError, match="aten::mode"):
        torch.ones(2, device="mlu").mode()
