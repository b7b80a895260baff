"""float64 in scripts for CUDA, on a device that refuses it. Run like cuda_torch.py."""

import copy
import gc
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack as modes
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(
    not os.environ["HF_ANYDEVICE_SIMULATE"].startswith("mps"), reason="this device holds float64"
)
DATA = np.array([0.1, 2.0, -3.5])
# float32 loses it beside 1.
TINY = 2.0**-40


@pytest.fixture(autouse=True)
def nothing_stays_behind():
    yield
    gc.collect(0)
    torch.ones(1).cuda()
    if modes():
        gc.collect()
        torch.ones(1).cuda()
    assert modes() == []


@pytest.fixture(params=[False, True], ids=["alone", "beside a float64 tensor"])
def other(request):
    kept = [torch.ones(1).cuda().double()] if request.param else []
    yield
    kept.clear()


@pytest.mark.parametrize(
    "move",
    [
        lambda: torch.from_numpy(DATA).to("cuda"),
        lambda: torch.from_numpy(DATA).to(device=0, non_blocking=True),
        lambda: torch.from_numpy(DATA).cuda(),
        lambda: torch.tensor(DATA, device="cuda"),
        lambda: torch.tensor(data=list(DATA), device="mps"),
        lambda: torch.as_tensor(DATA, device="cuda"),
        lambda: torch.asarray(DATA, device="cuda"),
        lambda: torch.utils.data.default_collate(DATA.tolist()).cuda(),
        lambda: torch.from_numpy(DATA * 1j).cuda().imag,
    ],
)
def test_data_arrives_as_float32(move, other):
    moved = move()
    assert (moved.is_mps, moved.dtype, moved.tolist()) == (True, torch.float32, DATA.astype("f4").tolist())


def test_data_keeps_its_gradients_and_its_original():
    leaf, source = torch.tensor(DATA, device="cuda", requires_grad=True), torch.tensor(DATA).requires_grad_()
    (leaf * source.cuda()).sum().backward()
    torch.testing.assert_close((leaf.grad.cpu(), source.grad), (source.float(), source), rtol=1e-6, atol=0)


@pytest.mark.parametrize("values", [[1, 1e39], [0, 2.0**24 + 1], [1e-60, 0], [1e39j]], ids=str)
@pytest.mark.parametrize("move", [lambda x: torch.from_numpy(x).cuda(), lambda x: torch.tensor(x, device=0)])
def test_values_that_float32_would_spoil_are_refused(values, move):
    with pytest.raises(TypeError, match="Cannot convert a MPS Tensor to float64"):
        move(np.array(values))


@pytest.mark.parametrize("values", [[-np.inf, np.nan], [-1e9, 2.0**24], [1e-60, 1], []], ids=str)
def test_values_that_float32_holds_are_moved(values):
    assert torch.from_numpy(np.array(values)).cuda().is_mps


@pytest.mark.parametrize(
    "widen",
    [
        lambda x: x.double(),
        lambda x: x.to(torch.float64),
        lambda x: x.to(dtype=float),
        lambda x: x.cpu().to("cuda", torch.double),
        lambda x: x.type(torch.float64),
        lambda x: x.type(torch.cuda.DoubleTensor),
        lambda x: x.cdouble().real,
        lambda x: x.new_ones(1, dtype=torch.float64),
        lambda x: torch.ones_like(x, dtype=torch.float64),
        lambda x: torch.tensor([1], dtype=torch.float64, device="cuda"),
        lambda x: torch.cuda.DoubleTensor([1]),
        lambda x: x.sum(0, keepdim=True, dtype=torch.float64),
        lambda x: functional.softmax(x, 0, dtype=torch.float64),
    ],
)
def test_what_is_asked_for_by_name_is_computed_in_float64(widen, other):
    one = torch.ones(1, device="cuda")
    wide = widen(one)
    assert (wide.dtype, wide.device) == (torch.float64, one.device)
    lost = (wide + one * TINY - one).float()
    assert (lost.is_mps, lost.item()) == (True, TINY)
    assert len(modes()) == 1


def steps(x, labels):
    total = torch.zeros((), dtype=torch.float64, device=x.device)
    total += x.sum()
    rows = torch.zeros(2, 3, dtype=torch.float64, device=x.device)
    rows[0].add_(x[0])
    rows[labels[1]] = x[1].double()
    narrow = torch.zeros_like(x)
    narrow += x.double()
    narrow[0] = rows[1]
    loss = functional.cross_entropy(x.double(), labels)
    joined = torch.cat([x.double(), x]).type_as(x) * 2
    right = (x.double().argmax(1) == labels).sum().double() / labels.sum()
    return total, rows, narrow, loss, joined, right, x.double()[labels], x.type_as(rows).max(1).values


def test_what_follows_from_it_gives_the_cpus_values_and_gradients():
    def results(device):
        x = torch.linspace(-1, 2, 6, device=device).view(2, 3).requires_grad_()
        found = steps(x, torch.tensor([0, 1], device=device))
        assert {tensor.device for tensor in found} == {x.device}
        loss = sum(tensor.sum() for tensor in found)
        [gradient] = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
        return [tensor.detach().cpu() for tensor in (*found, gradient, x.grad)]

    torch.testing.assert_close(results("cuda"), results("cpu"))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_it(is_reentrant):
    x = torch.ones(2, device="cuda", requires_grad=True)
    checkpoint(lambda x: (x.double() * x).float() * x, x, use_reentrant=is_reentrant).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("place", [lambda m, at: m.to(at).double(), lambda m, at: m.double().to(at)])
def test_a_model_in_float64_trains_as_on_the_cpu(place):
    start = nn.Linear(3, 2)

    def trained(device):
        model = place(copy.deepcopy(start), device)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.ones(1, 3, device=device).double()).square().sum().backward()
            optimizer.step()
        weight = model.weight.detach().cpu()
        assert model.float()(torch.ones(3, device=device)).dtype == torch.float32
        return weight

    assert torch.equal(trained("cuda"), trained("cpu"))


@pytest.mark.parametrize("place", [lambda m, at: m.to(at).double(), lambda m, at: m.double().to(at)])
def test_a_model_in_float64_keeps_its_buffers_and_its_data_in_float64(place):
    start = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.LSTM(3, 2))

    def results(device):
        model = place(copy.deepcopy(start), device)
        out = model(torch.from_numpy(np.outer(DATA, DATA)).to(device))[0]
        return out.cpu(), model[0].running_mean.cpu()

    torch.testing.assert_close(results("cuda"), results("cpu"), rtol=0, atol=0)


def test_data_is_narrowed_again_once_the_model_has_left_float64():
    model = nn.Linear(3, 1).cuda().double().float()
    assert model(torch.from_numpy(DATA).cuda()).dtype == torch.float32


def gradient(x):
    x.requires_grad_().square().sum().backward()
    return x.grad / 2


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cuda")


def moved_by_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(x.cuda).result()


@pytest.mark.parametrize(
    "derive",
    [
        nn.Parameter,
        lambda x: copy.deepcopy(nn.Parameter(x)),
        torch.autograd.Variable,
        gradient,
        lambda x: torch.autograd.grad(x.requires_grad_().square().sum() / 2, x)[0],
        lambda x: torch.vmap(lambda one: one * torch.ones(()).cuda())(x),
        lambda x: x.cpu().type(x.type()),
        lambda x: x.to_sparse().to_dense(),
        saved_and_loaded,
        moved_by_another_thread,
    ],
)
def test_what_torch_makes_of_it_is_on_the_device_too_and_keeps_its_digits(derive):
    derived = derive(torch.ones(1).cuda().double() + TINY)
    assert (derived.is_cuda, derived.is_cpu, derived.float().device.type) == (True, False, "mps")
    assert derived.cuda().item() == 1 + TINY


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.type(torch.FloatTensor),
        lambda x: x.type("torch.DoubleTensor"),
        lambda x: x.type_as(torch.ones(1)),
        lambda x: x.to(torch.tensor(DATA)),
    ],
)
def test_it_can_be_sent_to_the_cpu_by_type(move):
    wide = torch.ones(1).cuda().double()
    assert (move(wide).device.type, wide.device.type) == ("cpu", "mps")


@pytest.mark.parametrize(
    "write", [nn.init.constant_, lambda target, value: torch.ops.aten.fill_.Tensor(target.data, value)]
)
def test_a_write_of_it_reaches_the_device(write):
    weight = nn.Parameter(torch.zeros(1).cuda())
    write(weight, torch.ones(2).cuda().double().sum())
    assert weight.item() == 2


def test_the_cpus_own_data_stays_as_it_was():
    array, constant = DATA.copy(), torch.tensor(DATA)
    wide = torch.as_tensor(array, dtype=torch.float64, device="cuda").zero_()
    assert constant.view_as(wide).shape == wide.shape
    assert (array.tolist(), constant.device.type) == (DATA.tolist(), "cpu")


def test_it_prints_copies_and_pickles_as_a_plain_tensor():
    wide = torch.ones(1, device="cuda").double() + TINY
    assert f"{wide[0]:.2f}" == "1.00"
    for same in (copy.deepcopy(wide), pickle.loads(pickle.dumps(wide)), wide.cpu(), wide.cuda()):
        assert (type(same), same.item()) == (torch.Tensor, 1 + TINY)


def test_other_modes_begin_and_end_as_ever():
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with torch.device("cuda"), Passing():
        wide = torch.ones(1).double() + torch.zeros(1, dtype=torch.float64)
    assert torch.ones(1).is_cpu
    assert (wide * torch.ones(1).cuda()).float().is_mps


def test_a_default_device_can_be_set_and_taken_back():
    torch.set_default_device("cuda")
    try:
        wide = torch.ones(1).double() + torch.tensor(DATA)
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu
    assert (wide * torch.ones(1).cuda()).float().is_mps


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this compiler cannot follow a function mode")
def test_a_model_still_compiles_whole_beside_it(other):
    def step(x):
        return x.to("cuda").softmax(0).sum().type(torch.float16) + x.cuda().mean()

    assert torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(2)).item() == 2


def test_other_mistakes_still_raise():
    wide = torch.ones(2).cuda().double()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).cuda() + torch.ones(2)
    with pytest.raises(TypeError, match="only supported types are: float64"):
        torch.tensor(np.array([None]), device="cuda")
    with pytest.raises(TypeError, match="invalid combination"):
        wide.to("cuda", "float64")
