"""For each erratum, calls of the kind that users make. None is its probe.

Each takes a device. It returns tensors that must equal the CPU's, or else whether all was right.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

CALLS = {}
half, bfloat16 = torch.float16, torch.bfloat16


def call(*names):
    def register(function):
        CALLS.update(dict.fromkeys(names or [function.__name__.replace("_", "-")], function))
        return function

    return register


def draw(device, *shape, dtype=torch.float32):
    """The caller seeds the CPU's generator."""
    return torch.randn(shape).to(dtype).to(device)


def ids(device, limit, *shape):
    return torch.randint(limit, shape).to(device)


def with_gradients(function, *operands, layers=()):
    operands = [operand.requires_grad_() for operand in operands]
    result = function(*operands)
    leaves = [*operands, *(weight for layer in layers for weight in layer.parameters())]
    upstream = draw(result.device, *result.shape, dtype=result.dtype)
    return result, torch.autograd.grad(result, leaves, upstream)


def trained(layer, inputs, dtype=None):
    layer = layer.to(inputs.device, dtype or inputs.dtype)
    return with_gradients(layer, inputs, layers=[layer])


def heads(device, *shape, dtype=torch.float32):
    return [draw(device, *shape, dtype=dtype) for _ in range(3)]


def padding_mask(device, length):
    return (torch.arange(length) >= torch.tensor([[0], [length // 3]]))[:, None, None].to(device)


@call()
def cpu_scalar_offset(device):
    sigmas, latents = torch.linspace(1, 0.1, 10), draw(device, 2, 4, 8)
    into = torch.empty(0, device=device)
    return (
        with_gradients(lambda x: x * sigmas[3] + sigmas[5] * 2, latents.clone()),
        latents.clone().div_(sigmas[7]),
        torch.sub(sigmas[2], latents, alpha=2, out=into),
        (latents.half() * 3 + 1, ids(device, 9, 4) * 2, ids(device, 9, 4) / 2),
    )


@call()
def bitwise_scalar_offset(device):
    done, mask = torch.tensor([False, True, False]).to(device), draw(device, 3, 9) > 0
    return mask & done[1], done[1] | mask, mask.clone().bitwise_xor_(done[1]), done[1] & True


@call()
def lerp_cpu_weight(device):
    average, weights = draw(device, 40, dtype=bfloat16), draw(device, 40, dtype=bfloat16)
    return average.lerp_(weights, torch.tensor(0.3))


@call()
def strided_softplus(device):
    return with_gradients(lambda steps: functional.softplus(steps.transpose(1, 2), 2), draw(device, 2, 7, 4))


@call()
def strided_activations(device):
    values = draw(device, 2, 7, 4).transpose(1, 2)
    return nn.SELU()(values), nn.PReLU(4).to(device)(values), functional.threshold_(values.clone(), 0.2, -1)


@call()
def strided_update(device):
    weight = nn.Parameter(draw(device, 5, 9).T)
    weight.grad = draw(device, 9, 5)
    torch.optim.Adam([weight], lr=0.5, foreach=False).step()
    return weight


@call()
def converting_download_offset(device):
    return draw(device, 1, 9, 50, dtype=bfloat16)[:, -1].to("cpu", torch.float32)


@call()
def narrowing_download(device):
    weight = draw(device, 6, 20)
    return torch.zeros(7, 20, dtype=bfloat16)[1:].copy_(weight), weight.to("cpu", half), weight


@call()
def download_to_float64(device):
    return draw(device, 30).to("cpu", torch.float64)


@call()
def download_with_gaps(device):
    offloaded = torch.zeros(2, 8, 4)
    offloaded[:, :3].copy_(draw(device, 2, 8, 4)[:, :3])
    return offloaded


@call()
def lookup_in_huge_table(device):
    table = nn.Embedding(1500, 64).to(device)
    return table(ids(device, 1500, 3, 40)), table.weight.index_select(1, ids(device, 64, 3))


@call()
def huge_concatenation(device):
    parts = [draw(device, 200, 120), draw(device, 200, 100, dtype=half)]
    return torch.cat(parts, 1), torch.cat(parts, -1, out=torch.empty(0, device=device))


@call()
def scatter_add_at_offset(device):
    totals = draw(device, 3, 6, 4)
    for expert in totals:
        expert.scatter_add_(0, ids(device, 6, 5, 4), draw(device, 5, 4))
    return totals


@call()
def strided_index_add(device):
    return draw(device, 8, 6).T.index_add_(0, ids(device, 6, 4), draw(device, 4, 8), alpha=2)


@call()
def strided_masked_fill(device):
    scores = draw(device, 2, 6, 6)
    scores[..., :4].masked_fill_(draw(device, 6, 4) > 0, -9)
    return scores


@call()
def masked_scatter_side_effect(device):
    features, is_image = draw(device, 5, 8), (torch.arange(6) % 2 == 0)[None, :, None].to(device)
    return draw(device, 1, 6, 8).masked_scatter(is_image, features), features, is_image


@call()
def tril_of_infinity(device):
    window = torch.full((2, 6, 6), -torch.inf).to(device)
    return window.tril(-2), window.clone().tril_(-3)


@call()
def strided_triangular_solve(device):
    system = (draw("cpu", 2, 5, 5) + 4 * torch.eye(5)).to(device)
    return with_gradients(
        lambda a, b: torch.linalg.solve_triangular(a.mT, b.mT, upper=True), system, draw(device, 2, 3, 5)
    )


@call()
def extremes_of_int64(device):
    lengths = ids(device, 2**40, 4, 30) + 1
    limits = torch.tensor([-(2**63), -5, -(2**63)]).to(device)
    return lengths.amin(), lengths.amin(1), (-lengths).amax((0, 1), True), lengths.min(), limits.amax()


@call()
def large_variance(device):
    noise = draw(device, 10, 3, 270, 270).add_(2)
    return [(noise.std((1, 2, 3), keepdim=True), torch.var_mean(noise, correction=0)) for _ in range(40)]


@call()
def scan_along_outer_dimension(device):
    chunks = draw(device, 3, 4, 2, 3, 2, 2)
    return with_gradients(lambda x: x.cumsum(1), chunks.clone()), chunks.cumprod(-6), chunks.sort(0, True)


@call()
def sort_of_many_columns(device):
    return draw(device, 4, 300).abs().argsort(dim=0, descending=True)


@call()
def sort_of_extremes(device):
    return (draw(device, 3, 11) > 0).argsort(stable=True)


@call()
def unique_of_large_integers(device):
    return torch.unique(ids(device, 500, 20, 30) + 2**30, return_inverse=True, return_counts=True)


@call()
def half_topk_varies(device):
    scores = draw(device, 64, 512, dtype=half).round()
    return all(torch.equal(scores.topk(6).indices, scores.topk(6).indices) for _ in range(4))


@call()
def integer_topk_padding(device):
    counts = (torch.randperm(90).view(3, 30) + 1).to(device)
    return counts.topk(4, largest=False), (-counts).T.topk(2, 0)


@call()
def softmax_sums_to_half(device):
    return with_gradients(lambda logits: logits.softmax(-1), draw(device, 3, 2000))


@call()
def exponential_gives_zero(device):
    """So many are drawn that several zeros are due."""
    noise = torch.empty(2**22, device=device)
    return all(noise.exponential_().all() for _ in range(30))


@call()
def strided_random_fill(device):
    weight = torch.full((30, 20), 99.0, device=device).T
    return bool(nn.init.normal_(weight).abs().max() < 9 and weight.bernoulli_(0.5).max() == 1)


@call()
def random_fill_repeats(device):
    return not torch.equal(*torch.randn(2, 4, 3, 8, 8, device=device))


@call()
def strided_multinomial(device):
    chances = functional.one_hot(ids("cpu", 20, 4, 3), 20).float().to(device)
    return torch.multinomial(chances[:, -1], 1)


@call()
def long_products(device):
    left, right, total = draw(device, 16, 33_001), draw(device, 33_001, 16), draw(device, 16, 16)
    return (
        trained(nn.Linear(16, 33_001), draw(device, 2, 8, 16)),
        trained(nn.Linear(33_001, 16), draw(device, 2, 8, 33_001)),
        total.clone().addmm_(left, right, beta=30, alpha=0.5),
        torch.matmul(left, right, out=total),
    )


@call()
def products_of_32767_terms(device):
    return trained(nn.Linear(16, 32_767), draw(device, 17, 16)), draw(device, 16, 32_767) @ draw(
        device, 32_767, 16
    )


@call()
def long_batched_products(device):
    left, right, total = draw(device, 2, 16, 33_001), draw(device, 2, 33_001, 16), draw(device, 2, 16, 16)
    return (
        torch.einsum("bqk,bkd->bqd", left, right),
        total[0].addbmm(left, right),
        total.baddbmm_(left, right),
    )


@call()
def ignored_operand_is_read(device):
    query, key = draw(device, 3, 9, 8, dtype=half), draw(device, 3, 8, 7, dtype=half)
    return torch.baddbmm(torch.empty(3, 9, 7, dtype=half, device=device), query, key, beta=0, alpha=0.3)


@call()
def expanded_factor(device):
    inputs, layer = draw(device, 40, 24).requires_grad_(), nn.Linear(24, 24).to(device)
    (layer(inputs).sum() + (inputs @ layer.weight).sum()).backward()
    return inputs.grad, layer.weight.grad


@call()
def wide_product_of_many_rows(device):
    with torch.no_grad():
        return nn.Linear(2, 32_800).to(device)(draw(device, 2, 520, 2))[:, ::64].contiguous()


@call()
def huge_batched_product(device):
    return with_gradients(lambda q, k: q @ k.mT, draw(device, 3, 4, 80, 8), draw(device, 3, 4, 80, 8))


@call()
def rows_past_the_grid(device):
    return trained(nn.Linear(3, 2), draw(device, 2, 300_000, 3))


@call()
def partial_bfloat16_tile(device):
    adapter = nn.Sequential(nn.Linear(128, 16, bias=False), nn.Linear(16, 128))
    return trained(adapter, draw(device, 2, 32, 128, dtype=bfloat16))


@call()
def float32_products_are_wrong(device):
    return trained(nn.Linear(256, 256), draw(device, 2, 128, 256))


@call()
def grouped_product_crashes(device):
    ends = torch.tensor([8, 8, 24], dtype=torch.int32).to(device)
    return torch._grouped_mm(
        draw(device, 24, 16, dtype=bfloat16), draw(device, 3, 16, 32, dtype=bfloat16), ends
    )


@call()
def linear_of_long_transposed_input(device):
    with torch.no_grad():
        return nn.Linear(1024, 4).to(device)(draw(device, 1, 2100, 1024).transpose(0, 1))


@call()
def linear_of_expanded_input(device):
    return nn.Linear(8, 4).to(device)(draw(device, 1, 3, 8).expand(5, -1, -1))


@call()
def strided_linear_weight(device):
    shapes = (2, 5, 12), (12, 7), (7,)
    return with_gradients(lambda x, w, b: functional.linear(x, w.T, b), *(draw(device, *s) for s in shapes))


@call()
def linear_drops_bias(device):
    return trained(nn.Linear(32, 16), draw(device, 3, 1, 32))


@call()
def linear_batch_wraps(device):
    return nn.Linear(3, 2).to(device)(draw(device, 70_000, 2, 3))


@call("half-linear-varies", "half-linear-gradient-varies")
def half_linear(device):
    return trained(nn.Linear(634, 634, bias=False), draw(device, 6, 6, 634, dtype=bfloat16))


@call()
def many_output_channels(device):
    return trained(nn.Conv2d(2, 66_000, 1), draw(device, 1, 2, 2, 2))


@call()
def long_convolution(device):
    layers = nn.Sequential(nn.Conv1d(1, 2, 10, 2, 3, dilation=2), nn.ConvTranspose1d(2, 1, 3))
    return trained(layers, draw(device, 1, 1, 160_001))


@call()
def contiguous_conv3d(device):
    return trained(nn.Sequential(nn.Conv3d(1, 8, 3), nn.Conv3d(8, 6, 3)), draw(device, 2, 1, 6, 7, 8))


@call()
def channels_last_conv3d(device):
    return nn.Conv3d(3, 5, 3).to(device)(draw(device, 1, 5, 6, 7, 3).permute(0, 4, 1, 2, 3))


@call()
def strided_convolution_weight(device):
    shapes = (2, 3, 9, 9), (4, 3, 2, 3, 3)
    return with_gradients(lambda x, w: functional.conv2d(x, w[:, :, 1]), *(draw(device, *s) for s in shapes))


@call()
def convolution_of_channel_slice(device):
    layer = nn.Conv2d(3, 4, 3).to(device)
    images = draw(device, 2, 6, 8, 8).contiguous(memory_format=torch.channels_last)
    return with_gradients(lambda x: layer(x.chunk(2, 1)[1]), images, layers=[layer])


@call()
def long_convolution_kernel(device):
    return trained(nn.Conv2d(4, 8, (300, 1), groups=4), draw(device, 3, 4, 300, 5))


@call()
def half_conv1d_crashes(device):
    return trained(nn.Conv1d(4, 6, 3), draw(device, 2, 4, 20, dtype=half))


@call()
def convolutions_give_garbage(device):
    return trained(nn.Conv2d(3, 6, 3), draw(device, 2, 3, 9, 9))


def _norm(*shape, **options):
    layer = nn.LayerNorm(shape, **options)
    for weight in layer.parameters():
        nn.init.normal_(weight)
    return layer


@call()
def mixed_layer_norm(device):
    layer = _norm(24).to(device)
    # The CPU's own kernel for mixed dtypes rounds too coarsely to judge by.
    normalize = (lambda states: layer(states.float()).to(bfloat16)) if device.type == "cpu" else layer
    return with_gradients(normalize, draw(device, 2, 5, 24, dtype=bfloat16), layers=[layer])


@call()
def small_variance(device):
    return trained(_norm(4, 6, eps=1e-6), (draw("cpu", 2, 5, 4, 6) * 5e-4 + 0.01).to(device))


@call()
def strided_layer_norm_bias(device):
    weight, bias = draw(device, 24, 2).unbind(1)
    return functional.layer_norm(draw(device, 3, 24), [24], weight.contiguous(), bias)


@call()
def layer_norm_of_frozen_input(device):
    layer = _norm(24).to(device)
    layer(draw(device, 2, 5, 24)).square().sum().backward()
    return layer.weight.grad, layer.bias.grad


@call()
def strided_batch_norm_gradient(device):
    images = draw(device, 3, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    return trained(nn.BatchNorm2d(4), images), trained(nn.BatchNorm2d(4).eval(), images)


@call()
def norm_gradient_loses_features(device):
    states = draw(device, 4, 64, 96)
    return trained(_norm(96), states), trained(nn.RMSNorm(96), states)


@call()
def norm_gradient_overruns_scratch(device):
    return trained(_norm(2, 2), draw(device, 70_000, 2, 2))


@call()
def layer_norm_of_many_rows(device):
    return trained(_norm(7), draw(device, 15, 15, 7))


@call()
def group_norm_of_large_batch(device):
    return trained(nn.GroupNorm(2, 8), draw(device, 150, 8, 3, 3))


@call()
def batch_norm_does_not_compile(device):
    layers = nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.ReLU(), nn.BatchNorm2d(4))
    return trained(layers, draw(device, 3, 4, 5, 5)), layers[2].running_mean


@call()
def padding_of_large_frames(device):
    video = draw(device, 1, 2, 3, 200, 330)
    return [
        with_gradients(lambda x, pad=pad, mode=mode: functional.pad(x, pad, mode), video)
        for pad, mode in [
            ((0, 0, 0, 0, 2, 0), "constant"),
            ((1, -1, 0, 2, 2, 0), "constant"),
            ((0, 0, 0, 0, 1, 1), "reflect"),
        ]
    ]


@call()
def pooling_of_channel_slice(device):
    patches = draw(device, 1, 17, 8)[:, 1:].reshape(1, 4, 4, 8).permute(0, 3, 1, 2)
    return nn.AvgPool2d(2)(patches), nn.BatchNorm2d(8).to(device)(patches)


@call()
def channels_last_grid_sample(device):
    features = draw(device, 2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    return functional.grid_sample(features, draw(device, 2, 5, 3, 2), align_corners=True)


@call()
def uneven_max_pooling(device):
    return trained(nn.AdaptiveMaxPool2d((3, 5)), draw(device, 2, 3, 8, 7)), nn.AdaptiveMaxPool1d(3)(
        draw(device, 2, 8)
    )


@call()
def linear_resize_of_one_point(device):
    return trained(nn.Upsample(7, mode="linear", align_corners=True), draw(device, 2, 3, 1))


@call()
def nearest_exact_picks_neighbour(device):
    return trained(nn.Upsample((11, 7), mode="nearest-exact"), draw(device, 2, 3, 20, 9))


@call()
def huge_nearest_resize(device):
    images = draw(device, 8, 8, 16, 16).contiguous(memory_format=torch.channels_last)
    return nn.Upsample(scale_factor=2)(images)


def _scaled_steps(device, dtype, **options):
    weight = nn.Parameter(draw(device, 12, dtype=dtype))
    optimizer = torch.optim.AdamW([weight], lr=0.3, eps=1, **options)
    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    for factor in (torch.inf, 1, 2):
        optimizer.zero_grad()
        scaler.scale(weight.float().square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight


@call()
def fused_adam_ignores_scaler(device):
    return _scaled_steps(device, torch.float32, fused=True)


@call()
def unscaling_zeroes_half_gradients(device):
    return _scaled_steps(device, bfloat16)


@call()
def ctc_loss_crashes(device):
    labels = torch.tensor([1, 2, 3, 2], dtype=torch.int32).to(device)
    return with_gradients(
        lambda logits: functional.ctc_loss(logits.log_softmax(2), labels, [9, 9], [2, 2]),
        draw(device, 9, 2, 5),
    )


def _four_bit_layer(device, rows):
    import bitsandbytes

    codes, state = bitsandbytes.functional.quantize_4bit(
        draw(device, 64, 256, dtype=bfloat16), quant_type="nf4", compress_statistics=True
    )
    inputs = draw(device, rows, 256, dtype=bfloat16)
    expected = inputs @ bitsandbytes.functional.dequantize_4bit(codes, state).T
    if rows == 1:
        found = bitsandbytes.functional.gemv_4bit(inputs, codes.t(), state=state)
    else:
        found = bitsandbytes.matmul_4bit(inputs, codes.t(), state)
    return torch.allclose(found.cpu(), expected.cpu(), atol=0.5)


CALLS["fused-4bit-product"] = lambda device: _four_bit_layer(device, 4)
CALLS["single-row-4bit-product"] = lambda device: _four_bit_layer(device, 1)


@call()
def attention_refuses_dropout(device):
    query, key, value = heads(device, 2, 2, 12, 32)
    results = []
    for needs_grad in (False, True):
        torch.manual_seed(0)
        results.append(attention(query.requires_grad_(needs_grad), key, value, dropout_p=0.3))
    return torch.equal(*results)


@call()
def masked_row_gives_nan(device):
    mask = padding_mask(device, 12) & torch.ones(12, 12, dtype=torch.bool).tril().to(device)
    return attention(*heads(device, 2, 2, 12, 32), mask)


@call("causal-mask-leaks", "causal-attention-does-not-launch")
def causal_attention(device):
    return attention(*heads(device, 2, 3, 21, 64, dtype=bfloat16), is_causal=True) + 1


@call()
def decoding_overruns_scratch(device):
    return attention(
        draw(device, 1, 4, 2, 128, dtype=bfloat16), *heads(device, 1, 4, 1100, 128, dtype=bfloat16)[1:]
    )


@call()
def short_attention_ignores_strides(device):
    return attention(*(part.view(2, 7, 2, 96).transpose(1, 2) for part in heads(device, 2, 7, 192)))


@call()
def short_attention_misreads_mask(device):
    return attention(draw(device, 2, 3, 1, 64), *heads(device, 2, 3, 20, 64)[1:], padding_mask(device, 20))


@call()
def attention_takes_query_width(device):
    return attention(*heads(device, 2, 2, 12, 96)[:2], draw(device, 2, 2, 12, 64))


@call()
def prefill_attention_scrambled(device):
    return attention(*heads(device, 2, 2, 30, 64, dtype=bfloat16))


@call()
def huge_attention_scores(device):
    parts = heads(device, 2, 2, 150, 16)
    mask = draw(device, 150, 150)
    return attention(*parts), attention(*parts, is_causal=True), attention(*parts, mask)


@call()
def wide_heads_unwritten(device):
    return with_gradients(attention, *heads(device, 2, 1, 36, 512, dtype=bfloat16))


@call()
def wide_heads_leave_strips(device):
    return with_gradients(attention, *heads(device, 1, 1, 100, 384, dtype=bfloat16))


@call()
def mask_of_another_dtype(device):
    return attention(*heads(device, 2, 2, 9, 32, dtype=bfloat16), draw(device, 2, 1, 9, 9))


@call()
def attention_misreads_padding(device):
    mask = padding_mask(device, 12)
    return with_gradients(lambda *parts: attention(*parts, mask), *heads(device, 2, 2, 12, 32, dtype=half))


@call()
def attention_ignores_value_strides(device):
    query, key, _ = heads(device, 2, 4, 10, 64, dtype=bfloat16)
    return attention(query, key, draw(device, 2, 10, 4, 64, dtype=bfloat16).transpose(1, 2))


@call()
def causal_gradient_is_nan(device):
    parts = heads(device, 2, 2, 12, 80)
    return [with_gradients(lambda *parts: attention(*parts, is_causal=True), *parts) for _ in range(2)]


@call()
def large_scores_overflow(device):
    query, key, value = heads(device, 1, 2, 20, 72, dtype=bfloat16)
    return attention(query * 256, key * 256, value)


@call()
def flags_plus_number(device):
    counts = ids(device, 9, 6)
    flags = counts > 3
    return flags + counts, 2 + flags, torch.add(flags, 2, out=counts.clone()), counts + flags, counts + 1


@call()
def clamp_to_a_fraction(device):
    counts = ids(device, 9, 12)
    return counts.clamp(2.5), counts.clamp(max=3.5), counts.clamp(1, 3), functional.hardtanh(counts, 0.5, 2.5)


@call()
def products_lose_late_terms(device):
    batched = draw(device, 2, 2, 90_000) @ draw(device, 2, 90_000, 2)
    return trained(nn.Linear(4, 100_000), draw(device, 3, 4)), batched


@call()
def argmax_misses_late_values(device):
    logits = draw("cpu", 2, 100_000)
    logits[:, 99_000] = 9
    return logits.to(device).argmax(-1)


@call()
def loss_counts_ignored_labels(device):
    labels = torch.tensor([3, -100, -100, 0]).to(device)
    return with_gradients(lambda logits: functional.cross_entropy(logits, labels), draw(device, 4, 9))


@call()
def softmax_without_barrier(device):
    return draw(device, 2, 3, 50).softmax(-1), draw(device, 40, 3).log_softmax(0)


@call()
def cat_of_empty_tensor(device):
    return torch.cat([torch.tensor([], device=device), draw(device, 1, 2, 3, 4)], dim=-2)


@call()
def arithmetic_stays_whole(device):
    counts = ids(device, 9, 6)
    return counts / 4, counts * 0.25, 1.5 - counts, counts * 2 + 1


@call()
def half_casts_give_garbage(device):
    return draw(device, 3, 4, dtype=bfloat16).float()


@call()
def non_blocking_download_raises(device):
    return draw(device, 3, 4).to("cpu", non_blocking=True)


@call()
def linear_breaks_checkpointing(device):
    layer = nn.Linear(4, 3).to(device)
    return with_gradients(
        lambda x: checkpoint(layer, x, use_reentrant=False), draw(device, 2, 4), layers=[layer]
    )
