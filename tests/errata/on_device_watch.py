"""What a program can notice of the errata. The tests share one process, and run in this order."""

import logging
import os
import threading
from pathlib import Path

import pytest
import torch
from calls import CALLS
from on_device import why_wrong
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import hf_anydevice

MPS = torch.device("mps:0")
VERDICTS = Path(os.environ["XDG_CACHE_HOME"], "hf-anydevice", "errata")


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.seen.append(str(operator))
        return operator(*arguments, **options or {})


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        self.seen.append(function.__name__)
        return function(*arguments, **options or {})


def is_guarded(operator):
    return "ops/guard.py" in torch._C._dispatch_dump(f"aten::{operator}")


def test_nothing_is_written_before_the_first_use():
    torch.ones(3) * 2
    assert hf_anydevice.status()
    assert not VERDICTS.exists()
    assert not is_guarded("mul.Tensor")


def test_the_first_use_shows_nothing_of_the_probes(caplog, recwarn):
    torch.manual_seed(5)
    streams = torch.get_rng_state(), torch.mps.get_rng_state()
    Operators.seen = Functions.seen = seen = []
    with torch.autocast("mps"), torch.inference_mode(), Operators(), Functions():
        first = torch.empty(64, device="mps")
    assert seen == ["empty", "aten.empty.memory_format"]
    assert torch.accelerator.max_memory_allocated() == torch.mps.current_allocated_memory() == first.nbytes
    assert all(map(torch.equal, streams, (torch.get_rng_state(), torch.mps.get_rng_state())))
    assert (caplog.messages, list(recwarn), threading.active_count()) == ([], [], 1)
    assert len(list(VERDICTS.glob("*.json"))) == 1


def test_only_operators_with_an_erratum_are_touched():
    assert all(map(is_guarded, ["mul.Tensor", "mul_.Tensor", "mul.out", "constant_pad_nd"]))
    assert not any(map(is_guarded, ["empty.memory_format", "copy_", "convolution", "tril", "softplus"]))
    assert "first_use" not in torch._C._dispatch_dump("aten::empty_strided")


def test_a_large_probe_waits_for_its_trigger_keeps_the_peak_and_retires():
    assert is_guarded("_unique2")
    torch.empty(2**20, dtype=torch.uint8, device="mps")
    peak = torch.accelerator.max_memory_allocated()
    assert torch.tensor([7, 3, 7]).to("mps").unique(return_inverse=True)[1].tolist() == [1, 0, 1]
    assert torch.accelerator.max_memory_allocated() == peak
    assert not is_guarded("_unique2")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize("shape", [(), (5,)], ids=str)
def test_arithmetic_with_numbers_stays_bit_for_bit(dtype, shape):
    def results(values):
        return [
            values * 0.1,
            values * 70_000,
            3 + values,
            values / 7,
            values + True,
            values.clone().mul_(True),
        ]

    values = (torch.rand(shape) * 9).to(dtype)
    torch.testing.assert_close(results(values.to(MPS)), results(values), rtol=0, atol=0, check_device=False)


def test_a_wrong_call_keeps_its_error():
    scalar = torch.rand(4)[2]
    with pytest.raises(RuntimeError, match="can't be cast to the desired output type"):
        torch.ones(3, dtype=torch.int64, device=MPS).mul_(scalar)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(16, 40_000, device=MPS) @ torch.ones(39_999, 16, device=MPS)


def test_an_in_place_way_round_counts_as_one_write():
    values = torch.ones(3, device=MPS)
    before = values._version
    assert values.mul_(torch.arange(4.0)[2]) is values
    assert (values._version, values.tolist()) == (before + 1, [2, 2, 2])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_goes_the_way_round_in_both_passes(backend):
    def model(frames, sigma, heads):
        padded = functional.pad(frames * sigma, (0, 0, 0, 0, 1, 0))
        return padded.square().mean(), functional.scaled_dot_product_attention(*heads, is_causal=True)

    def results(function, device):
        torch.manual_seed(0)
        frames = torch.randn(1, 1, 2, 256, 256).to(device).requires_grad_()
        heads = [torch.randn(1, 2, 16, 64).half().to(device) for _ in range(3)]
        loss, attended = function(frames, torch.arange(5.0)[3], heads)
        return loss, attended, torch.autograd.grad(loss * 1e5, frames)

    torch.compiler.reset()
    found = results(torch.compile(model, backend=backend, fullgraph=True), MPS)
    torch.testing.assert_close(found, results(model, "cpu"), rtol=0.01, atol=0.01, check_device=False)


def test_a_dispatch_mode_sees_guarded_attention_as_it_would_without_the_guard():
    heads = [torch.randn(1, 2, 4, 8).to(MPS) for _ in range(3)]
    Operators.seen = []
    with Operators():
        found = functional.scaled_dot_product_attention(*heads)
    assert Operators.seen == ["aten._scaled_dot_product_attention_math_for_mps.default"]
    assert found.shape == heads[0].shape


def test_the_compiler_does_not_take_up_a_guard():
    scale = torch.compiler.disable(lambda values: values * torch.arange(5.0)[3], recursive=False)
    graphs = []
    compiled = torch.compile(
        lambda values: scale(values), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert compiled(torch.ones(2, device=MPS)).tolist() == [3, 3]
    assert graphs == []


def test_the_user_can_still_register_a_kernel():
    library = torch.library.Library("aten", "IMPL")
    library.impl("constant_pad_nd", lambda values, *_: values + 1, "MPS")
    assert functional.pad(torch.zeros(1, device=MPS), (1, 1)).tolist() == [1]
    library._destroy()


def test_deactivating_takes_the_guards_off_and_activating_needs_no_new_tensor():
    values, scalar = torch.ones(1, device=MPS), torch.arange(5.0)[3]
    hf_anydevice.deactivate()
    assert not is_guarded("mul.Tensor")
    assert (values * scalar).tolist() == [0]
    hf_anydevice.activate()
    assert (values * scalar).tolist() == [3]


def test_a_torch_that_hands_out_no_kernel_is_served_too(monkeypatch, caplog):
    from hf_anydevice.errata import switch

    hf_anydevice.deactivate()
    monkeypatch.delattr(torch.library, "get_kernel")
    monkeypatch.setattr(switch, "_used", {})
    hf_anydevice.activate()
    names = ["cpu-scalar-offset", "padding-of-large-frames"]
    with caplog.at_level(logging.WARNING):
        assert [why_wrong(CALLS[name], MPS) for name in names] == ["", ""]
    assert "could not" not in caplog.text
    assert "BackendSelect" in torch._C._dispatch_dump("aten::mul.Tensor")
