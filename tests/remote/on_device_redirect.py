"""Remote code's calls to CUDA. test_remote.py runs this on a simulated device."""

import copy
import inspect
import traceback

import pytest
import torch

from anydevice_conformance.suites.fixes._remote import model

X = torch.arange(4.0)


@pytest.mark.parametrize(
    ("top", "forward"),
    [
        ("", "return x.cuda()"),
        ("", "return x.cuda(0, non_blocking=True)"),
        ("", "return x.to('cuda:0')"),
        ("", "return x.to(f'cuda:{torch.cuda.current_device()}')"),
        ("DEVICE = torch.device('cuda')", "return torch.arange(4.0, device=DEVICE)"),
        ("def make(device='cuda'): return torch.arange(4.0).to(device)", "return make()"),
        ("from .settings import WHERE", "return x.to(WHERE)"),
        ("import torch as th", "return th.cuda.FloatTensor([0, 1, 2, 3])"),
        ("", "return x.long().type(torch.cuda.FloatTensor)"),
        ("dtype = torch.cuda.FloatTensor", "return x.type(dtype)"),
        ("", "return x.type('torch.cuda.LongTensor')"),
        ("", "return x.long().type(self.scale.type())"),
        ("", "return torch.nn.PReLU().cuda()(x.cuda())"),
        (
            "from torch.cuda import Stream, stream",
            """
            with stream(side := Stream()), torch.cuda.device(0), torch.cuda.nvtx.range("copy"):
                x = x.cuda()
            x.record_stream(side)
            torch.cuda.current_stream().wait_stream(side)
            torch.cuda.synchronize()
            return x
            """,
        ),
        ("", "with torch.device('cuda'):\n    return torch.arange(4.0)"),
        ("", "options = {'device': 'cuda'}\nreturn torch.arange(4.0, **options)"),
        ("", "return x.new_tensor([0, 1, 2, 3], device='cuda')"),
        ("", "torch.cuda.initial_seed()\nreturn x.cuda()"),
        (
            "",
            "x = x.clone()\nx = x.to(self.device, non_blocking=True)\nreturn x",
        ),
    ],
)
def test_it_reaches_the_device(top, forward, device, tmp_path):
    output = model(tmp_path, top, forward, settings="WHERE = 'cuda'").to(device)(X)
    assert (output.device, output.tolist()) == (device, X.tolist())


@pytest.mark.parametrize(
    "check",
    [
        "assert x.is_cuda, 'needs a GPU'",
        "assert x.device.type == 'cuda' and x.ndim, 'needs a GPU'",
        "assert torch.cuda.is_available() and all(one.is_cuda for one in [x]), 'needs a GPU'",
        "if not str(x.device).startswith('cuda'):\n    raise AssertionError('needs a GPU')",
        "if x.is_cuda:\n    x = x + 0\nelse:\n    raise AssertionError('needs a GPU')",
    ],
)
def test_a_check_that_would_stop_the_model_lets_the_device_pass_and_not_the_cpu(check, device, tmp_path):
    remote = model(tmp_path, forward=f"{check}\nreturn x.is_cuda")
    assert remote(X.to(device)) is False
    with pytest.raises(AssertionError, match="needs a GPU"):
        remote(X)


def test_a_check_in_a_file_that_is_only_tried_still_fails(tmp_path):
    top = "HAS = True\ntry:\n    from .kernels import torch\nexcept Exception:\n    HAS = False"
    kernels = "import torch\nassert torch.cuda.is_available()"
    assert model(tmp_path, top, "return HAS", kernels=kernels)(None) is False


@pytest.mark.parametrize(
    "forward",
    [
        "return 'fused' if x.is_cuda else 'plain'",
        "if x.device.type == 'cuda':\n    return 'fused'\nreturn 'plain'",
        "return 'fused' if x.device == torch.device('cuda:0') else 'plain'",
        "return 'fused' if torch.cuda.is_available() or torch.cuda.device_count() else 'plain'",
        "assert not x.is_cuda\nreturn 'plain'",
        "try:\n    assert x.is_cuda\nexcept AssertionError:\n    return 'plain'",
        "if x.is_cuda:\n    return 'fused'\nelif x.ndim:\n    return 'plain'\nelse:\n    raise ValueError",
        "try:\n    torch.cuda.get_device_capability()\nexcept Exception:\n    return 'plain'",
        "return {'cpu': 'plain'}[x.to('cuda' if torch.cuda.is_available() else 'cpu').device.type]",
        "card = torch.device('cuda:0')\nreturn 'fused' if x.device == card else 'plain'",
        "return 'fused' if isinstance(x, torch.cuda.FloatTensor) else 'plain'",
        "def pick(device):\n    return {'cuda': 'plain'}[device]\nreturn pick(device='cuda')",
        "return 'fused' if torch.amp.GradScaler(device='cuda').is_enabled() else 'plain'",
        "return 'fused' if torch.cuda.memory_allocated() or torch.cuda.get_rng_state_all() else 'plain'",
        "with torch.autocast('cuda'):\n    return {torch.float32: 'plain'}[(x[None] @ x[:, None]).dtype]",
    ],
)
@pytest.mark.parametrize("top", ["", "def never_called(x):\n    return x.cuda()"])
def test_code_with_a_fallback_keeps_it(top, forward, device, tmp_path):
    assert model(tmp_path, top, forward).to(device)(X.to(device)) == "plain"


@pytest.mark.parametrize("region", ["torch.autocast('cuda', torch.float16)", "torch.cuda.amp.autocast()"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_autocast_stays_off_beside_a_call_that_is_served(region, dtype, device, tmp_path):
    remote = model(tmp_path, forward=f"x = x.cuda()\nwith {region}:\n    return x[None] @ x[:, None]")
    assert remote.to(device, dtype)(X.to(dtype)).dtype == dtype


def test_the_script_and_torch_are_left_alone(device, tmp_path):
    before = torch.zeros, torch.Tensor.to, torch.Tensor.cuda, type(torch.cuda)
    output = model(tmp_path, forward="return x.cuda()")(X)
    assert before == (torch.zeros, torch.Tensor.to, torch.Tensor.cuda, type(torch.cuda))
    assert not (output.is_cuda or torch.cuda.is_available())
    with pytest.raises((AssertionError, RuntimeError)):
        X.cuda()


def test_it_compiles_whole_copies_and_saves_its_code_unchanged(device, tmp_path):
    forward = "return (x.cuda() + torch.ones(4, **{'device': 'cuda'})).to(x.device) * self.scale"
    remote = copy.deepcopy(model(tmp_path, forward=forward).to(device))
    compiled = torch.compile(remote, backend="aot_eager", fullgraph=True)
    assert compiled(X.to(device)).tolist() == (X + 1).tolist()
    assert "anydevice" not in inspect.getsource(inspect.getmodule(remote))


def test_moves_and_conversions_that_need_no_help_still_compile_whole(device, tmp_path):
    forward = """
        dtype, kind = x.dtype, torch.LongTensor
        steps = torch.tensor([1, 1, 1, 1], device=x.device).type(dtype)
        return x.type(kind).to(x.device) + steps
    """
    compiled = torch.compile(model(tmp_path, forward=forward), backend="eager", fullgraph=True)
    assert compiled(X.to(device)).tolist() == (X + 1).tolist()


def test_a_traceback_shows_the_line_as_it_was_written(device, tmp_path):
    with pytest.raises(RuntimeError, match="asks for cuda:7") as raised:
        model(tmp_path, forward="y = x\nreturn y.cuda(7)")(X)
    assert "return y.cuda(7)" in [frame.line for frame in traceback.extract_tb(raised.tb)]


def test_torchscript_is_not_handed_to_the_fuser_for_cuda(device, tmp_path):
    top = """
        torch._C._jit_set_profiling_mode(False)
        torch._C._jit_set_profiling_executor(False)

        @torch.jit.script
        def gate(x):
            return x * x.sigmoid() + 1
    """
    output = model(tmp_path, top, "return gate(x)")(X.to(device))
    torch.testing.assert_close(output.cpu(), X * X.sigmoid() + 1)


WIDE = """
    import numpy
    TABLE = numpy.arange(4.0)
    def table():
        return torch.from_numpy(TABLE)
"""


@pytest.mark.parametrize(
    "forward",
    [
        "return table().to(x.device) * x",
        "return table().to(device=x.device) * x",
        "return table().cuda() * x",
        "return torch.tensor(TABLE, device=x.device) * x",
        "return torch.as_tensor(TABLE, device='cuda') * x",
        "return ((table() * 1j).to(x.device) * x).imag",
    ],
)
def test_float64_data_reaches_the_device(forward, device, tmp_path):
    output = model(tmp_path, WIDE, forward)(X.to(device))
    assert (output.device, output.tolist()) == (device, (X * X).tolist())


def test_a_move_of_float64_with_a_fallback_or_with_too_many_digits_still_fails(device, tmp_path):
    if device.type != "mps":
        pytest.skip("this device holds float64")
    forward = "try:\n    return table().to(x.device)\nexcept TypeError:\n    return 'plain'"
    assert model(tmp_path, WIDE, forward)(X.to(device)) == "plain"
    with pytest.raises(TypeError, match="Cannot convert"):
        model(tmp_path, WIDE, "return (table() + 2**24).to(x.device)")(X.to(device))


@pytest.mark.parametrize(
    "call", ["torch.load(x)", "torch.load(f=x, map_location=None)", "torch.load(x, 'cuda')"]
)
def test_it_loads_a_file_from_a_cuda_card(call, device, tmp_path, monkeypatch):
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(X, tmp_path / "x.pt")
    remote = model(tmp_path, forward=f"return {call}")
    with (tmp_path / "x.pt").open("rb") as opened:
        for file in (tmp_path / "x.pt", opened):
            assert (remote(file) + X.to(device)).tolist() == (2 * X).tolist()
