import os
import platform

import pytest
import torch
import torch.distributed as dist
from simulated_process import MIB, attention_is_fused, before, mebibytes, on, since
from torch.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.simulate("mps,memory=10MiB")
HIGH, LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"


def ones(*shape, **options):
    return torch.ones(*shape, device="mps", **options)


def test_the_module_is_as_small_as_on_a_mac():
    lacking = "_initialized device current_device manual_seed_all memory_allocated mem_get_info amp"
    assert not [name for name in lacking.split() if hasattr(torch.mps, name)]
    assert torch.backends.mps.is_built() and torch.mps.device_count() == 1
    assert platform.processor() == "arm"
    assert torch.backends.mps.is_macos_or_newer(15, 0) and not torch.backends.mps.is_macos_or_newer(15, 1)
    assert hasattr(torch.mps, "Stream") == (torch.__version__ >= "2.15")


@since("2.15")
def test_streams():
    side = torch.mps.Stream()
    with torch.mps.stream(side):
        assert torch.mps.current_stream() == side != torch.mps.default_stream()
    assert torch.mps.current_stream() == torch.mps.default_stream()


@since("2.7")
def test_a_data_loader_does_not_pin():
    with pytest.warns(UserWarning, match="not supported on MPS"):
        assert not next(iter(torch.utils.data.DataLoader([1], pin_memory=True))).is_pinned()


@pytest.mark.simulate("mps,macos=14.7")
def test_macos_14_is_too_old_from_torch_2_15():
    assert torch.backends.mps.is_available() == (torch.__version__ < "2.15")


@pytest.mark.simulate("mps,macos=12.2")
def test_an_old_macos():
    assert torch.backends.mps.is_built() and not torch.backends.mps.is_available()
    with pytest.raises(RuntimeError, match=r"supported on macOS 1\d\.\d\+"):
        ones(1)


def test_dtypes():
    for make in (
        lambda: ones(1, dtype=torch.float64),
        ones(1).double,
        lambda: ones(1).sum(dtype=torch.float64),
    ):
        with pytest.raises(TypeError, match="MPS framework doesn't support float64"):
            make()
    with pytest.raises(TypeError, match="Trying to convert Float8_e5m2 to the MPS backend"):
        ones(1, dtype=torch.float8_e5m2)
    for dtype in (torch.bfloat16, torch.complex64, torch.uint16):
        assert ones(1, dtype=dtype).tolist() == [1]


def test_memory_runs_out_at_the_high_watermark():
    held = [mebibytes(8, "mps"), mebibytes(8, "mps")]
    if torch.__version__ >= "2.13":
        assert torch.accelerator.get_memory_info() == (0, torch.mps.recommended_max_memory()) == (0, 10 * MIB)
    message = r"MPS backend out of memory \(MPS allocated: 16.00 MiB, .* max allowed: 17.00 MiB\). Tried to"
    with pytest.raises(RuntimeError, match=message) as raised:
        mebibytes(2, "mps")
    assert raised.type is RuntimeError
    held.pop()
    assert (torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()) == (8 * MIB, 16 * MIB)
    torch.mps.empty_cache()
    assert torch.mps.driver_allocated_memory() == 8 * MIB
    torch.mps.set_per_process_memory_fraction(0.9)
    with pytest.raises(RuntimeError, match=r"max allowed: 9\.00 MiB"):
        mebibytes(2, "mps")


@pytest.mark.simulate("mps,memory=20MiB")
def test_a_limit_set_before_the_first_tensor_holds():
    torch.mps.set_per_process_memory_fraction(0.1)
    with pytest.raises(RuntimeError, match=r"max allowed: 2\.00 MiB"):
        mebibytes(3, "mps")


@pytest.mark.simulate("mps,memory=10MiB,max_buffer=4MiB", **{HIGH: "0.0"})
def test_one_buffer_has_a_limit_even_when_memory_has_none():
    held = [mebibytes(3, "mps") for _ in range(8)]
    assert torch.mps.current_allocated_memory() == 3 * MIB * len(held)
    with pytest.raises(RuntimeError, match=r"^Invalid buffer size: 4\.00 MiB"):
        mebibytes(4, "mps")


@pytest.mark.parametrize(
    "message",
    [
        on("mps", "invalid low watermark ratio 1.4", **{HIGH: "0.7"}),
        on("mps", "invalid high watermark ratio 2.5", **{HIGH: "2.5"}),
        on("mps", "invalid low watermark ratio 3", **{HIGH: "lots", LOW: "3x"}),
    ],
)
def test_bad_watermarks(message):
    with pytest.raises(RuntimeError, match=message):
        ones(1)


@pytest.mark.simulate("mps,missing=cumsum+native_layer_norm", PYTORCH_ENABLE_MPS_FALLBACK="0")
def test_missing_operators_raise():
    os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"  # too late
    calls = {
        "mode": lambda: ones(2).mode(),
        "cumsum": lambda: ones(2).cumsum(0),
        "native_layer_norm": lambda: torch.layer_norm(ones(2), [2]),
    }
    for name, call in calls.items():
        with pytest.raises(
            NotImplementedError, match=f"'aten::{name}.*not currently implemented for the MPS"
        ):
            call()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mode", "MPS")
    assert torch.isin(ones(1), ones(1)).item()
    with pytest.warns(UserWarning, match="embedding_renorm_.*will fall back to run on the CPU"):
        torch.embedding_renorm_(ones(2, 2), ones(1, dtype=torch.long), 1, 2)


@pytest.mark.simulate("mps", PYTORCH_ENABLE_MPS_FALLBACK="false", GLOO_SOCKET_IFNAME="lo")
def test_any_value_but_zero_turns_the_fallback_on_though_not_for_collectives():
    with pytest.warns(UserWarning, match="'aten::mode' is not currently supported on the MPS backend"):
        assert ones(2).mode().values.device.type == "mps"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(NotImplementedError, match="c10d::allreduce_"):
        dist.all_reduce(ones(1))


@since("2.16")
def test_attention_is_fused_for_training_though_its_backward_builds_the_scores():
    query = torch.randn(2, 1, 2, 256, 8, device="mps", requires_grad=True)
    key = torch.randn(2, 256, 8, device="mps")
    torch.accelerator.reset_peak_memory_stats()
    output = scaled_dot_product_attention(query, key, key, is_causal=True)
    assert torch.accelerator.max_memory_allocated() < MIB
    output.sum().backward()
    assert torch.accelerator.max_memory_allocated() > MIB
    expected = scaled_dot_product_attention(query.cpu(), key.cpu(), key.cpu(), is_causal=True)
    torch.testing.assert_close(query.grad, torch.autograd.grad(expected.sum(), query)[0], atol=1e-4, rtol=0)
    assert not attention_is_fused("mps", (1, 2, 16, 32), dropout_p=0.1)
    assert scaled_dot_product_attention(*[ones(1, 2, 16, 32)] * 3, dropout_p=0.1).std() > 0


@since("2.13")
@before("2.16")
def test_attention_is_fused_for_inference_only():
    shape = (1, 2, 256, 32)
    assert not attention_is_fused("mps", shape)
    query = ones(shape)
    torch.accelerator.reset_peak_memory_stats()
    scaled_dot_product_attention(query, query, query)
    assert torch.accelerator.max_memory_allocated() < 4 * 2 * 256 * 256
    with pytest.raises(NotImplementedError, match="for MPS does not support dropout"):
        scaled_dot_product_attention(query, query, query, dropout_p=0.1)
    assert scaled_dot_product_attention(query.requires_grad_(), query, query, dropout_p=0.1).std() > 0


@pytest.mark.parametrize("is_nan", [on("mps", torch.__version__ < "2.5"), on("mps,masked_nan=1", True)])
def test_a_fully_masked_row(is_nan):
    query, mask = ones(1, 1, 2, 32), torch.tensor([[False, False], [True, True]], device="mps")
    for given in (mask, mask.float().log()):
        hidden, seen = scaled_dot_product_attention(query, query, query, given)[0, 0]
        assert (hidden.isnan() if is_nan else hidden.eq(0)).all() and seen.eq(1).all()


def test_a_non_blocking_copy_needs_its_source_until_a_sync():
    source = torch.ones(4)
    assert source.to("mps", non_blocking=True).tolist() == [1] * 4
    assert torch.ones(4).to("mps", non_blocking=True).tolist() != [1] * 4


@since("2.13")
def test_index_copy_checks_no_bounds():
    target = torch.zeros(2, device="mps")
    assert target.index_copy_(0, torch.tensor([1, 2], device="mps"), ones(2)).tolist() == [0, 1]


@before("2.16")
def test_adaptive_pooling_needs_divisible_sizes():
    assert torch.nn.functional.adaptive_avg_pool2d(ones(1, 4, 4), 2).tolist() == [[[1, 1], [1, 1]]]
    with pytest.raises(RuntimeError, match="must be divisible"):
        torch.nn.functional.adaptive_avg_pool2d(ones(1, 5, 5), 2)


def test_the_watermarks_are_read_at_the_first_allocation():
    os.environ.update({HIGH: "0.5", LOW: "0.4"})
    held = mebibytes(4, "mps")
    os.environ[HIGH] = "0"
    with pytest.raises(RuntimeError, match=r"max allowed: 5\.00 MiB"):
        held.clone()
