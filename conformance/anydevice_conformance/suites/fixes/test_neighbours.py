"""peft, sentence-transformers and diffusers: one case of each gap. Their own suites have the rest."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from .._agreement import CPU, assert_agrees, noise
from ..diffusers import _small, test_memory
from ..sentence_transformers._small import SENTENCES, load
from . import _tiny

_FLUX = "FluxTransformer2DModel"


@pytest.mark.fix("sparse-adapters", fails_with="NotImplementedError: .*sparse_coo_tensor")
@pytest.mark.parametrize("name", ["ShiraConfig", "FrodConfig"])
def test_sparse_adapters_train_and_merge(name: str, device: torch.device) -> None:
    peft = pytest.importorskip("peft")
    if not hasattr(peft, name):
        pytest.skip(f"this release has no {name}")
    settings = {"r": 2, "random_seed": 0} if name == "ShiraConfig" else {"sparse_rate": 0.1}

    def program(device: torch.device) -> Any:
        config = getattr(peft, name)(target_modules=["q_proj"], init_weights=False, **settings)
        model, ids = peft.get_peft_model(_tiny.llama(), config).to(device), _tiny.tokens().to(device)
        model(ids).logits.square().sum().backward()
        gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
        return gradients, model.merge_and_unload()(ids).logits

    assert_agrees(program, device)


@pytest.mark.fix("sentence-transformers-device", fails_with="assert 'cpu' ==")
def test_sentences_are_embedded_on_the_device(device: torch.device) -> None:
    library = pytest.importorskip("sentence_transformers")
    _tiny.needs_accelerator(device)
    model = library.SentenceTransformer(modules=[torch.nn.Linear(2, 2)])
    assert model.device.type == device.type


@pytest.mark.fix("sparse-embeddings", fails_with="NotImplementedError: .*dense tensors only")
def test_sparse_embeddings(device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        embeddings = load("SparseEncoder", tmp_path, CPU).to(device).encode(SENTENCES)
        assert embeddings.is_sparse
        return embeddings

    assert_agrees(program, device)


@pytest.mark.fix("diffusers-float64", fails_with="TypeError: .*MPS Tensor to float64")
def test_a_scheduler_keeps_its_float64_table(device: torch.device) -> None:
    scheduler = _small.named("CogVideoXDDIMScheduler")()
    table, (clean, added), steps = scheduler.alphas_cumprod, noise(2, 2, 8), torch.tensor([0, 500])
    expected = scheduler.add_noise(clean, added, steps)
    noisy = scheduler.add_noise(clean.to(device), added.to(device), steps.to(device))
    torch.testing.assert_close(noisy.cpu(), expected)
    rounding = 1e-7 if device.type == "mlu" else 0  # an MLU holds the table that the scheduler moves to it
    torch.testing.assert_close(scheduler.alphas_cumprod.cpu(), table, rtol=rounding, atol=0)


@pytest.mark.fix("diffusers-float64-buffers", fails_with="TypeError: .*MPS Tensor to float64")
def test_a_model_with_a_float64_buffer_moves(device: torch.device) -> None:
    assert_agrees(lambda on: _small.call(_small.model("CogVideoXTransformer3DModel").to(on), on), device)


@pytest.mark.fix("diffusers-generator", fails_with="Expected a 'cpu' device type for generator")
def test_noise_for_the_cpu_from_a_generator_of_the_device(device: torch.device) -> None:
    pytest.importorskip("diffusers")
    if device.type not in ("mps", "mlu"):
        pytest.skip("diffusers refuses CUDA's generator itself, and a plug-in may have none")
    draw = importlib.import_module("diffusers.utils.torch_utils").randn_tensor
    drawn = draw((2, 8), generator=torch.Generator(device).manual_seed(1))
    expected = torch.randn(2, 8, generator=torch.Generator(device).manual_seed(1), device=device)
    assert torch.equal(drawn, expected.cpu())


@pytest.mark.fix("layerwise-float8", fails_with="TypeError: .*Float8_e4m3fn")
def test_layerwise_casting(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda", "mps", "mlu"):
        pytest.skip("a plug-in may be unable to hold float8")
    test_memory.test_layerwise_casting(_FLUX, torch.float8_e4m3fn, True, device)


@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_layerwise_casting_keeps_weights_that_were_loaded_after_a_failed_call(
    compute: torch.dtype, device: torch.device
) -> None:
    hooks = pytest.importorskip("diffusers.hooks")
    if device.type not in ("cpu", "cuda", "mps", "mlu"):
        pytest.skip("a plug-in may be unable to hold float8")
    newer = {"0.weight": noise(64, 64) * 3, "0.bias": noise(64)}

    def stored_bytes(device: torch.device) -> torch.Tensor:
        model = torch.nn.Sequential(torch.nn.Linear(64, 64)).to(device)
        hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, compute)
        with pytest.raises(RuntimeError):
            model(torch.ones(3, dtype=compute, device=device))
        model.load_state_dict(newer)
        model(torch.ones(64, dtype=compute, device=device))
        return model.get_parameter("0.weight").view(torch.uint8).cpu()

    assert torch.equal(stored_bytes(device), stored_bytes(CPU))


@pytest.mark.fix("group-offloading", fails_with="ValueError: Using streams")
def test_group_offloading_with_a_stream(device: torch.device) -> None:
    test_memory.test_group_offloading(_FLUX, "leaf_level", True, device)


@pytest.mark.fix("diffusers-bitsandbytes", fails_with="RuntimeError: No GPU found")
def test_a_diffusion_model_is_quantized(device: torch.device, tmp_path: Path) -> None:
    is_plugin = device.type not in (
        "cpu",
        "cuda",
        "mps",
        "mlu",
    )  # 8 bits compute in float16, which it may lack
    test_memory.test_bitsandbytes(_FLUX, 4 if is_plugin else 8, device, tmp_path)


@pytest.mark.fix("diffusers-flash-attention", fails_with="RuntimeError: .*'flash' is not usable")
def test_a_diffusion_model_with_flash_attention(device: torch.device) -> None:
    test_memory.test_flash_attention(_FLUX, "flash", device)


@pytest.mark.fix(
    "pipeline-offloading", fails_with="AssertionError: Torch not compiled with CUDA|NVIDIA driver"
)
def test_audioldm2_offloads_to_the_device_when_none_is_named(device: torch.device) -> None:
    _tiny.needs_accelerator(device)
    kind = pytest.importorskip("diffusers.pipelines.audioldm2.pipeline_audioldm2").AudioLDM2Pipeline
    models = (
        "text_encoder",
        "text_encoder_2",
        "projection_model",
        "language_model",
        "unet",
        "vae",
        "vocoder",
    )
    parts: dict[str, Any] = {name: torch.nn.Linear(2, 2) for name in models}
    parts["text_encoder"].text_model, parts["text_encoder"].text_projection = (
        torch.nn.Identity(),
        torch.nn.Identity(),
    )
    parts["vae"].config = SimpleNamespace(block_out_channels=[8])
    for part in parts.values():
        part.device = CPU
    pipeline = kind(**parts, scheduler=None, tokenizer=None, tokenizer_2=None, feature_extractor=None)
    pipeline.enable_model_cpu_offload()
    assert pipeline.unet(torch.ones(2)).device.type == device.type


@pytest.mark.fix("diffusers-attention-backends", fails_with="RuntimeError: .*'_flash_3' is not usable")
def test_a_diffusion_model_with_flash_attention_3(device: torch.device) -> None:
    test_memory.test_flash_attention(_FLUX, "_flash_3", device)


@pytest.mark.fix("diffusers-xformers", fails_with="ModuleNotFoundError: .*xformers")
def test_a_diffusion_model_that_is_asked_to_use_xformers(device: torch.device) -> None:
    _tiny.needs_accelerator(device)
    model = _small.model(_FLUX)
    expected = _small.call(model, CPU)
    model.to(device).enable_xformers_memory_efficient_attention()
    assert (_small.call(model, device).cpu() - expected).norm() < 0.03 * expected.norm()
