"""What the substitute packages compute, against each formula written out."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from hf_anydevice.cuda_compat.packages import modules

XOPS = modules("xformers")["xformers.ops"]
FLASH = modules("flash_attn")["flash_attn"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blocks(queries, keys, causal):
    ones = (torch.ones(rows, columns) for rows, columns in zip(queries, keys, strict=True))
    return torch.block_diag(*(block.tril() if causal else block for block in ones)).log()


BIAS = torch.linspace(-1, 1, 2 * 6 * 9).view(1, 2, 6, 9)
MASKS = {
    "none": (None, 0),
    "tensor": (BIAS, BIAS),
    "causal": (XOPS.LowerTriangularMask(), blocks([6], [9], True)),
    "causal with bias": (XOPS.LowerTriangularMask().add_bias(BIAS), blocks([6], [9], True) + BIAS),
    "bottom right": (XOPS.LowerTriangularFromBottomRightMask(), torch.ones(6, 9).tril(3).log()),
    "blocks": (XOPS.BlockDiagonalMask.from_seqlens([2, 4], [4, 5]), blocks([2, 4], [4, 5], False)),
    "causal blocks": (
        XOPS.BlockDiagonalCausalMask.from_seqlens([2, 4], [4, 5]),
        blocks([2, 4], [4, 5], True),
    ),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("value_size", [8, 4])
def test_xformers_attention(mask, value_size):
    given, written = MASKS[mask]
    parts = [
        torch.randn(1, *shape, requires_grad=True) for shape in ((6, 2, 8), (9, 2, 8), (9, 2, value_size))
    ]
    q, k, v = (part.transpose(1, 2) for part in parts)
    expected = ((q @ k.mT * 0.3 + written).softmax(-1) @ v).transpose(1, 2)
    output = XOPS.memory_efficient_attention(*parts, given, scale=0.3)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(one.square().sum(), parts) for one in (output, expected)))


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_xformers_joins_and_splits_sequences_in_every_layout(heads):
    tensors = [torch.randn(2, 3, *heads, 8), torch.randn(1, 5, *heads, 8)]
    mask, joined = XOPS.BlockDiagonalMask.from_tensor_list(tensors)
    outputs = mask.split(XOPS.memory_efficient_attention(joined, joined, joined, mask.make_causal()))
    for output, tensor in zip(outputs, tensors, strict=True):
        x = tensor.movedim(1, -2)
        assert_close(output, functional.scaled_dot_product_attention(x, x, x, is_causal=True).movedim(-2, 1))


def test_swiglu_gates_with_the_first_half():
    layer, x = XOPS.SwiGLU(4, 6, bias=False), torch.randn(3, 4)
    first, second = layer.w12.weight.chunk(2)
    assert_close(layer(x), (functional.silu(x @ first.T) * (x @ second.T)) @ layer.w3.weight.T)
    assert_close(layer(x), XOPS.swiglu(x, first, None, second, None, layer.w3.weight, None))


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_mambas_gated_norm(norm_before_gate):
    norms = modules("mamba_ssm")["mamba_ssm.ops.triton.layernorm_gated"]
    x, z, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    gate = functional.silu(z)
    normed = functional.rms_norm((x if norm_before_gate else x * gate).view(3, 2, 4), (4,), eps=1e-3)
    expected = normed.view(3, 8) * weight * (gate if norm_before_gate else 1)
    assert_close(norms.rmsnorm_fn(x, weight, None, z, 1e-3, 4, norm_before_gate), expected)


@pytest.mark.parametrize(("name", "plain"), [("FusedLayerNorm", "LayerNorm"), ("FusedRMSNorm", "RMSNorm")])
def test_apex_norms_load_torchs_weights(name, plain):
    ours = getattr(modules("apex")["apex.normalization"], name)((2, 4), eps=1e-3)
    theirs, x = getattr(torch.nn, plain)((2, 4), eps=1e-3), torch.randn(3, 2, 4)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x))


def test_flash_norms_add_the_residual_first():
    x, residual, weight, bias = torch.randn(3, 8).half(), torch.randn(3, 8), torch.randn(8), torch.randn(8)
    expected = functional.layer_norm(x + residual, (8,), weight, bias, 1e-3).half(), x + residual
    new, old = FLASH.ops.triton.layer_norm.layer_norm_fn, FLASH.ops.layer_norm.dropout_add_layer_norm
    assert_close(new(x, weight, bias, residual=residual, eps=1e-3, prenorm=True, x1=None), expected)
    assert_close(old(x, residual, weight, bias, 0.0, 1e-3, prenorm=True), expected)
    assert_close(
        FLASH.ops.rms_norm.rms_norm(residual, weight, 1e-3), functional.rms_norm(residual, (8,), weight, 1e-3)
    )
    with pytest.raises(RuntimeError, match="`x1`"):
        new(x, weight, bias, x1=x)


def test_flash_loss():
    logits, labels = torch.randn(5, 7), torch.tensor([1, -100, 6, 0, 3])
    options = {"label_smoothing": 0.1, "logit_scale": 2.0, "lse_square_scale": 0.01, "return_z_loss": True}
    penalty = 0.01 * (2 * logits).logsumexp(-1)[labels >= 0].square().mean()
    expected = functional.cross_entropy(2 * logits, labels, label_smoothing=0.1) + penalty
    assert_close(FLASH.losses.cross_entropy.CrossEntropyLoss(**options)(logits, labels), (expected, penalty))


@pytest.mark.parametrize("layout", ["stacked", "side by side", "apart"])
def test_rotary_embedding_turns_queries_and_keys(layout):
    source = torch.randn(2, 5, 3, 2, 8, requires_grad=True)
    angles = torch.arange(3.0, 8.0)[:, None] * 10000 ** -(torch.arange(4) / 4)
    turned = torch.complex(*source[:, :, :2].chunk(2, -1)) * torch.exp(1j * angles)[:, None, None]
    expected = torch.cat([torch.cat([turned.real, turned.imag], -1), source[:, :, 2:]], 2)
    layer, qkv = FLASH.layers.rotary.RotaryEmbedding(8, interleaved=False), source.clone()
    if layout == "stacked":
        output = layer(qkv, seqlen_offset=3)
    elif layout == "side by side":
        output = layer(qkv.flatten(2, 3), seqlen_offset=3, num_heads_q=2).view_as(source)
    else:
        q, kv = layer(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), seqlen_offset=3)
        output = torch.cat([q[:, :, None], kv], 2)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(one.pow(3).sum(), source) for one in (output, expected)))
    plain = FLASH.layers.rotary.apply_rotary_emb_torch(source[:, :, 0], angles.cos(), angles.sin())
    assert_close(plain, expected[:, :, 0])


def turned_by(x, frequencies):
    angles = torch.arange(x.shape[1])[:, None, None] * frequencies
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


FREQUENCIES = 10000 ** -(torch.arange(4) / 4)


@pytest.mark.parametrize(
    ("change", "stretch"),
    [
        (lambda layer: setattr(layer, "inv_freq", layer.inv_freq / 4), 4),
        (lambda layer: layer.inv_freq.div_(4), 4),
        (lambda layer: layer.register_buffer("inv_freq", layer.inv_freq / 4, persistent=False), 4),
        (lambda layer: layer.bfloat16(), 1),
        (lambda layer: layer.to_empty(device="cpu"), 1),
    ],
)
def test_rotary_embedding_reads_frequencies_that_are_in_float32(change, stretch):
    layer, q, kv = FLASH.layers.rotary.RotaryEmbedding(8), torch.randn(1, 9, 2, 8), torch.randn(1, 9, 2, 2, 8)
    layer(q.clone(), kv.clone())
    change(layer)
    layer._seq_len_cached = 0
    assert_close(layer(q.clone(), kv)[0], turned_by(q, FREQUENCIES / stretch))


def test_rotary_embedding_turns_queries_in_place_even_if_they_are_views():
    source = torch.randn(2, 1, 5, 2, 8, requires_grad=True)
    q, expected = source.clone().unbind()[0], turned_by(source[0], FREQUENCIES)
    output, _ = FLASH.layers.rotary.RotaryEmbedding(8)(q, torch.randn(1, 5, 2, 2, 8))
    assert_close((q, output), (expected, expected))
    assert_close(*(torch.autograd.grad(one.pow(3).sum(), source) for one in (output, expected)))


def test_layers_that_were_pickled_with_an_earlier_release_load_and_compute_the_same():
    """The sample holds a layer of each package. Its rotary layer has the unset buffer of transformers 5."""
    sample = torch.load(Path(__file__).parent / "samples" / "pickled_by_0.2.0rc1.pt", weights_only=False)
    assert type(sample["model"][0]) is XOPS.SwiGLU
    assert type(sample["loss"]) is FLASH.losses.cross_entropy.CrossEntropyLoss
    assert sample["kernel_config"].kwargs == {"BLOCK": 8}
    assert_close(sample["model"](sample["input"]), sample["output"])
