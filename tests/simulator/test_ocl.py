"""Each expectation, but for the two memory sizes and fp64=0, was seen on pytorch_ocl 0.2.0 over PoCL."""

import math

import pytest
import torch
from simulated_process import mebibytes, since
from torch.nn.functional import cross_entropy

pytestmark = pytest.mark.simulate("ocl,memory=8MiB")


def ones(*shape, **options):
    return torch.ones(*shape, **options).to("ocl:0")


def test_the_module_is_a_class_with_seven_names():
    assert isinstance(torch.ocl, type)
    names = "_is_in_bad_fork device empty_cache enable_profiling manual_seed_all profile synchronize"
    assert sorted(name for name in vars(torch.ocl) if not name.startswith("__")) == names.split()


@since("2.13")
def test_what_torch_cannot_do_with_it():
    failures = [
        (torch.accelerator.is_available, AttributeError, "is_available"),
        (torch.random.fork_rng().__enter__, AttributeError, "device_count"),
        (lambda: list(torch.utils.data.DataLoader([1], pin_memory=True)), AttributeError, "is_available"),
        (lambda: torch.autocast("ocl", enabled=False), AssertionError, "get_amp_supported_dtype"),
        (torch.accelerator.empty_cache, RuntimeError, "not a DeviceAllocator"),
        (torch.accelerator.synchronize, RuntimeError, "synchronizing all streams"),
        (lambda: torch.Event("ocl:0").record(), RuntimeError, "doesn't support events"),
        (lambda: torch.Generator("ocl"), NotImplementedError, "getNewGenerator"),
        (lambda: ones(1).to("cpu", non_blocking=True), NotImplementedError, "getPinnedMemoryAllocator"),
        (lambda: torch.ones(1, device="ocl:1"), RuntimeError, "Invalid Device #1"),
        (lambda: ones(1, dtype=torch.complex64), RuntimeError, "Unsupported data type:ComplexFloat"),
    ]
    for call, error, message in failures:
        with pytest.raises(error, match=message):
            call()


def test_half_precision_is_stored_but_not_computed():
    for dtype in (torch.float16, torch.bfloat16):
        tensor = ones(1, dtype=dtype)
        assert tensor.tolist() == [1]
        with pytest.raises(RuntimeError, match=r"Failed to build program|Unsupported bind"):
            tensor * 3


def test_float64_becomes_float32_without_the_extension():
    with pytest.warns(UserWarning, match="does not support cl_khr_fp64"):
        assert ones(1, dtype=torch.float64).dtype == torch.float32


@pytest.mark.simulate("ocl,fp64=1")
def test_float64_is_real_with_the_extension():
    assert (ones(1, dtype=torch.float64) + 1e-12).item() > 1


def test_allocations_are_rounded_up_to_a_power_of_two():
    held = mebibytes(4.1, "ocl")
    with pytest.raises(RuntimeError, match="clCreateBuffer"):
        mebibytes(1, held.device)


def test_missing_operators_are_the_cpus():
    for _ in range(2):
        with pytest.warns(UserWarning, match="'aten::index_select' is not currently supported on the ocl"):
            assert torch.embedding(ones(2, 1), ones(1, dtype=torch.long)).tolist() == [[1]]
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.histc(ones(2, dtype=torch.long))
    state = torch.get_rng_state()
    torch.multinomial(ones(4), 1)
    assert not torch.equal(torch.get_rng_state(), state)


def test_moving_a_model_unties_weights():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model[1].weight = model[0].weight
    assert model.to("ocl")[1].weight is not model[0].weight


def test_an_empty_cache_cannot_be_extended():
    with pytest.raises(RuntimeError, match="dim does not match shape"):
        torch.cat([ones(0), ones(1, 1, 2)], -2)


def test_the_mean_loss_counts_ignored_labels():
    scores, labels = ones(2, 3).requires_grad_(), torch.tensor([1, -100]).to("ocl")
    loss = cross_entropy(scores, labels)
    loss.backward()
    assert (loss.item(), scores.grad[0, 0].item()) == pytest.approx((math.log(3) / 2, 1 / 6))
    with pytest.raises(RuntimeError, match="Weight NLLLoss isn't supported"):
        cross_entropy(scores, labels, ones(3))
    with pytest.raises(RuntimeError, match="Ignore index isn't supported"):
        cross_entropy(scores, labels, ignore_index=0)


@pytest.mark.simulate("ocl,quirks=1")
def test_quirks():
    with pytest.raises(RuntimeError, match="two devices, ocl and ocl:0"):
        torch.ones(1, device="ocl") + ones(1)
    with pytest.raises(RuntimeError, match="must be contiguous"):
        ones(2, 2).t().fill_(2)
