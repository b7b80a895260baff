"""What the simulated devices have in common."""

import copy
import io
import math

import pytest
import torch
from simulated_process import MIB, mebibytes, on, works_after_fork
from torch import nn
from torch.nn.functional import dropout, scaled_dot_product_attention

FULL = [on("mps", "mps"), on("rocm", "cuda"), on("mlu", "mlu")]
EVERY = [*FULL, on("ocl", "ocl")]
TWO_CARDS = [on("rocm,devices=2,memory=8MiB", "cuda"), on("mlu,devices=2,memory=8MiB", "mlu")]


@pytest.mark.parametrize("device", EVERY)
def test_tensors_are_truly_on_the_device(device):
    tensor = torch.arange(4.0, device=device)
    assert type(tensor) is torch.Tensor and tensor.device == torch.device(device, 0)
    with pytest.raises(TypeError, match="can't convert"):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(4)
    assert (tensor + torch.tensor(1.0)).tolist() == [1, 2, 3, 4]

    saved = io.BytesIO()
    torch.save((tensor, tensor[1:]), saved)
    saved.seek(0)
    whole, view = torch.load(saved)
    view.zero_()
    assert (whole.device, whole.tolist(), tensor.tolist()) == (tensor.device, [0] * 4, [0, 1, 2, 3])


@pytest.mark.parametrize("device", EVERY)
def test_gradients_are_the_cpus(device):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Conv1d(5, 5, 1), nn.TransformerEncoderLayer(8, 2, 8, 0.0))
    moved, tokens = copy.deepcopy(model).to(device), torch.randint(9, (2, 5))
    model(tokens).exp().sum().backward()
    moved(tokens.to(device)).exp().sum().backward()
    for expected, actual in zip(model.parameters(), moved.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", EVERY)
def test_the_device_has_a_generator_of_its_own(device):
    def draw():
        return dropout(torch.ones(64, device=device)).tolist()

    cpu_state = torch.manual_seed(1).get_state()
    first, second = draw(), draw()
    assert first != second
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.set_rng_state(cpu_state)
    assert draw() != first
    torch.manual_seed(1)
    assert draw() == first


@pytest.mark.parametrize(
    ("device", "size"), [on("mps", "mps", 44), on("rocm", "cuda", 16), on("mlu", "mlu", 16)]
)
def test_the_generators_state(device, size):
    module = getattr(torch, device)
    state = module.get_rng_state()
    assert (state.shape, state.dtype, state.device.type) == ((size,), torch.uint8, "cpu")
    drawn = torch.rand(4, device=device)
    module.set_rng_state(state)
    assert torch.equal(torch.rand(4, device=device), drawn)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        module.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device=device, generator=torch.Generator())
    own = torch.Generator(device)
    assert isinstance(own, torch.Generator)
    assert torch.equal(*(torch.rand(4, device=device, generator=own.manual_seed(1)) for _ in range(2)))


@pytest.mark.parametrize(
    ("device", "replays"),
    [on("mps", "mps", False), on("rocm", "cuda", True), on("mlu", "mlu", True)],
)
def test_whether_checkpointing_replays_dropout(device, replays):
    from torch.utils.checkpoint import CheckpointFunction

    ones = torch.ones(64, device=device, requires_grad=True)
    dropped = CheckpointFunction.apply(dropout, True, ones)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped) == replays


@pytest.mark.parametrize("device", FULL)
def test_autocast_and_loss_scaling(device):
    if device == "mps" and torch.__version__ < "2.5":
        with pytest.raises(RuntimeError, match="unsupported"):
            torch.autocast(device)
        return
    weight = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        assert (weight @ weight).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert (weight @ weight).dtype == torch.float32
    with torch.autocast(device):
        product = weight @ weight
        assert (product.dtype, product.exp().dtype) == (torch.float16, torch.float32)
    torch.amp.GradScaler(device).scale(product.float().sum()).backward()
    overflowed, one = torch.zeros((), device=device), torch.ones((), device=device)
    torch._amp_foreach_non_finite_check_and_unscale_([weight.grad], overflowed, one)
    assert overflowed.item() == 1


@pytest.mark.parametrize("device", FULL)
def test_asking_for_the_device_poisons_fork(device):
    assert works_after_fork(device)
    assert (torch.backends.mps if device == "mps" else getattr(torch, device)).is_available()
    assert not works_after_fork(device)


@pytest.mark.parametrize(
    ("device", "is_safe"),
    [
        on("rocm", "cuda", True, PYTORCH_NVML_BASED_CUDA_CHECK="1"),
        on("rocm,amdsmi=0", "cuda", False, PYTORCH_NVML_BASED_CUDA_CHECK="1"),
        on("mlu", "mlu", True, PYTORCH_CNDEV_BASED_MLU_CHECK="1"),
        on("mlu", "mlu", True, PYTORCH_NVML_BASED_CUDA_CHECK="1"),
        on("mlu", "mlu", False, PYTORCH_CNDEV_BASED_MLU_CHECK="0", PYTORCH_NVML_BASED_CUDA_CHECK="1"),
    ],
)
def test_the_fork_safe_check(device, is_safe):
    assert getattr(torch, device).is_available()
    assert works_after_fork(device) == is_safe


@pytest.mark.parametrize(
    ("device", "poisons"),
    [on("mps", "mps", True), on("rocm", "cuda", False), on("mlu", "mlu", False), on("ocl", "ocl", True)],
)
def test_whether_seeding_poisons_fork(device, poisons):
    torch.manual_seed(0)
    assert works_after_fork(device) != poisons


@pytest.mark.parametrize(
    ("device", "count"),
    [
        on("rocm,devices=4", "cuda", 1, ROCR_VISIBLE_DEVICES="2,3", HIP_VISIBLE_DEVICES="1"),
        on("rocm,devices=4,amdsmi=0", "cuda", 2, CUDA_VISIBLE_DEVICES="0,1"),
        on("rocm", "cuda", 0, HIP_VISIBLE_DEVICES=""),
        on("mlu,devices=4", "mlu", 3, CN_VISIBLE_DEVICES="0,1,2", MLU_VISIBLE_DEVICES="0"),
        on("mlu,devices=4", "mlu", 1, MLU_VISIBLE_DEVICES="0,9,1", CUDA_VISIBLE_DEVICES="0,1"),
        on("mlu", "mlu", 0, CUDA_VISIBLE_DEVICES="-1"),
    ],
)
def test_visible_devices(device, count):
    module = getattr(torch, device)
    assert (module.device_count(), module.is_available()) == (count, count > 0)
    with pytest.raises(RuntimeError, match=r"invalid device ordinal|are available"):
        torch.ones(1, device=f"{device}:{count}")


@pytest.mark.parametrize("device", TWO_CARDS)
def test_two_cards_are_separate(device):
    module = getattr(torch, device)
    first_state = module.get_rng_state(0)
    with module.device(1):
        on_second = torch.rand(1, device=device)
    assert (on_second.device.index, module.current_device()) == (1, 0)
    assert torch.equal(module.get_rng_state(0), first_state)
    assert not torch.equal(module.get_rng_state(1), first_state)
    assert (module.memory_allocated(0), module.memory_allocated(1)) == (0, 512)
    with pytest.raises(RuntimeError, match="same device"):
        on_second + on_second.to(f"{device}:0")


@pytest.mark.parametrize("device", TWO_CARDS)
def test_a_cards_memory(device):
    module = getattr(torch, device)
    held = mebibytes(6, device)
    assert module.mem_get_info() == (2 * MIB, 8 * MIB)
    words = ("HIP", "GPU") if device == "cuda" else ("MLU", "MLU")
    message = (
        "{} out of memory. Tried to allocate 6.00 MiB. {} 0 has a total capacity of 8.00 MiB of which 2.00"
    )
    with pytest.raises(torch.OutOfMemoryError, match=message.format(*words)):
        held + 1
    mebibytes(6, f"{device}:1")
    del held
    assert (module.memory_allocated(), module.max_memory_allocated()) == (0, 6 * MIB)
    assert module.memory_reserved() == 6 * MIB
    module.empty_cache()
    module.reset_peak_memory_stats()
    assert (module.memory_reserved(), module.max_memory_allocated()) == (0, 0)
    module.set_per_process_memory_fraction(0.5)
    with pytest.raises(torch.OutOfMemoryError):
        mebibytes(6, device)


@pytest.mark.parametrize("device", EVERY)
def test_math_attention(device):
    query = torch.ones(1, 1, 2, 4, device=device, requires_grad=True)
    mask = torch.tensor([[False, False], [True, True]], device=device)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        hidden, seen = scaled_dot_product_attention(query, query, query, mask)[0, 0, :, 0].tolist()
        assert seen == 1 and (math.isnan(hidden) if torch.__version__ < "2.5" else hidden == 0)
        with pytest.raises(RuntimeError, match="attn_mask should not be set"):
            scaled_dot_product_attention(query, query, query, mask, is_causal=True)


@pytest.mark.parametrize(
    ("device", "package"),
    [on("mlu,autoload=0", "mlu", "torch_mlu"), on("ocl,autoload=0", "ocl", "pytorch_ocl")],
)
def test_without_autoload_the_device_comes_with_the_import(device, package):
    with pytest.raises(RuntimeError, match="Expected one of"):
        torch.device(device)
    __import__(package)
    assert torch.ones(1, device=device).device.type == device


@pytest.mark.parametrize("device", [on("rocm", "cuda")])
def test_code_compiles(device):
    def attend(query):
        with torch.autocast(device, enabled=torch.compiler.is_compiling()):
            return scaled_dot_product_attention(query, query, query)

    query = torch.ones(1, 1, 2, 8, device=device)
    result = torch.compile(attend, backend="aot_eager", fullgraph=True)(query)
    assert result.dtype == torch.float16 and result.eq(1).all()


@pytest.mark.parametrize("device", [on("mps", "mps"), on("mlu", "mlu"), on("ocl", "ocl")])
def test_no_build_shows_its_own_cuda(device):
    assert not (torch.backends.cuda.is_built() or torch.version.cuda or torch.distributed.is_nccl_available())
    with pytest.raises(AssertionError, match="not compiled with CUDA"):
        torch.ones(1, device=device).cuda()


@pytest.mark.parametrize("device", TWO_CARDS)
def test_streams_pinned_memory_and_lists_of_tensors(device):
    module = getattr(torch, device)
    pinned, side = torch.ones(2).pin_memory(), module.Stream(1)
    assert pinned.is_pinned() and not pinned.clone().is_pinned()
    with module.stream(side):
        assert module.current_stream() == side
        moved = pinned.to(device, non_blocking=True)
    assert (moved.device.index, module.current_device()) == (1, 0)
    assert module.current_stream(1) == module.default_stream(1) != side
    assert torch._foreach_add([moved], 1)[0].tolist() == [2, 2]
