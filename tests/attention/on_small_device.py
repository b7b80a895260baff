"""Where upstream's attention does not fit. test_devices.py runs this on a simulated device of 32 MiB."""

import contextlib
import copy
import functools
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from on_device_packing import HAS_INTERFACE, alone, assert_close, positions, run, tokens
from small_models import build
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny

needs_interface = pytest.mark.skipif(not HAS_INTERFACE, reason="each model builds its own mask")


@pytest.fixture(autouse=True)
def empty_device():
    gc.collect()  # an out-of-memory error's traceback holds the tensors


def states(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def attend(x, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(x, x, x, **options)


def slope(out, x, **options):
    return torch.autograd.grad(out.square().sum(), x, **options)[0]


def penalty(x):
    return slope(slope(attend(x), x, create_graph=True), x)


def hessian_product(x):
    return torch.autograd.functional.hvp(lambda x: attend(x).square().sum(), x, x.detach().cos())[1]


def forward_mode(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(x, x.detach().cos()))).tangent


def batched_gradients(x):
    return torch.autograd.grad(attend(x), x, torch.stack([x, x.cos()]).detach(), is_grads_batched=True)[0]


def in_place(x):
    query = x * 1
    out = functional.scaled_dot_product_attention(query, query, x)
    out += x
    query += 1
    return slope(out, x)


def selective_checkpointing(x):
    if not hasattr(checkpoint, "create_selective_checkpoint_contexts"):
        pytest.skip("is newer than this torch")
    keep = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return slope(checkpoint.checkpoint(attend, x, use_reentrant=False, context_fn=keep), x)


def fewer_keys_than_queries(x):
    with sdpa_kernel(SDPBackend.MATH):
        keys = x[:, :1, :1400]
        return slope(functional.scaled_dot_product_attention(x, keys, keys, is_causal=True), x)


@contextlib.contextmanager
def stock():
    hf_anydevice.deactivate()
    try:
        yield
    finally:
        hf_anydevice.activate()


def test_stock_runs_out_of_memory_at_the_size_below(device):
    with stock(), pytest.raises(RuntimeError, match=r"out of memory|Invalid buffer size"):
        attend(states(1, 4, 1536, 4).to(device).requires_grad_())


@pytest.mark.parametrize(
    "use",
    [
        *(penalty, hessian_product, forward_mode, batched_gradients),
        *(in_place, selective_checkpointing, fewer_keys_than_queries),
    ],
)
def test_what_the_math_kernel_allows_still_works(use, device):
    x = states(1, 4, 1536, 4)
    with sdpa_kernel(SDPBackend.MATH):
        got, expected = use(x.to(device).requires_grad_()).cpu(), use(x.requires_grad_())
    assert (got - expected).norm() < 1e-3 * expected.norm()


def test_a_learned_bias_stays_with_torch(device):
    bias = torch.zeros(1, 1536, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"out of memory|Invalid buffer size"):
        attend(states(1, 4, 1536, 4).to(device), attn_mask=bias)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.Identity()

    def forward(self, x):
        return x + attend(self.norm(x), dropout_p=0.2) / 40


class Stack(transformers.PreTrainedModel):
    __module__ = "transformers_modules.stack"  # as remote code is named

    def __init__(self, depth, weight_bytes=4, call=lambda layer, x: layer(x)):
        super().__init__(transformers.PretrainedConfig())
        self.call = call
        self.parts = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(Layer() for _ in range(depth))})
        self.weight = torch.nn.Parameter(torch.zeros(weight_bytes // 4))

    def forward(self, x):
        for layer in self.parts["layers"]:
            x = self.call(layer, x)
        return x


def gradient(model, device, length=512):
    torch.manual_seed(0)
    x = states(1, 1, length, 4).to(device).requires_grad_()
    model.to(device)(x).square().sum().backward()
    return x.grad.cpu()


def test_layers_that_fit_draw_the_dropout_that_stock_draws(device):
    with stock():
        expected = gradient(Stack(4), device)
    assert torch.equal(gradient(Stack(4), device), expected)


@pytest.mark.parametrize("model", [Stack(40), Stack(12, weight_bytes=20 * 2**20)], ids=["deep", "heavy"])
def test_the_layers_and_the_weights_count(model, device):
    with stock(), pytest.raises(RuntimeError, match="out of memory"):
        gradient(copy.deepcopy(model), device)
    assert gradient(copy.deepcopy(model), device).isfinite().all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_both_passes_of_a_checkpoint_take_the_kernel_that_the_weights_call_for(reentrant, device):
    call = functools.partial(checkpoint.checkpoint, use_reentrant=reentrant)
    plain, checkpointed = (gradient(Stack(2, 22 * 2**20, *how), device, length=1024) for how in ((), (call,)))
    torch.testing.assert_close(checkpointed, plain)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_recomputed_alike_on_another_thread(reentrant, device):
    expected = gradient(Stack(2, 22 * 2**20), device, length=1024)
    model = Stack(2, 22 * 2**20, functools.partial(checkpoint.checkpoint, use_reentrant=reentrant)).to(device)
    torch.manual_seed(0)
    x = states(1, 1, 1024, 4).to(device).requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model(x).square().sum().backward).result()
    torch.testing.assert_close(x.grad.cpu(), expected)


def test_a_model_on_one_thread_does_not_count_on_another(device):
    def dropped():
        torch.manual_seed(0)
        return attend(states(1, 1, 512, 4).to(device).requires_grad_(), dropout_p=0.2).detach().cpu()

    seen, model = [], Stack(40).to(device)
    with ThreadPoolExecutor(1) as pool:
        model.parts["layers"][0].register_forward_hook(lambda *_: seen.append(pool.submit(dropped).result()))
        gradient(model, device)
    with stock():
        assert torch.equal(seen[0], dropped())


@needs_interface
@pytest.mark.parametrize("implementation", ["sdpa", "anydevice"])
@pytest.mark.parametrize(("kind", "model_type"), [("causal", "mistral"), ("masked", "modernbert")])
def test_windows_and_padding_whose_mask_alone_would_not_fit(kind, model_type, implementation, device):
    if kind == "masked" and not hasattr(transformers.masking_utils, "create_bidirectional_mask"):
        pytest.skip("builds its own mask")
    hf_anydevice.register_attention()
    ids, mask = tokens(2, 5500), (torch.arange(5500) >= torch.tensor([[0], [300]])).long()
    real = {"input_ids": ids[1:, 300:1300], "position_ids": torch.arange(300, 1300)[None]}
    with torch.no_grad():
        model = build(kind, model_type, implementation, depth=1).base_model
        if kind == "masked":  # its first layer is global
            model.layers[0].attention_type = model.config.layer_types[0] = "sliding_attention"
            model.rotary_emb = build(kind, model_type, depth=2).base_model.rotary_emb
        expected = model(**real).last_hidden_state[0, :900]
        got = run(model.to(device), ids, attention_mask=mask, use_cache=False).last_hidden_state
    assert_close(got[1, 300:1200], expected)


@needs_interface
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("kind", "model_type"), [("causal", "gemma2"), ("causal", "gpt2")])
def test_a_long_packed_row_trains_under_checkpointing(kind, model_type, reentrant, device):
    on_cpu, ids, lengths = build(kind, model_type, depth=1), tokens(1, 2048), (1000, 48, 1000)
    model = copy.deepcopy(on_cpu).to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with _tiny.LargestTensor() as largest:
        run(model, ids, position_ids=positions(*lengths)).logits.square().mean().backward()
    assert largest.elements < 2048**2
    alone(on_cpu, ids, lengths).square().mean().backward()
    assert_close(*(each.get_input_embeddings().weight.grad for each in (model, on_cpu)))


@needs_interface
def test_a_hook_or_a_compiled_layer_gets_the_real_mask(device):
    model, ids, masks = build("causal", "mistral", "sdpa", depth=1), tokens(1, 1024), []
    model.config.num_attention_heads = model.config.num_key_value_heads = 1  # so that the math kernel fits
    model = type(model)(model.config).eval()
    layer = model.model.layers[0]
    with torch.no_grad():
        with layer.register_forward_pre_hook(
            lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
        ):
            expected = run(model, ids, use_cache=False).logits
            run(model.to(device), ids, use_cache=False)
        layer.compile(fullgraph=True, backend="aot_eager")
        assert_close(run(model, ids, use_cache=False).logits, expected)
    assert type(masks[1]) is torch.Tensor
    assert torch.equal(masks[0], masks[1].cpu())


@needs_interface
def test_code_that_changes_a_described_mask_is_heeded(device):
    on_cpu, ids = build("causal", "mistral", "sdpa", depth=1), tokens(1, 1024)
    model = copy.deepcopy(on_cpu).to(device)

    def seeing_the_first_token(forward, *values, attention_mask, **options):
        attention_mask[..., 0] = True
        return forward(*values, attention_mask=attention_mask, **options)

    for each in (model, on_cpu):
        layer = each.model.layers[0]
        layer.forward = functools.partial(seeing_the_first_token, layer.forward)
    with torch.no_grad():
        assert_close(run(model, ids, use_cache=False).logits, on_cpu(ids, use_cache=False).logits)


def masks_in_a_layer(device, padding):
    """What a wrapper of the first layer's `forward` is given, on the device and on the CPU."""
    model, masks = build("causal", "mistral", "sdpa", depth=1), []

    def keep(hidden, *, attention_mask, **_):
        masks.append(attention_mask)
        return hidden

    model.model.layers[0].forward = keep
    for place in (device, "cpu"):
        given = padding.to(place, copy=True)
        run(model.to(place), tokens(1, 1024), attention_mask=given, use_cache=False)
        given.fill_(False)
    assert type(masks[0]) is not torch.Tensor
    return masks


def through_data(mask):
    mask.data = mask.data.flip(-1)
    return mask


DERIVED = {
    "cpu": lambda mask: mask.to("cpu", copy=True),
    "to": lambda mask: mask.to(copy=True),
    "same": lambda mask: mask.to(mask.device),
    "clone": torch.clone,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "list": lambda mask: torch.tensor(mask.tolist()),
    "detach": lambda mask: mask.detach(),
    "data": lambda mask: mask.data,
    "set data": through_data,
    "whole": lambda mask: mask[..., :1024],
    "part": lambda mask: mask[0, :, 5:],
    "transposed": lambda mask: mask.mT,
    "squeezed": lambda mask: mask.squeeze_(1),
    "squeezed alias": lambda mask: mask.detach().squeeze_(1),
    "out": lambda mask: torch.logical_not(torch.zeros(mask.shape, device=mask.device), out=mask),
}


@needs_interface
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", DERIVED)
def test_copies_views_and_edits_of_a_described_mask_are_those_of_a_real_one(way, mode, device):
    results = []
    with mode():
        for mask in masks_in_a_layer(device, torch.arange(1024)[None] >= 5):
            derived = DERIVED[way](mask)
            derived[..., 100:200] = True
            mask[..., 300:310] = True
            results.append((mask.shape, mask.cpu().clone(), derived.cpu().clone()))
    torch.testing.assert_close(*results)


@needs_interface
def test_a_mask_that_the_user_asks_for_is_real(device):
    config, embeddings = build("causal", "mistral", "sdpa", depth=1).config, states(1, 1024, 8).to(device)
    padding = (torch.arange(1024)[None] >= 5).to(device)
    places = [torch.arange(1024, device=device)] if transformers.__version__.startswith("4.") else []
    mask = transformers.masking_utils.create_causal_mask(config, embeddings, padding, *places, None)
    assert type(mask) is torch.Tensor


@needs_interface
@pytest.mark.parametrize("implementation", ["sdpa", "anydevice", "flash_attention_2"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_default_device_changes_nothing(implementation, is_packed, device):
    hf_anydevice.register_attention()
    model, ids = build("causal", "mistral", implementation, depth=1).to(device), tokens(1, 6000)
    padded = {"attention_mask": torch.arange(6000)[None] < 5900}
    marks = {"position_ids": positions(3000, 3000)} if is_packed else padded
    with torch.no_grad():
        expected = run(model, ids, use_cache=False, **marks).logits.cpu()
        with torch.device(device):
            assert_close(run(model, ids, use_cache=False, **marks).logits, expected)


@needs_interface
def test_eager_attention_is_not_taken_from_whoever_waits_for_its_weights(device):
    model, ids = build("causal", "gemma2", "eager", depth=1).to(device), tokens(1, 1536)
    with torch.no_grad():
        assert run(model, ids).logits.isfinite().all()
        with pytest.raises(RuntimeError, match=r"out of memory|Invalid buffer size"):
            run(model, ids, output_attentions=True)
        assert run(model, ids, output_hidden_states=True).logits.isfinite().all()
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
        with pytest.raises(RuntimeError, match=r"out of memory|Invalid buffer size"):
            run(model, ids)
