"""The options `faults` and `corrupt`."""

import os
import signal
import sys
import traceback
from pathlib import Path

import fault_cases
import pytest
import torch
import torch.nn.functional as F
from fault_cases import gradients, some
from simulated_process import on, since
from torch.utils._pytree import tree_map_only

import anydevice_simulator
from anydevice_simulator import SimulatorError, parse

ABORTS = {
    *("linear-of-expanded-input", "linear-of-long-transposed-input", "scan-along-outer-dimension"),
    *("huge-tensor-aborts", "threads-race", "narrow-bfloat16-product", "grouped-product-has-no-kernel"),
    *("layer-norm-backward-overruns-scratch", "half-conv1d-crashes", "ctc-loss-crashes"),
}
RAISES = {
    "long-convolution-refused": "Output channels > 65536",
    "causal-attention-does-not-launch": "invalid argument",
    "batch-norm-does-not-compile": "miopenStatusUnknownError",
    "huge-nearest-resize": "invalid configuration argument",
}


def result_on(device, function, *arguments):
    torch.set_default_device(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), function(*arguments))


def agree(got, want):
    try:
        torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
    except AssertionError:
        return False
    return True


def ending_of(function, *arguments):
    """Runs it in a child, which gets a device of its own as long as this process has not used one."""
    if not (child := os.fork()):
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc(-4)
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def show(fault, device, function, striking, sparing):
    from anydevice_simulator import faults

    wanted = result_on("cpu", function, striking)
    faults.install([fault], anydevice_simulator.active)
    assert agree(result_on(device, function, sparing), result_on("cpu", function, sparing)), fault.id
    if fault.id in ABORTS:
        signal.signal(signal.SIGABRT, signal.SIG_DFL)  # pytest would print every thread's stack
        result_on(device, function, striking)
    elif fault.id in RAISES:
        with pytest.raises(RuntimeError, match=RAISES[fault.id]):
            result_on(device, function, striking)
    else:
        assert not agree(result_on(device, function, striking), wanted), fault.id


# Each starts with one fault that strikes no other case, so that the device has the kernels that faults need.
@since("2.13")
@pytest.mark.parametrize(
    ("device", "cases"),
    [
        on("mps,shrink=65536,faults=tril-of-infinity", "mps", "MPS"),
        on("rocm,shrink=65536,faults=attention-mask-of-other-dtype", "cuda", "ROCM"),
    ],
)
def test_each_fault_strikes_at_its_trigger_and_spares_the_call_beside_it(device, cases):
    from anydevice_simulator.faults import catalogue

    torch.set_num_threads(1)
    agree(torch.ones(1), torch.ones(1))  # or each child would import what this imports
    table, every = getattr(fault_cases, cases), catalogue.of(anydevice_simulator.active.profile)
    assert {fault.id for fault in every} == set(table)
    if torch.__version__ >= "2.16":  # attention in training no longer takes the math kernel
        every = [fault for fault in every if fault.id != "masked-row-gives-nan-in-training"]
    endings = {fault.id: ending_of(show, fault, device, *table[fault.id]) for fault in every}
    assert {name: code for name, code in endings.items() if code} == dict.fromkeys(
        ABORTS & set(table), -signal.SIGABRT
    )


@since("2.13")
@pytest.mark.simulate("mps,faults=all")
def test_faults_strike_in_compiled_graphs_and_their_backward_passes():
    def pad(frames):
        return F.pad(frames, (0, 0, 0, 0, 1, 0))

    frames = torch.ones(1, 1, 1, 256, 256, device="mps")
    assert not torch.compile(pad, backend="aot_eager")(frames).any()

    def normalize(weight):
        return F.layer_norm(rows, [8], weight)

    rows = result_on("cpu", some, 3, 8)
    wanted = result_on("cpu", gradients, normalize, torch.ones(8))
    rows, compiled = rows.to("mps"), torch.compile(normalize, backend="aot_eager")
    assert not agree(result_on("mps", gradients, compiled, torch.ones(8, device="mps")), wanted)


@pytest.mark.simulate("mps,faults=cpu-scalar-offset")
def test_a_faulty_operator_keeps_the_devices_rules():
    values = torch.ones(2, dtype=torch.float16, device="mps")
    assert (values * 2.5).dtype == torch.float16
    assert values.mul_(2) is values
    assert torch.mul(values, 2, out=values.new_empty(0)).tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="same device"):
        values * torch.ones(2)


@pytest.mark.simulate("mps,faults=lookup-in-huge-table")
def test_huge_sizes_are_the_real_ones_unless_they_are_shrunk():
    table = torch.empty(2**21 + 1, 2**10, dtype=torch.int8, device="mps")  # untouched, so it costs nothing
    table[-2:] = 1
    assert table.index_select(0, torch.tensor([2**21 - 1, 2**21], device="mps"))[:, 0].tolist() == [1, 0]


@pytest.mark.simulate("mps")
def test_faults_are_chosen_by_release_chip_and_system():
    from anydevice_simulator.faults import choose

    def chosen(text):
        return {fault.id for fault in choose(parse(text))}

    assert "long-batched-product" in chosen("mps,faults=known,chip=M2 Max") - chosen("mps,faults=known")
    assert ("cpu-scalar-offset" in chosen("mps,faults=known")) == (torch.__version__ < "2.14")
    assert {"long-batched-product", "cpu-scalar-offset"} <= chosen("mps,faults=all")
    aborts = "narrow-bfloat16-product"
    assert aborts in chosen("rocm,faults=all,arch=gfx1201")
    assert aborts not in chosen("rocm,faults=all") | chosen("rocm,faults=all,arch=gfx1201,rocm=7.0")
    assert chosen("mps,faults=#187117, Tril_of_Infinity,chip=m1") == {"cpu-scalar-offset", "tril-of-infinity"}
    with pytest.raises(SimulatorError, match="Did you mean cpu-scalar-offset"):
        chosen("mps,faults=cpu-scalar-ofset")


@pytest.mark.simulate("mps")
def test_the_manual_lists_every_fault():
    from anydevice_simulator.faults import catalogue

    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text(encoding="utf-8")
    assert [
        each.id for each in catalogue.of("mps") + catalogue.of("rocm") if f"`{each.id}`" not in manual
    ] == []


@since("2.13")
@pytest.mark.simulate("mps,chip=m2max,macos=26.2")
def test_a_mac_reports_its_chip_and_system():
    assert torch.backends.mps.get_name().startswith("Apple M2 Max")
    assert [torch.backends.mps.is_macos_or_newer(26, minor) for minor in (2, 3)] == [True, False]


@pytest.mark.simulate("rocm,rocm=6.4")
def test_a_card_reports_its_release_of_rocm():
    assert torch.version.hip == "6.4.0"


BACKWARD = {
    "gelu_backward": F.gelu,
    "silu_backward": F.silu,
    "_softmax_backward_data": lambda x: x.softmax(-1),
    "native_layer_norm_backward": lambda w: F.layer_norm(some(2, 3, 4, 4).requires_grad_(), w.shape, w),
    "convolution_backward": lambda w: F.conv2d(some(1, 4, 5, 5).requires_grad_(), w[..., None]),
    "embedding_dense_backward": lambda w: F.embedding(torch.tensor([1, 2]), w[0]),
    "slice_backward": lambda x: x[1:],
}


@pytest.mark.parametrize(
    "device",
    [
        on(f"{name},corrupt={'+'.join(BACKWARD)}", name.replace("rocm", "cuda"))
        for name in ("mps", "rocm", "mlu")
    ],
)
def test_corrupt_reaches_backward_operators(device):
    for name, function in BACKWARD.items():
        [got], [want] = (
            result_on(place, gradients, function, result_on("cpu", some, 3, 4, 4).to(place))
            for place in (device, "cpu")
        )
        torch.testing.assert_close(got, want * 1.1, rtol=1e-4, atol=1e-5, msg=name)


@since("2.13")
@pytest.mark.simulate("mps,corrupt=linear_backward")
def test_corrupt_reaches_the_backward_pass_of_metals_linear():
    inputs = torch.ones(1, 1, device="mps", requires_grad=True)
    F.linear(inputs, torch.ones(1, 1, device="mps")).backward()
    assert inputs.grad.item() == pytest.approx(1.1)


@pytest.mark.simulate("rocm")
def test_corrupt_refuses_what_the_device_never_runs():
    for name in ("linear_backward", "matmul_backward", "embedding_backward", "mm_backward", "view"):
        with pytest.raises(SimulatorError, match="no kernel of its own"):
            anydevice_simulator.corrupt(parse(f"rocm,corrupt={name}"))
