"""Run by test_verify.py on a simulated device whose `cumsum` is wrong beyond 100 elements."""

import contextlib
import os
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import hf_anydevice
from hf_anydevice.diagnose import on_cpu
from hf_anydevice.diagnose.verifier import _host

DEVICE = hf_anydevice.device()
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def training(dtype=torch.float32):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.LogSigmoid()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5)).to(DEVICE, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True)
    for _ in range(2):
        model(torch.randn(6, 3, 8, 8, device=DEVICE, dtype=dtype)).square().mean().backward()
        optimizer.step()
    return list(model.state_dict().values())


def attention(dtype=torch.float16):
    parts = randn(3, 2, 2, 130, 32, dtype=dtype).requires_grad_()
    mask = randn(130, 130) > -1
    outs = [functional.scaled_dot_product_attention(*parts, *how) for how in ((mask,), (None, 0, True))]
    return [*outs, *torch.autograd.grad(outs, parts, [out.detach() for out in outs])]


def inference_under_autocast():
    if DEVICE.type == "mps" and torch.__version__ < "2.5":
        pytest.skip("this torch has no autocast on MPS")
    left, right = randn(2, 4, 8), randn(8, 8)
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.float16):
        product = torch.einsum("bij,jk->bik", left, right)
        return [product, torch.inner(left, right), functional.layer_norm(product, [8]), left.reshape(-1)]


def complex_numbers():
    values = randn(3, 3) + 1j * randn(3, 3)
    return [values.conj() @ values, torch.linalg.pinv(values), values.conj().imag * 2]


def sampling():
    chances = torch.rand(3, 50, device=DEVICE)
    made = [torch.multinomial(chances, 5), torch.bernoulli(chances), torch.randperm(9, device=DEVICE)]
    return [*made, torch.randint(7, (500,), device=DEVICE), torch.empty_like(chances).exponential_()]


def ties_and_infinities():
    values = randn(4, 90).round()
    masked = values.masked_fill(values > 0, -torch.inf)
    return [*values.topk(9), *values.max(1), masked.softmax(-1), (values.half() * 6e4).float()]


@pytest.mark.parametrize(
    "program", [training, attention, inference_under_autocast, complex_numbers, sampling, ties_and_infinities]
)
def test_verifying_changes_no_value_and_no_random_stream(program):
    def results(context):
        torch.manual_seed(0)
        with context as report:
            made = program()
        return report, [part.cpu() for part in (*made, torch.rand(3), torch.rand(3, device=DEVICE))]

    (_, plain), (report, verified) = results(contextlib.nullcontext()), results(hf_anydevice.verify())
    torch.testing.assert_close(verified, plain, rtol=0, atol=0)
    assert (report.faults, report.unchecked) == ([], {})
    assert report.checked > 3


def test_a_signature_is_checked_once():
    values = randn(4, 4)
    with hf_anydevice.verify() as report:
        for _ in range(50):
            values * 2, values * 2.0, values.T * 2, values.half()
    assert report.checked == 4


def test_growing_shapes_cost_few_checks_and_still_show_the_fault():
    values = randn(2000)
    with hf_anydevice.verify() as report:
        for length in range(1, 2001):
            values[:length].cumsum(0)
    assert [fault.call for fault in report.faults] == ["cumsum(float32[101], dim=0)"]
    assert report.checked < 200
    assert report.checked + sum(left.total() for left in report.unchecked.values()) == 2000


def test_what_is_not_checked_is_said(capsys):
    huge = randn(1).expand(2**20, 2**16)
    with hf_anydevice.verify() as report:
        huge[torch.tensor([0], device=DEVICE)]
        torch.poisson(randn(5).abs())
    assert {reason: list(left) for reason, left in report.unchecked.items()} == {
        "are too large to repeat": ["index"],
        "draw random numbers from a distribution that the verifier does not know": ["poisson"],
    }
    assert "calls that are too large to repeat (1): index" in capsys.readouterr().err


def test_of_an_optimizer_call_that_is_too_large_each_shape_is_checked(monkeypatch):
    monkeypatch.setattr(_host, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(_host, "_MOST_BYTES", 20_000)
    weights = [randn(size) for size in [200, 100] * 20]
    with hf_anydevice.verify() as report:
        torch._foreach_mul_(weights, 0.5)
    assert (report.checked, report.faults) == (1, [])
    assert "one tensor of each shape" in report.text()


def test_a_thread_is_verified_too():
    with hf_anydevice.verify() as report:
        thread = threading.Thread(target=lambda: randn(200).cumsum(0))
        thread.start()
        thread.join()
    assert [fault.operator for fault in report.faults] == ["cumsum"]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch compiles nothing under a mode")
def test_a_compiled_function_still_compiles_and_is_verified():
    compiled = torch.compile(lambda values: values.sin().cumsum(0), backend="aot_eager", fullgraph=True)
    with hf_anydevice.verify() as report:
        compiled(randn(200))
    assert [fault.operator for fault in report.faults] == ["cumsum"]


@pytest.mark.skipif("m1=1" not in os.environ["HF_ANYDEVICE_SIMULATE"], reason="for the chip with the fault")
@pytest.mark.parametrize(("queries", "keys"), [(16, 33_000), (33_000, 16)])
def test_tiles_are_right_despite_long_products(queries, keys):
    parts = [randn(1, length, 1, 16).requires_grad_() for length in (queries, keys, keys)]
    with hf_anydevice.verify() as report, hf_anydevice.attention.force_kernel("tiled"):
        hf_anydevice.attention.flash_attn_func(*parts).square().sum().backward()
    assert report.faults == []


def test_an_error_of_the_script_is_its_own():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), hf_anydevice.verify():
        randn(2, 3) @ randn(2, 3)


def test_the_script_holds_the_data_only_if_asked_and_overwrites_nothing(tmp_path):
    (tmp_path / "wrong_cumsum.py").write_text("mine")
    secret = torch.full((200,), 0.73125).to(DEVICE)
    for keep_data in (False, True):
        with hf_anydevice.verify(keep_data=keep_data):
            secret.cumsum(0)
    names = ["wrong_cumsum.py", "wrong_cumsum_2.py", "wrong_cumsum_3.pt", "wrong_cumsum_3.py"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert (tmp_path / names[0]).read_text() == "mine"
    assert not any(word in (tmp_path / names[1]).read_text() for word in ("731", "on_device", "hf_anydevice"))
    assert torch.equal(torch.load(tmp_path / names[2], weights_only=True)[0], secret.cpu())


@pytest.fixture
def move_to_cpu(monkeypatch):
    def move(names):
        monkeypatch.setenv("HF_ANYDEVICE_ON_CPU", names)
        on_cpu.start()

    yield move
    on_cpu.stop()


@pytest.mark.parametrize("name", ["cumsum", " Aten::cumsum.out , ", "torch.cumsum", "cumsum_"])
def test_an_operator_on_the_cpu_is_right_until_that_is_undone(move_to_cpu, name):
    ones = torch.ones(200, device=DEVICE)
    move_to_cpu(name)
    assert ones.cumsum(0)[-1] == ones.clone().cumsum_(0)[-1] == 200
    on_cpu.stop()
    assert ones.cumsum(0)[-1] != 200


@pytest.mark.parametrize(
    ("program", "names"),
    [
        (training, "convolution,convolution_backward,native_batch_norm,_foreach_add,addmm,sum,relu"),
        (training, "batch_norm,linear,max_pool2d,log_sigmoid,_to_copy,clone,fill,zeros_like,mul"),
        (attention, "scaled_dot_product_attention"),
        (inference_under_autocast, "layer_norm,bmm"),
    ],
)
def test_any_kind_of_operator_moves_to_the_cpu(move_to_cpu, program, names):
    expected = program()
    move_to_cpu(names)
    torch.manual_seed(0)
    torch.testing.assert_close(program(), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("name", "words"), [("sofmax", "The nearest are: softmax, "), ("view", "only holds, views or moves")]
)
def test_a_wrong_name_stops_the_program(move_to_cpu, capsys, name, words):
    with pytest.raises(SystemExit, match="2"):
        move_to_cpu(f"add,{name}")
    assert words in capsys.readouterr().err
