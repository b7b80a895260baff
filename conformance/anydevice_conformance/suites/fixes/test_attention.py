"""Attention: flash attention is served, and sdpa and eager are right and fit in memory."""

from __future__ import annotations

import copy
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import _tiny

LONG = 2048
# So many layers overflow any device with scores that one layer computes in a moment. Only the first ones run.
DEPTH = 2048


@pytest.fixture(autouse=True)
def on_an_accelerator(device: torch.device) -> None:
    _tiny.needs_accelerator(device)


def _model(model_type: str, implementation: str | None, **settings: Any) -> Any:
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release has no {model_type}")
    sizes: dict[str, Any] = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "head_dim": 8,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": LONG}
    sizes["cache_implementation"] = None  # Gemma 2's default is refused beside use_cache=False
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=_tiny.VOCABULARY, initializer_range=0.4, use_cache=False, **sizes | settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def _assert_close(got: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> None:
    assert (got.detach().cpu().float() - expected).norm() <= tolerance * expected.norm()


class _LargestTensor(TorchDispatchMode):
    """Counts elements, which every device can tell and no allocator rounds."""

    elements = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **options or {})
        # A subclass can have a shape and hold nothing.
        sizes = [part.numel() for part in tree_leaves(result) if type(part) is torch.Tensor]
        self.elements = max([self.elements, *sizes])
        return result


def _overflowing_length(device: torch.device, heads: int) -> int:
    """At which the float32 scores of `DEPTH` layers outgrow the device."""
    return math.isqrt((_tiny.total_memory(device) or 2**34) // (4 * DEPTH * heads)) + 64


def _deepened(model: Any) -> Any:
    """Gives the model `DEPTH` more layers, which hand their input on."""
    idle = copy.deepcopy(model.model.layers[0])
    returns_tuples = not hasattr(transformers, "AttentionMaskInterface")
    idle.forward = lambda states, *_, past_key_value=None, **__: (
        (states, past_key_value) if returns_tuples else states
    )
    model.model.layers.extend([idle] * DEPTH)
    if getattr(model.config, "layer_types", None):
        model.config.layer_types += model.config.layer_types[:1] * DEPTH
    return model


def _unfused(**settings: Any) -> Any:
    """No fused kernel takes heads this wide, but Metal's from torch 2.16."""
    model = _model("llama", "sdpa", num_attention_heads=1, num_hidden_layers=1, head_dim=260, **settings)
    model.config.use_cache = True  # without a cache, some releases build a square mask
    return model


def _saved_elements(step: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, int]:
    """The step's result, and the largest tensor that it keeps for the backward pass."""
    sizes = [0]

    def note(saved: torch.Tensor) -> torch.Tensor:
        sizes.append(saved.numel())
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        return step(), max(sizes)


@pytest.mark.fix("flash-attention", fails_with="ImportError: FlashAttention2")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {"attn_logit_softcapping": 0.2}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 4}),
        ("gptj", {"rotary_dim": 4}),
    ],
    ids=["grouped-heads", "window", "softcap", "sinks", "own-class"],
)
def test_flash_attention_matches_eager_on_a_padded_batch(
    device: torch.device, model_type: str, settings: dict[str, Any]
) -> None:
    ids = _tiny.tokens(2, 12)
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    expected = _model(model_type, "eager", **settings)(ids, attention_mask=mask).logits
    model = _model(model_type, "flash_attention_2", **settings).to(device)
    logits = model(ids.to(device), attention_mask=mask.to(device)).logits.cpu()
    _assert_close(logits[mask.bool()], expected[mask.bool()])


@pytest.mark.fix("flash-attention")
@pytest.mark.parametrize("name", ["flash_attention_3", "flash_attention_4"])
def test_later_releases_of_flash_attention_are_served(device: torch.device, name: str) -> None:
    ids = _tiny.tokens(2, 12)
    expected = _model("llama", "eager")(ids).logits
    _assert_close(_model("llama", name).to(device)(ids.to(device)).logits, expected)


@pytest.mark.fix("sdpa-kernel-choice", fails_with="RuntimeError: No available kernel")
@pytest.mark.filterwarnings("ignore:.*(kernel|attention)")
def test_attention_runs_where_only_the_flash_kernel_is_allowed(device: torch.device) -> None:
    states = torch.randn(1, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    there = states.to(device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # no flash kernel takes float32
        out = scaled_dot_product_attention(there, there, there, is_causal=True)
        assert not torch.backends.cuda.math_sdp_enabled()
    _assert_close(out, scaled_dot_product_attention(states, states, states, is_causal=True))


@pytest.mark.fix("flex-attention", fails_with="Error: FlexAttention (does not support|is only supported)")
def test_flex_attention_trains(device: torch.device) -> None:
    if torch.__version__ < "2.6" or device.type == "cuda":
        pytest.skip("is about the devices that flex attention refuses, from torch 2.6")
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    states = torch.randn(1, 2, 12, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    distance = torch.arange(12)[:, None] - torch.arange(12)
    bias = (-0.25 * distance).masked_fill(distance < 0, -torch.inf)
    expected = scaled_dot_product_attention(states, states, states, bias)
    there = states.detach().to(device).requires_grad_()
    causal = create_block_mask(lambda b, h, q, k: k <= q, None, None, 12, 12, device=device)
    out = flex_attention(there, there, there, lambda score, b, h, q, k: score - 0.25 * (q - k), causal)
    _assert_close(out, expected.detach())
    out.square().sum().backward()
    expected.square().sum().backward()
    assert there.grad is not None and states.grad is not None
    _assert_close(there.grad, states.grad)


@pytest.mark.fix("flash-attention-autocast", fails_with=r"assert \[torch.float32\] ==", tox="line-m")
def test_flash_attention_follows_autocast(device: torch.device) -> None:
    _tiny.needs_autocast(device, torch.float16)
    try:
        model = _model("llama", "flash_attention_2").to(device)
    except ImportError:
        if int(transformers.__version__.partition(".")[0]) >= 5 or device.type == "cuda":
            pytest.skip("needs flash attention")
        raise
    dtypes = []
    projection = model.model.layers[0].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype))
    with torch.autocast(device.type, torch.float16):
        model(_tiny.tokens(1).to(device))
    assert dtypes == [torch.float16]


@pytest.mark.fix("flash-attention-graphs", fails_with="RuntimeError: .*MemPool")
def test_continuous_batching_runs_with_flash_attention(device: torch.device) -> None:
    if device.type != "cuda":
        pytest.skip("is about CUDA's graphs")
    pytest.importorskip("transformers.generation.continuous_batching.initialization")
    prompts = [row[:length].tolist() for row, length in zip(_tiny.tokens(2, 12), (12, 5), strict=True)]
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    reference = _model("llama", "eager")
    expected = [reference.generate(torch.tensor([ids]), settings)[0, len(ids) :].tolist() for ids in prompts]
    model = _model("llama", "flash_attention_2").to(device)
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("a vendor's kernel can be captured")
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    results = model.generate_batch(prompts, settings, continuous_batching_config=sizes, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected


@pytest.mark.fix("sdpa-softcap", fails_with=r"assert tensor.* <= .*norm\(\)", tox="line-m")
def test_sdpa_applies_the_softcap_or_refuses(device: torch.device) -> None:
    ids = _tiny.tokens(2, 12)
    expected = _model("gemma2", "eager", attn_logit_softcapping=0.2)(ids).logits
    try:
        logits = _model("gemma2", "sdpa", attn_logit_softcapping=0.2).to(device)(ids.to(device)).logits
    except ValueError as error:
        assert "softcap" in str(error) or "scaled_dot_product_attention" in str(error)
    else:
        _assert_close(logits, expected)


@pytest.mark.fix("sdpa-memory", fails_with=r"assert \d+ < .*\*\* 2")
def test_long_sdpa_training_keeps_no_score_matrix(device: torch.device) -> None:
    length = _overflowing_length(device, 1)
    ids, reference = _tiny.tokens(1, length), _unfused()
    model = _deepened(copy.deepcopy(reference).to(device))
    loss, largest = _saved_elements(lambda: model(ids.to(device), labels=ids.to(device)).loss)
    assert largest < length**2
    loss.backward()
    reference(ids, labels=ids).loss.backward()
    for name, weight in reference.named_parameters():
        _assert_close(model.get_parameter(name).grad, weight.grad)


@pytest.mark.fix("sdpa-memory", fails_with=r"assert \d+ < .*\*\* 2")
def test_long_sdpa_training_with_dropout_keeps_no_score_matrix(device: torch.device) -> None:
    length = _overflowing_length(device, 1)
    model = _deepened(_unfused(attention_dropout=0.5, attention_bias=True).to(device).train())
    attention, outputs = model.model.layers[0].self_attn, []
    for projection in (attention.q_proj, attention.v_proj):
        torch.nn.init.zeros_(projection.weight)
    torch.nn.init.ones_(attention.v_proj.bias)
    attention.o_proj.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))
    _, largest = _saved_elements(lambda: model(_tiny.tokens(1, length).to(device)).logits)
    assert largest < length**2
    # Every value is one, so each result is the share of its keys that were kept, doubled.
    kept = outputs[0].detach().cpu()[0, length // 2 :, 0]
    assert kept.mean().item() == pytest.approx(1, abs=0.05) and kept.std() > 0.001


@pytest.mark.fix("attention-masks", fails_with=r"assert \d+ < .*\.elements")
def test_a_long_packed_row_needs_no_square_mask(device: torch.device) -> None:
    if not hasattr(transformers, "AttentionMaskInterface"):
        pytest.skip("each model builds its own mask")
    ids, model = _tiny.tokens(LONG // 128, 128), _model("mistral", "sdpa", sliding_window=50)
    positions = torch.arange(LONG)[None] % 128
    with torch.no_grad():
        expected = model(ids).logits.flatten(0, 1)
        model.to(device)
        with _LargestTensor() as largest:
            logits = model(ids.view(1, -1).to(device), position_ids=positions.to(device)).logits[0]
    assert largest.elements < LONG**2
    _assert_close(logits, expected)


@pytest.mark.fix("eager-attention-memory", fails_with=r"assert \d+ < .*\*\* 2")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.2}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
    ids=["softcap", "sinks"],
)
def test_long_eager_training_keeps_no_score_matrix(
    device: torch.device, model_type: str, settings: dict[str, Any]
) -> None:
    if not hasattr(transformers, "AttentionInterface"):
        pytest.skip("each model has attention of its own")
    length = _overflowing_length(device, 2)
    ids, reference = _tiny.tokens(1, length), _model(model_type, "eager", sliding_window=100, **settings)
    model = _deepened(copy.deepcopy(reference).to(device))
    loss, largest = _saved_elements(lambda: model(ids.to(device), labels=ids.to(device)).loss)
    assert largest < 2 * length**2
    loss.backward()
    reference(ids, labels=ids).loss.backward()
    for name, weight in reference.named_parameters():
        if "self_attn" in name and "bias" not in name:
            _assert_close(model.get_parameter(name).grad, weight.grad)


@pytest.mark.fix("kernel-errata", fails_with="NotImplementedError: .*dropout")
@pytest.mark.parametrize("length", [16, 1024])
def test_sdpa_drops_the_same_weights_with_and_without_a_gradient(device: torch.device, length: int) -> None:
    states = torch.randn(1, 1, length, 32, generator=torch.Generator().manual_seed(0)).to(device)
    mask = torch.ones(length, length, dtype=torch.bool).tril().to(device)
    outputs = []
    for needs_grad, dropout_p in ((False, 0.5), (True, 0.5), (False, 0.0)):
        torch.manual_seed(0)
        query = states.detach().requires_grad_(needs_grad)
        outputs.append(scaled_dot_product_attention(query, states, states, mask, dropout_p).detach().cpu())
    _assert_close(outputs[0], outputs[1])
    assert not torch.allclose(outputs[0], outputs[2], atol=0.1)


@pytest.mark.fix("kernel-errata", fails_with="Tensor-likes are not close")
def test_causal_attention_in_half_precision_sees_no_later_token(device: torch.device) -> None:
    if device.type != "mps":
        pytest.skip("the suite `kernels` tries other devices")
    states = torch.randn(3, 1, 4, 64, 64, generator=torch.Generator().manual_seed(0)).half()
    out, expected = (
        scaled_dot_product_attention(query, key, value, is_causal=True)
        for query, key, value in (states.to(device), states.float())
    )
    torch.testing.assert_close(out.cpu().float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("needs_grad", [False, True], ids=["inference", "training"])
def test_left_padding_gives_no_nan(device: torch.device, needs_grad: bool) -> None:
    ids, model = _tiny.tokens(2, 12), _model("llama", "sdpa", head_dim=32)
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    expected = model(ids, attention_mask=mask).logits.detach()
    with torch.set_grad_enabled(needs_grad):
        logits = model.to(device)(ids.to(device), attention_mask=mask.to(device)).logits.cpu()
    _assert_close(logits[mask.bool()], expected[mask.bool()])


@pytest.mark.fix("fused-sdpa-switch", fails_with="assert False.*flash_sdp_enabled", tox="line-o")
def test_loading_a_model_leaves_fused_attention_on(device: torch.device) -> None:
    if device.type != "cuda":
        pytest.skip("is about torch.backends.cuda")
    _tiny.needs_two_cards(device)
    torch.backends.cuda.enable_flash_sdp(True)
    try:
        _model("llama", "sdpa")
        assert torch.backends.cuda.flash_sdp_enabled()
    finally:
        torch.backends.cuda.enable_flash_sdp(True)
