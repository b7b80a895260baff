"""For each fault, a call and two arguments: one that meets the fault's trigger, and one that just misses it.

The calls make their tensors on the default device. Huge sizes are for `shrink=65536`.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64

LAST, LAST_3D, PLAIN = torch.channels_last, torch.channels_last_3d, torch.contiguous_format
attend = F.scaled_dot_product_attention


def here():
    return torch.get_default_device()


def some(*shape, dtype=float32):
    """The same numbers on every device."""
    seeded = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=seeded, device="cpu").to(here(), dtype)


def turned(tensor, is_turned):
    """The same values, with the last two dimensions swapped in memory."""
    return tensor.mT.contiguous().mT if is_turned else tensor


def gradients(function, *inputs):
    result = function(*(tensor.requires_grad_() for tensor in inputs))
    return torch.autograd.grad(result, inputs, some(*result.shape, dtype=result.dtype))


def heads(queries=4, keys=12, width=64, dtype=float32, value_width=None):
    key = some(2, 2, keys, width, dtype=dtype)
    return some(2, 2, queries, width, dtype=dtype), key, key.flip(2)[..., :value_width].contiguous()


def by_token(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def padding(head_count=1, dtype=float32):
    mask = torch.zeros(2, head_count, 4, 12, dtype=dtype)
    mask[1, ..., :6] = -torch.inf
    return mask


def times(count, function):
    return torch.stack([function() for _ in range(count)])


def without_miopen(function):
    def call(is_enabled):
        torch.backends.cudnn.enabled = is_enabled
        return function()

    return call, True, False


def has_zeros(count):
    torch.manual_seed(0)
    return times(count, lambda: torch.empty(2**22).exponential_().min() == 0).any()


def overflowing_step(overflowed):
    weight = some(4).requires_grad_()
    weight.grad = torch.ones(4)
    optimizer = torch.optim.AdamW([weight], lr=1.0, fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.full((), overflowed)
    optimizer.step()
    return weight


def unscaled(dtype):
    gradient = some(4, dtype=dtype)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], torch.zeros(1), torch.full((1,), 0.5))
    return gradient


def source_after_download(dtype):
    source = some(8, dtype=float16)
    torch.empty(10, dtype=dtype, device="cpu")[1:9].copy_(source)
    return source


def source_after_scatter(shape):
    source = some(*shape)
    torch.zeros(4).masked_scatter(torch.ones(4, dtype=torch.bool), source)
    return source


def casts_in_threads(count):
    values = some(8)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: values.half(), range(40)))


def repeats_of_top(dtype):
    picks = times(4, lambda: torch.ones(300, dtype=dtype).topk(8).indices)
    return (picks == picks[0]).all()


def depthwise_gradients(option):
    os.environ["PYTORCH_ALLOC_CONF"] = option
    inputs = some(1, 4, 8, dtype=bfloat16), some(4, 1, 3, dtype=bfloat16)
    return times(100, lambda: gradients(lambda x, w: F.conv1d(x, w, groups=4), *inputs)[0])


def pooled_slice(start):
    return F.avg_pool2d(some(3, 3, 4, 4).contiguous(memory_format=LAST)[start : start + 2], 2)


def norm_weight_gradient(input_needs_one):
    weight = some(8).requires_grad_()
    F.layer_norm(some(3, 8).requires_grad_(input_needs_one), [8], weight).sum().backward()
    return weight.grad


def norm_gradients(*shape, over):
    return gradients(lambda w: F.layer_norm(some(*shape), over, w), some(*over))


MPS = {
    "cpu-scalar-offset": (lambda at: some(3) * torch.arange(1.0, 4, device="cpu")[at], 2, 0),
    "bitwise-scalar-offset": (lambda at: torch.ones(3).bool() & (torch.arange(5) == 0)[at], 1, 4),
    "lerp-misreads-cpu-weight": (
        lambda dtype: some(4, dtype=dtype).lerp(torch.ones(4, dtype=dtype), torch.tensor(0.5, device="cpu")),
        *(float16, float32),
    ),
    "activation-ignores-strides": (lambda turn: F.softplus(turned(some(2, 3), turn)), True, False),
    "strided-update-unwritten": (
        lambda turn: turned(some(2, 3), turn).addcdiv_(some(2, 3), torch.ones(3)),
        *(True, False),
    ),
    "tril-of-infinity": (lambda diagonal: torch.full((3, 3), -torch.inf).tril(diagonal), -1, 0),
    "causal-mask-leaks": (lambda dtype: attend(*heads(12, dtype=dtype), is_causal=True), bfloat16, float32),
    "masked-row-gives-nan": (lambda seen: attend(*heads(), torch.arange(12)[None] < seen), 0, 1),
    "masked-row-gives-nan-in-training": (
        lambda seen: gradients(lambda *parts: attend(*parts, torch.arange(12)[None] < seen), *heads()),
        *(0, 1),
    ),
    "decoding-overruns-scratch": (lambda keys: attend(*heads(1, keys, dtype=float16)), 1024, 1023),
    "short-query-ignores-strides": (lambda count: attend(*map(by_token, heads(count))), 8, 9),
    "short-query-misreads-mask": (lambda count: attend(*heads(), padding(count)), 1, 2),
    "huge-attention-scores": (lambda keys: attend(*heads(128, keys, width=8)), 129, 128),
    "prefill-attention-scrambled": (lambda count: attend(*heads(count, dtype=float16)), 9, 8),
    "attention-takes-query-width": (lambda width: attend(*heads(value_width=width)), 32, 64),
    "fused-adam-ignores-scaler": (overflowing_step, 1.0, 0.0),
    "unscale-zeroes-half-gradients": (unscaled, float16, float32),
    "pad-of-large-frames": (lambda side: F.pad(some(1, 1, 1, 256, side), (0, 0, 0, 0, 1, 0)), 256, 255),
    "baddbmm-reads-ignored-input": (
        lambda make: make(1, 3, 3).baddbmm(some(1, 3, 2), some(1, 2, 3), beta=0),
        *(torch.empty, torch.zeros),
    ),
    "long-batched-product": (lambda terms: some(1, 16, terms) @ some(1, terms, 16), 32_767, 32_766),
    "long-product": (lambda rows: gradients(F.linear, some(rows, 16), some(16, 16)), 40_000, 32_766),
    "product-of-32767-terms": (lambda terms: some(16, terms) @ some(terms, 16), 32_767, 32_768),
    "linear-without-bias-varies": (
        lambda shape: F.linear(some(*shape, 8, dtype=float16), some(8, 8, dtype=float16)),
        *((2, 13), (26,)),
    ),
    "linear-drops-bias": (lambda rows: F.linear(some(80, rows, 2), some(9, 2), some(9)), 1, 4),
    "linear-ignores-weight-strides": (
        lambda turn: F.linear(some(2, 3), turned(some(4, 3), turn)),
        True,
        False,
    ),
    "linear-of-expanded-input": (lambda rows: F.linear(some(rows, 3).expand(2, 3), some(4, 3)), 1, 2),
    "linear-batch-wraps": (lambda count: F.linear(some(count, 2, 2), some(2, 2), some(2)), 65_537, 65_536),
    "linear-of-long-transposed-input": (
        lambda count: F.linear(torch.zeros(1, count, 256).transpose(0, 1), some(1, 256)),
        *(32_769, 32_768),
    ),
    "product-of-expanded-operand": (lambda rows: some(rows, 3).expand(20, 3) @ some(3, 4), 1, 20),
    "wide-product-of-many-rows": (lambda rows: (some(rows, 1) @ some(1, 32_769))[-1].clone(), 1025, 1024),
    "huge-batched-product": (lambda turn: some(5, 128, 2) @ turned(some(5, 2, 128), turn), True, False),
    "triangular-solve-ignores-strides": (
        lambda turn: torch.linalg.solve_triangular(turned(some(3, 3), turn), some(3, 2), upper=True),
        *(True, False),
    ),
    "strided-random-fill-unwritten": (
        lambda turn: turned(torch.zeros(2, 3), turn).normal_() != 0,
        True,
        False,
    ),
    "random-repeats-past-four-dimensions": (lambda rank: torch.equal(*torch.randn([2] * rank)), 5, 4),
    "multinomial-ignores-strides": (
        lambda turn: turned(torch.eye(3).roll(1, 0), turn).multinomial(1),
        *(True, False),
    ),
    "exponential-gives-zero": (has_zeros, 24, 1),
    "download-to-float64-unwritten": (
        lambda dtype: torch.zeros(4, dtype=dtype, device="cpu").copy_(some(4)),
        *(float64, float32),
    ),
    "gapped-download-copies-gaps": (
        lambda step: torch.zeros(4 * step, device="cpu")[::step].copy_(some(8)[::2]),
        *(2, 1),
    ),
    "converting-download-offset": (lambda at: some(8, dtype=float16)[at:].to("cpu", float32), 2, 0),
    "converting-download-overwrites-source": (source_after_download, bfloat16, float32),
    "long-convolution-refused": (lambda size: F.conv1d(some(1, 1, size), some(1, 1, 1)), 65_537, 65_536),
    "many-channels-wrap": (lambda count: F.conv1d(some(1, 1, 2), some(count, 1, 1)), 65_537, 65_536),
    "conv2d-ignores-weight-strides": (
        lambda depth: gradients(lambda x: F.conv2d(x, some(2, 2, depth, 3, 3)[:, :, 0]), some(1, 2, 4, 4)),
        *(3, 1),
    ),
    "conv2d-of-channel-slice": (
        lambda count: F.conv2d(some(1, count, 3, 3).contiguous(memory_format=LAST)[:, :2], some(1, 2, 1, 1)),
        *(4, 2),
    ),
    "conv2d-with-long-kernel": (lambda side: F.conv2d(some(2, 1, 256, 2), some(2, 1, side, 1)), 256, 255),
    **{
        f"conv3d-of-{name}-input": (
            lambda form: F.conv3d(some(1, 4, 4, 4, 4).contiguous(memory_format=form), some(4, 4, 3, 3, 3)),
            *forms,
        )
        for name, forms in {"contiguous": (PLAIN, LAST_3D), "channels-last": (LAST_3D, PLAIN)}.items()
    },
    "pooling-of-channel-slice": (pooled_slice, 1, 0),
    "uneven-adaptive-max-pool": (lambda side: F.adaptive_max_pool2d(some(2, side, side), 3), 5, 6),
    "grid-sample-of-channels-last": (
        lambda form: F.grid_sample(
            some(1, 3, 4, 4).contiguous(memory_format=form), some(1, 2, 2, 2), align_corners=True
        ),
        *(LAST, PLAIN),
    ),
    "linear-resize-of-one-point": (
        lambda length: F.interpolate(some(1, 1, length), 3, mode="linear", align_corners=True),
        *(1, 2),
    ),
    "nearest-exact-picks-neighbour": (
        lambda to: F.interpolate(some(1, 1, 20), to, mode="nearest-exact"),
        11,
        10,
    ),
    "layer-norm-misreads-float32-weights": (
        lambda dtype: F.layer_norm(some(2, 8, dtype=bfloat16), [8], some(8, dtype=dtype)),
        *(float32, bfloat16),
    ),
    "layer-norm-ignores-bias-strides": (
        lambda step: F.layer_norm(some(2, 4), [4], some(4), some(4 * step)[::step]),
        *(2, 1),
    ),
    "layer-norm-drops-small-variance": (
        lambda size: F.layer_norm(torch.tensor([-size, size]), [2], eps=1e-12),
        *(9.9e-4, 1.1e-3),
    ),
    "layer-norm-of-frozen-input": (norm_weight_gradient, False, True),
    "batch-norm-backward-ignores-strides": (
        lambda form: gradients(
            lambda x: F.batch_norm(x, None, None, training=True),
            some(2, 3, 4, 4).contiguous(memory_format=form),
        ),
        *(LAST, PLAIN),
    ),
    "lookup-in-huge-table": (
        lambda row: F.embedding(torch.tensor([row]), some(2**12 + 1, 8)),
        2**12,
        2**12 - 1,
    ),
    "huge-concatenation": (lambda rows: torch.cat([some(rows, 64)] * 2, 1), 257, 256),
    "scatter-add-at-offset-unwritten": (
        lambda row: torch.zeros(2, 4)[row].scatter_add_(0, torch.tensor([3]), torch.ones(1)),
        *(1, 0),
    ),
    "permuted-index-add-unwritten": (
        lambda turn: turned(some(2, 3), turn).index_add_(0, torch.tensor([1]), torch.ones(1, 3)),
        *(True, False),
    ),
    "strided-masked-fill-unwritten": (
        lambda turn: turned(some(2, 3), turn).masked_fill_(torch.arange(3) > 0, 5),
        *(True, False),
    ),
    "masked-scatter-changes-operand": (source_after_scatter, (2, 3), (4,)),
    "extreme-of-int64-is-zero": (lambda count: torch.arange(1, count + 1).amin(), 100, 1024),
    "large-sum-now-and-then": (lambda size: times(100, torch.ones(1).expand(size).sum), 2**23, 2**22),
    "large-variance-now-and-then": (lambda size: times(60, some(size).var), 2**21, 2**10),
    "scan-along-outer-dimension": (lambda dim: some(2, 2, 2, 2, 2).cumsum(dim), 0, 1),
    "long-strided-sort": (lambda length: some(3, length).argsort(0), 65, 64),
    "sort-misplaces-extremes": (lambda length: (torch.arange(length) == 1).sort(stable=True), 5, 4),
    "unique-of-large-integers": (
        lambda least: (torch.arange(4) + least).unique(return_inverse=True),
        2**25,
        2**23,
    ),
    "huge-tensor-aborts": (lambda size: torch.ones(size) + 1, 2**14 + 1, 2**14),
    "threads-race": (casts_in_threads, 4, 1),
}

ROCM = {
    "wide-heads-unwritten": (lambda width: attend(*heads(width=width, dtype=bfloat16)), 512, 256),
    "heads-of-384-leave-strips": (lambda width: attend(*heads(width=width, dtype=bfloat16)), 384, 512),
    "attention-misreads-mask": (
        lambda dtype: attend(*heads(dtype=dtype), padding(dtype=dtype)),
        *(float16, float32),
    ),
    "large-scores-overflow": (
        lambda size: attend(*[torch.full((1, 1, 1, 64), size).bfloat16()] * 3),
        133_120,
        8,
    ),
    "attention-ignores-value-strides": (
        lambda lay_out: attend(*heads(dtype=bfloat16)[:2], lay_out(heads(dtype=bfloat16)[2])),
        *(by_token, torch.clone),
    ),
    "causal-attention-does-not-launch": (
        lambda is_causal: attend(*heads(12, dtype=bfloat16), is_causal=is_causal),
        *(True, False),
    ),
    "attention-mask-of-other-dtype": (
        lambda dtype: attend(*heads(dtype=float16), padding(dtype=dtype)),
        *(float32, float16),
    ),
    "causal-log-sum-is-nan": (
        lambda width: gradients(lambda *parts: attend(*parts, is_causal=True), *heads(12, width=width)),
        *(80, 64),
    ),
    "norm-backward-loses-features": (
        lambda width: gradients(lambda x, w: F.rms_norm(x, [width], w), some(4, width), some(width)),
        *(64, 32),
    ),
    "group-norm-backward-of-large-batch": (
        lambda count: gradients(
            lambda x, w, b: F.group_norm(x, 2, w, b), some(count, 4, 3), some(4), some(4)
        ),
        *(129, 128),
    ),
    "layer-norm-of-many-rows": (lambda width: F.layer_norm(some(130, width), [width]), 3, 4),
    "layer-norm-backward-overruns-scratch": (
        lambda rows: norm_gradients(rows, 2, 2, over=(2, 2)),
        65_537,
        65_536,
    ),
    "narrow-bfloat16-product": (
        lambda rank: some(8, rank, dtype=bfloat16).T @ some(8, 64, dtype=bfloat16),
        *(16, 64),
    ),
    "rows-past-grid-unwritten": (lambda rows: F.linear(some(rows, 2), some(2, 2)), 2**19 + 1, 2**19),
    "grouped-product-has-no-kernel": (
        lambda shape: torch._grouped_mm(
            some(16, 16, dtype=bfloat16), some(*shape, 16, 16, dtype=bfloat16), torch.tensor([8, 16]).int()
        ),
        *((2,), ()),
    ),
    "float32-product-of-256": (lambda side: some(side, side) @ some(side, side), 256, 255),
    "batch-norm-does-not-compile": without_miopen(lambda: F.instance_norm(some(2, 3, 4))),
    "half-conv1d-crashes": without_miopen(lambda: F.conv1d(some(1, 2, 4).half(), some(2, 2, 3).half())),
    "convolutions-give-garbage": without_miopen(lambda: F.conv2d(some(1, 2, 4, 4), some(2, 2, 3, 3))),
    "ctc-loss-crashes": without_miopen(
        lambda: F.ctc_loss(some(4, 1, 3).log_softmax(-1), torch.tensor([[1, 2]]), [4], [2])
    ),
    "depthwise-conv-with-expandable-segments": (depthwise_gradients, "expandable_segments:True", ""),
    "half-topk-varies": (repeats_of_top, bfloat16, float32),
    "integer-topk-picks-padding": (lambda length: (-1 - torch.arange(length)).topk(2), 10, 257),
    "softmax-sums-to-half": (lambda length: (9 * some(length)).softmax(0), 1000, 999),
    "huge-nearest-resize": (
        lambda form: F.interpolate(some(1, 4, 2, 2).contiguous(memory_format=form), 128),
        *(LAST, PLAIN),
    ),
}
