"""Mixed precision, TF32 and float64."""

from __future__ import annotations

from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

from . import _remote, _tiny

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param("bf16", marks=pytest.mark.fix("accelerator-bf16", fails_with="DID NOT RAISE")),
        pytest.param(
            "fp16",
            marks=pytest.mark.fix(
                "accelerator-fp16", fails_with="ValueError: fp16 .* requires a GPU", tox="line-m"
            ),
        ),
    ],
)
def test_mixed_precision_really_runs_or_is_refused(
    device: torch.device, precision: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    _tiny.needs_accelerator(device)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)  # as Trainer and `accelerate launch` ask
    if not _tiny.has_autocast(device, _DTYPES[precision]):
        with pytest.raises(ValueError, match=precision):
            Accelerator()
        return
    accelerator = Accelerator()
    layer = torch.nn.Linear(4, 4)
    seen = []
    model = torch.nn.Sequential(layer)
    layer.register_forward_hook(lambda _, __, output: seen.append((output.device.type, output.dtype)))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    before = _tiny.weights(model)
    # Under fp16 this gradient is zero unless the loss is scaled.
    accelerator.backward(model(torch.ones(1, 4, device=device)).float().sum() * 1e-8)
    accelerator.unscale_gradients()
    assert seen == [(device.type, _DTYPES[precision])]
    assert layer.bias.grad is not None
    torch.testing.assert_close(layer.bias.grad.cpu(), torch.full((4,), 1e-8), rtol=0.02, atol=0)
    optimizer.step()
    torch.testing.assert_close(_tiny.weights(model), before)


@pytest.mark.fix("fsdp2-loss-scaler", fails_with="GradScaler is enabled, but CUDA", tox="line-m")
def test_fsdp2_scales_the_loss_in_fp16(device: torch.device, tmp_path: Path) -> None:
    from accelerate import FullyShardedDataParallelPlugin

    if device.type != "mlu" or not hasattr(FullyShardedDataParallelPlugin, "fsdp_version"):
        pytest.skip("is about FSDP2 on a device with a scaler of its own")
    code = """
        import accelerate
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator = accelerate.Accelerator(mixed_precision="fp16", fsdp_plugin=plugin)
        print(accelerator.is_fsdp2, accelerator.scaler.is_enabled())
    """
    finished = _tiny.run_script(tmp_path, code, **_tiny.as_only_rank())
    assert finished.stdout.split() == ["True", "True"], finished.stderr[-600:]


@pytest.mark.fix("trainer-bf16", fails_with="assert False == True.*bf16_gpu_available", tox="line-o")
def test_transformers_knows_whether_the_device_has_bf16(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    has_bf16 = _tiny.has_autocast(device, torch.bfloat16)
    assert transformers.utils.is_torch_bf16_gpu_available() == has_bf16
    if has_bf16:
        assert _tiny.arguments(device, tmp_path, bf16=True).bf16


@pytest.mark.fix("trainer-tf32", fails_with="ValueError: .*tf32 requires Ampere")
def test_the_tf32_flag_reaches_the_devices_own_switch(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    card = torch.cuda.get_device_properties(device).gcnArchName if torch.version.hip else ""
    is_nvidia = device.type == "cuda" and not card
    has_tf32 = device.type == "mlu" or card.startswith(("gfx94", "gfx95"))
    has_tf32 |= is_nvidia and torch.cuda.get_device_capability(device)[0] >= 8
    for wanted in (True, False):
        assert _tiny.arguments(device, tmp_path, tf32=wanted).tf32 is wanted
        if has_tf32:
            matmul = getattr(torch.backends, device.type).matmul
            # Once the newer switch has been set, torch refuses to read the older one.
            is_on = (
                matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
            )
            assert is_on is wanted


# It chooses the device for its full-precision region as remote code commonly does.
_ROTARY = """
class OwnRotaryEmbedding(torch.nn.Module):
    def forward(self, positions):
        kind = positions.device.type
        with torch.autocast("cpu" if kind == "mps" else kind, enabled=False):
            return (positions[:, None] @ torch.ones(1, 1, device=positions.device)).float().cos()

rotary = OwnRotaryEmbedding()
"""


@pytest.mark.fix("rotary-autocast", fails_with="Tensor-likes are not close")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_remote_rotary_code_keeps_its_positions(device: torch.device, compiled: bool, tmp_path: Path) -> None:
    _tiny.needs_autocast(device, torch.bfloat16)
    model = _remote.model(tmp_path, _ROTARY, "return rotary(x)")
    if compiled:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    positions = torch.arange(4096.0)
    with torch.autocast(device.type, torch.bfloat16):
        cosines = model(positions.to(device))
        assert torch.is_autocast_enabled(device.type)
    torch.testing.assert_close(cosines.cpu()[:, 0], positions.cos(), atol=1e-3, rtol=0)


@pytest.mark.fix("compiled-autocast", fails_with="assert torch.bfloat16 == torch.float32")
def test_a_compiled_region_stays_out_of_mixed_precision(device: torch.device) -> None:
    _tiny.needs_autocast(device, torch.bfloat16)

    def product(square: torch.Tensor) -> torch.Tensor:
        with torch.autocast(square.device.type, enabled=False):
            return square @ square

    with torch.autocast(device.type, torch.bfloat16):
        result = torch.compile(product, backend="aot_eager", fullgraph=True)(torch.ones(2, 2, device=device))
    assert result.dtype == torch.float32


def test_llama_keeps_its_positions(device: torch.device) -> None:
    _tiny.needs_autocast(device, torch.bfloat16)
    rotary, positions = _tiny.llama().model.rotary_emb, torch.arange(4096)[None]
    expected = rotary(torch.ones(1), positions)[0]
    with torch.autocast(device.type, torch.bfloat16):
        cosines = rotary.to(device)(torch.ones(1, device=device), positions.to(device))[0]
    torch.testing.assert_close(cosines.cpu(), expected, atol=2e-3, rtol=0)


def test_ernie_routes_in_full_precision(device: torch.device) -> None:
    ernie = pytest.importorskip("transformers.models.ernie4_5_moe.modeling_ernie4_5_moe")
    _tiny.needs_autocast(device, torch.bfloat16)
    if hasattr(ernie, "Ernie4_5_MoeTopKRouter"):
        pytest.skip("the block of this release does not return the router's scores")
    config = transformers.Ernie4_5_MoeConfig(hidden_size=8, moe_intermediate_size=8, moe_num_experts=8)
    block, states = ernie.Ernie4_5_MoeSparseMoeBlock(config), torch.randn(1, 4, 8)
    expected = block(states)[1]
    with torch.autocast(device.type, torch.bfloat16):
        scores = block.to(device)(states.to(device))[1]
    torch.testing.assert_close(scores.cpu(), expected)


def test_switching_off_the_cpus_autocast_leaves_the_devices_on(device: torch.device) -> None:
    _tiny.needs_accelerator(device)
    _tiny.needs_autocast(device, torch.float16)
    with torch.autocast(device.type, torch.float16), torch.autocast("cpu", enabled=False):
        assert torch.is_autocast_enabled(device.type)


@pytest.mark.fix("full-precision-regions", fails_with="assert torch.bfloat16 == torch.float32")
def test_a_region_kept_out_of_mixed_precision_on_cuda_is_kept_out_here(device: torch.device) -> None:
    _tiny.needs_accelerator(device)
    _tiny.needs_autocast(device, torch.bfloat16)
    square = torch.ones(2, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        with torch.autocast("cuda", enabled=False):  # as remote code spells it
            assert (square @ square).dtype == torch.float32
        assert (square @ square).dtype == torch.bfloat16


@pytest.mark.fix("full-precision-regions", fails_with="assert torch.float32 == torch.bfloat16")
def test_esmfold_keeps_its_softmax_out_of_mixed_precision(device: torch.device) -> None:
    from transformers.models.esm.modeling_esmfold import softmax_no_cast

    _tiny.needs_accelerator(device)
    _tiny.needs_autocast(device, torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        assert softmax_no_cast(torch.ones(2, 2, device=device).bfloat16()).dtype == torch.bfloat16


@pytest.mark.fix("autocast-queries", fails_with="assert torch.float32 == torch.float16")
def test_nemotron_sees_the_devices_autocast(device: torch.device) -> None:
    from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P

    _tiny.needs_accelerator(device)
    _tiny.needs_autocast(device, torch.float16)
    with torch.autocast(device.type, torch.float16):
        normalised = NemotronLayerNorm1P(4).to(device)(torch.ones(2, 4, device=device))
    assert normalised.dtype == torch.float16  # as on CUDA


@pytest.mark.fix("float64-on-cpu", fails_with="TypeError: .*MPS Tensor to float64")
def test_ibert_requantises_in_float64(device: torch.device) -> None:
    from transformers.models.ibert.quant_modules import FixedPointMul

    # Integers near 2**24 times a 31-bit mantissa: float32 gets the last digits wrong.
    values = (torch.arange(64.0) * 65537 + 2**23).view(1, 1, -1)
    inputs = (values, torch.ones(1), 32, torch.tensor([1.7]))
    on_device = [value.to(device) if isinstance(value, torch.Tensor) else value for value in inputs]
    result = FixedPointMul.apply(*on_device)
    assert result.device.type == device.type
    assert torch.equal(result.cpu(), FixedPointMul.apply(*inputs))


@pytest.mark.fix("float64-on-cpu", fails_with="TypeError: .*MPS Tensor to float64")
def test_remote_code_keeps_its_float64_numbers_and_gradients(device: torch.device, tmp_path: Path) -> None:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    source = """
import torch

class Phases(torch.nn.Module):
    def forward(self, turns):
        offsets = torch.arange(len(turns), dtype=torch.float64, device=turns.device) * 1e7
        total = torch.zeros_like(turns)
        total += (turns.double() + offsets).cos()
        return total
"""
    (tmp_path / "phases.py").write_text(source, encoding="utf-8")
    phases = get_class_from_dynamic_module("phases.Phases", tmp_path)()
    on_cpu = torch.linspace(0, 1, 16).requires_grad_()
    on_device = on_cpu.detach().clone().to(device).requires_grad_()
    expected, result = phases(on_cpu), phases(on_device)
    torch.autograd.backward([expected.sum(), result.sum()])
    assert result.device.type == device.type
    assert on_device.grad is not None
    torch.testing.assert_close((result.cpu(), on_device.grad.cpu()), (expected, on_cpu.grad))


@pytest.mark.parametrize(
    "step",
    [
        "self.sums[0].add_(x.double())",
        "self.sums.T[:, 1] += x.double()",
        "torch.mul(x.double(), 3, out=self.sums.view(-1)[4:])",
        "row = self.sums[1]; self.sums.add_(x.double()); self.sums[0] = row * 2",
        "self.sums = x.double().repeat(2, 1); self.sums[0].neg_()",
    ],
)
def test_remote_code_writes_to_the_float64_tensors_that_it_keeps(
    step: str, device: torch.device, tmp_path: Path
) -> None:
    if device.type not in ("cpu", "cuda", "mlu"):
        pytest.skip("this device may be unable to hold float64")
    model = _remote.model(tmp_path, forward=step)

    def sums(device: torch.device) -> torch.Tensor:
        model.sums = torch.ones(2, 4, dtype=torch.float64, device=device)
        for _ in range(2):
            model(torch.arange(4.0, device=device))
        assert model.sums.device.type == device.type
        return model.sums.cpu()

    torch.testing.assert_close(sums(device), sums(torch.device("cpu")))


@pytest.mark.fix("float64-inputs", fails_with="TypeError: .*MPS Tensor to float64")
@pytest.mark.parametrize("way", ["BatchFeature", "BatchEncoding", "send_to_device", "Trainer"])
def test_a_batch_with_float64_reaches_the_device(way: str, device: torch.device, tmp_path: Path) -> None:
    from accelerate.utils import send_to_device

    data = {"points": torch.tensor([[0.1, 352.7]], dtype=torch.float64), "ids": torch.tensor([[3]])}
    if way == "Trainer":
        batch = _tiny.trainer(_tiny.llama(), device, tmp_path)._prepare_inputs(data)
    elif way == "send_to_device":
        batch = send_to_device(transformers.BatchFeature(dict(data)), device)
    else:
        batch = getattr(transformers, way)(dict(data)).to(device)
    assert {tensor.device.type for tensor in batch.values()} == {device.type}
    torch.testing.assert_close(batch["points"].cpu().float(), data["points"].float())
    assert batch["ids"].dtype == torch.int64


def test_a_batch_that_float32_would_spoil_is_not_rounded(device: torch.device) -> None:
    if device.type != "mps":
        pytest.skip("is about a device that refuses float64")
    batch = transformers.BatchFeature({"seconds": torch.tensor([1_700_000_001], dtype=torch.float64)})
    with pytest.raises(TypeError, match="float64"):
        batch.to(device)
    assert batch["seconds"].item() == 1_700_000_001
