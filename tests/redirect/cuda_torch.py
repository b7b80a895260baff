"""CUDA code as scripts write it. test_redirect.py runs this file on each simulated device, redirected."""

import importlib.util
import io
import os
import pickle
import sys
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hf_anydevice

TRUE = os.environ["HF_ANYDEVICE_SIMULATE"].partition(",")[0]
CARDS = 2 if TRUE == "mlu" else 1
IS_EARLY_MPS = TRUE == "mps" and torch.__version__ < "2.5"
needs_autocast = pytest.mark.skipif(IS_EARLY_MPS, reason="this torch has no autocast for MPS")


def as_library(expression, **names):
    return eval(expression, {"__name__": "transformers.anything", "torch": torch, **names})


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.cuda(),
        lambda x: x.cuda(0, non_blocking=True),
        lambda x: x.cuda(device=torch.device("cuda"), memory_format=torch.preserve_format),
        lambda x: x.to("cuda"),
        lambda x: x.to("cuda:0", torch.float16),
        lambda x: x.to(0),
        lambda x: x.to(device=torch.device("cuda", 0), dtype=torch.int32),
        lambda x: x.to(torch.ones(1).cuda()),
        lambda x: x.type(torch.cuda.FloatTensor),
        lambda x: x.type("torch.cuda.LongTensor"),
        lambda x: x.type(x.cuda().long().type()),
        lambda x: x.new_ones(3, device="cuda"),
        lambda x: torch.ones_like(x, device="cuda:0"),
        lambda x: torch.as_tensor(x, device="cuda"),
        lambda x: torch.tensor([1, 1, 1], device=torch.cuda.current_device()),
        lambda x: torch.cuda.FloatTensor(x.numpy().astype("float64")),
        lambda x: torch.cuda.LongTensor([1, 1, 1]),
        lambda x: torch.cuda.HalfTensor(3).fill_(1),
        lambda x: torch.cuda.FloatTensor(x.size()).fill_(1),
    ],
)
def test_every_way_to_the_card_ends_on_the_device(make):
    tensor = make(torch.ones(3))
    assert (tensor.device, tensor.is_cuda) == (torch.device(TRUE, 0), True)
    assert tensor.tolist() == [1, 1, 1]


def test_every_function_with_a_device_argument_is_redirected():
    names = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if any(argument.name == "device" for argument in schema.arguments)
    }
    public = [name for name in names - {"Generator", "is_pinned", "pin_memory"} if not name.startswith("_")]
    found = [
        getattr(owner, name) for name in public for owner in (torch, torch.Tensor) if hasattr(owner, name)
    ]
    assert len(found) > 30
    assert [function for function in found if not hasattr(function, "__wrapped__")] == []


def test_modules_and_default_devices():
    for model in (nn.Linear(2, 2).cuda(), nn.Linear(2, 2).to("cuda:0"), nn.Linear(2, 2, device="cuda")):
        assert model.weight.device.type == TRUE
    assert nn.LazyLinear(2).cuda()(torch.ones(1, 5).cuda()).device.type == TRUE
    assert nn.LazyLinear(2).to("cuda")(torch.ones(1, 5).cuda()).device.type == TRUE
    with torch.device("cuda"):
        assert torch.zeros(1).device.type == TRUE
    with torch.device("meta"):
        assert torch.zeros(1).is_meta
        assert not torch.zeros(1).is_cuda
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert torch.zeros(1).is_cuda
    torch.set_default_tensor_type(torch.FloatTensor)
    assert not torch.zeros(1).is_cuda


def test_the_script_sees_cuda_and_libraries_the_true_device():
    from torch.cuda import is_available

    tensor = torch.ones(1).cuda()
    assert (is_available(), torch.cuda.device_count(), torch.device("cuda").type) == (True, CARDS, "cuda")
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(tensor.cpu(), torch.cuda.FloatTensor)
    asked = "torch.cuda.is_available(), torch.cuda.device_count(), tensor.is_cuda, torch.version.cuda"
    assert as_library(asked, tensor=tensor) == (False, 0, False, None)


def test_the_script_can_patch_torch_cuda_and_put_it_back():
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert not torch.cuda.is_available()
    assert torch.cuda.is_available()
    assert not as_library("torch.cuda.is_available()")


def test_other_arguments_are_left_alone(tmp_path):
    path = tmp_path / "cuda"
    torch.save({"cuda": "cuda:0"}, path)
    assert torch.load(path, map_location="cuda") == {"cuda": "cuda:0"}
    assert torch.ones(1).to("cpu", torch.int8).device.type == "cpu"
    with pytest.raises(RuntimeError, match="Invalid device string"):
        torch.ones(1).to("cuda:first")
    with pytest.raises(RuntimeError, match="must be cuda device"):
        torch.ones(1).cuda("cpu")


@pytest.mark.parametrize(
    "ask",
    [
        lambda: torch.ones(1).cuda(CARDS),
        lambda: torch.ones(1, device=f"cuda:{CARDS}"),
        lambda: nn.Linear(1, 1).to(CARDS),
        lambda: torch.cuda.set_device(CARDS),
        lambda: torch.cuda.get_device_name(CARDS),
    ],
)
def test_a_card_that_is_not_there_fails_with_the_cause(ask):
    with pytest.raises(RuntimeError, match=f"asks for cuda:{CARDS}, but this machine's {TRUE} has"):
        ask()


def test_choosing_a_card():
    with torch.cuda.device(f"cuda:{CARDS - 1}"):
        assert torch.ones(1).cuda().device.index == torch.cuda.current_device() == CARDS - 1
    assert torch.cuda.current_device() == 0
    properties = torch.cuda.get_device_properties("cuda")
    assert (properties.total_memory, properties.major) == ((0, 7) if IS_EARLY_MPS else (256 * 2**20, 8))
    assert torch.cuda.get_device_name(0) == properties.name != ""
    assert torch.cuda.is_bf16_supported(including_emulation=False) != IS_EARLY_MPS


@pytest.mark.skipif(not IS_EARLY_MPS, reason="this torch has autocast for the device")
def test_without_autocast_the_script_runs_in_float32():
    x = torch.ones(2, 2).cuda()
    with pytest.warns(UserWarning, match="Disabling"), torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::FutureWarning")
@needs_autocast
def test_autocast_and_scalers_in_each_spelling():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2).cuda()
    for context, dtype in (
        (torch.cuda.amp.autocast(), torch.float16),
        (torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
    ):
        with context:
            assert (
                layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.get_autocast_gpu_dtype() == dtype
            )
            assert torch.is_autocast_enabled()
            assert not as_library("torch.is_autocast_enabled('cuda')")
            with torch.autocast("cuda", enabled=False):
                assert layer(x).dtype == torch.float32
    for scaler in (torch.cuda.amp.GradScaler(), torch.amp.GradScaler(), torch.GradScaler(device="cuda")):
        assert scaler.scale(x).tolist() == [[2**16, 2**16]]

    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x.T

    with torch.autocast("cuda"):
        assert InFloat32.apply(x.half()).dtype == torch.float32


@pytest.mark.filterwarnings("error")
def test_tf32_reaches_a_device_that_has_it():
    for allowed in (True, False):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        assert torch.backends.cuda.matmul.allow_tf32 is allowed
        assert TRUE != "mlu" or torch.backends.mlu.matmul.allow_tf32 is allowed


def test_insisting_on_the_flash_kernel_still_computes():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q = torch.ones(1, 1, 4, 8, device="cuda", requires_grad=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(q, q, q).sum().item() == 32


def saved_on(tag):
    """A checkpoint as a machine with that card writes it: only the tag in the pickle differs."""
    saved, tagged = io.BytesIO(), io.BytesIO()
    torch.save({"weight": torch.arange(3.0)}, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tagged, "w") as target:
        for name in source.namelist():
            new = b"X" + len(tag).to_bytes(4, "little") + tag.encode()
            target.writestr(name, source.read(name).replace(b"X\x03\x00\x00\x00cpu", new))
    return io.BytesIO(tagged.getvalue())


@pytest.mark.parametrize(
    ("tag", "map_location", "lands_on"),
    [
        ("cuda:0", None, TRUE),
        ("cuda:7", "cpu", "cpu"),
        ("cuda:7", "cuda:0", TRUE),
        ("cuda:7", {"cuda:7": "cuda:0"}, TRUE),
        (f"{TRUE}:0", {"cuda:0": "cpu"}, "cpu"),
        ("cpu", torch.device("cuda"), TRUE),
        ("cpu", lambda storage, tag: storage.cuda(0), TRUE),
    ],
)
def test_checkpoints(tag, map_location, lands_on):
    weight = torch.load(saved_on(tag), map_location)["weight"]
    assert (weight.device.type, weight.tolist()) == (lands_on, [0, 1, 2])


def test_a_checkpoint_from_a_card_that_is_not_there():
    with pytest.raises(RuntimeError, match=r"asks for cuda:7.*map_location"):
        torch.load(saved_on("cuda:7"))


def test_data_parallel_takes_a_batch_from_the_host():
    model = nn.DataParallel(nn.Linear(2, 1)).cuda()
    assert model(torch.ones(4, 2)).device.type == TRUE
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert nn.parallel.data_parallel(model.module, torch.ones(4, 2), range(1)).shape == (4, 1)


@pytest.mark.parametrize("backend", ["nccl", None, "cpu:gloo,cuda:nccl"])
def test_one_process_under_nccl(backend, tmp_path):
    assert dist.is_nccl_available()
    place = {"init_method": f"file://{tmp_path}/store", "rank": 0, "world_size": 1}
    dist.init_process_group(backend, **place, device_id=torch.device("cuda:0"))
    try:
        assert backend != "nccl" or dist.get_backend() == "nccl"
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=["cuda:0"])
        for _ in range(3):
            model(torch.ones(1, 2).cuda()).sum().backward()
        assert model.module.weight.grad.tolist() == [[3, 3]]
        dist.barrier(device_ids=[0])
    finally:
        dist.destroy_process_group()


def test_what_has_no_equal_fails_with_the_cause():
    from torch.utils import cpp_extension

    with pytest.raises(RuntimeError, match="needs CUDA graphs"):
        torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="'add' is a custom CUDA kernel"):
        cpp_extension.load_inline("add", "", cuda_sources="__global__ void add() {}")
    with pytest.raises(RuntimeError, match="'add' is a custom CUDA kernel"):
        cpp_extension.load(name="add", sources=["add.cpp", "add.cu"])
    with pytest.raises(RuntimeError, match="cannot redirect"):
        torch._C._VariableFunctions.ones(1, device="cuda")
    assert importlib.util.find_spec("mamba_ssm") is None
    for name in ("mamba_ssm.ops", "flash_attn.ops.fused_dense"):
        with pytest.raises(ModuleNotFoundError, match="written for NVIDIA GPUs"):
            importlib.import_module(name)


def test_flash_attn():
    from flash_attn import flash_attn_func
    from flash_attn.bert_padding import unpad_input

    q = torch.ones(1, 4, 2, 8, device="cuda", dtype=torch.float16)
    assert flash_attn_func(q, q, q, causal=True).sum().item() == 64
    assert unpad_input is hf_anydevice.attention.bert_padding.unpad_input


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrappers_pickle_and_script_like_the_originals():
    def padded(x):
        return torch.cat([x, torch.zeros(1, device=x.device)]).to(torch.int32)

    if hasattr(torch.jit, "script"):
        assert torch.jit.script(padded)(torch.ones(1).cuda()).tolist() == [1, 0]
    for function in (torch.zeros, torch.fft.fftfreq, torch.Tensor.to):
        assert pickle.loads(pickle.dumps(function)) is function


@needs_autocast
def test_compiling_in_one_graph():
    layer = nn.Linear(3, 3).cuda()
    device = torch.device("cuda:0")

    def step(x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            y = layer(x.to(device) + torch.arange(3, device="cuda") + x.new_ones(3, device=device))
        return (
            y + torch.ones(3).cuda().type(y.dtype) + torch.tensor([1], device="cuda") + torch.rand_like(y) * 0
        )

    x = torch.ones(2, 3)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        results = [compiled(x), compiled(x), step(x)]
    assert [result.dtype for result in results] == [torch.bfloat16] * 3
    assert results[0].tolist() == results[2].tolist()


def test_undo():
    from torch import zeros

    hf_anydevice.deactivate()
    try:
        assert not torch.cuda.is_available()
        assert type(torch.cuda) is type(sys)
        assert torch.zeros is torch._C._VariableFunctions.zeros
        assert {"to", "cuda", "is_cuda"}.isdisjoint(vars(torch.Tensor))
        assert vars(torch)["OutOfMemoryError"] is torch._C.OutOfMemoryError
        assert importlib.util.find_spec("flash_attn") is None
        for call in (lambda: torch.ones(1).cuda(), lambda: zeros(1, device="cuda")):
            with pytest.raises(AssertionError, match="not compiled with CUDA"):
                call()
    finally:
        hf_anydevice.activate()
    assert torch.ones(1).cuda().device.type == TRUE
