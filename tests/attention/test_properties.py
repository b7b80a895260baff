"""Random calls, from fixed seeds, against attention written out in float64."""

import random
from itertools import accumulate

import pytest
import torch
from plain_attention import assert_within_rule, plain_attention

from hf_anydevice import attention

CALLS_PER_SEED = 20
KERNELS = ["tiled", "native"]
pytestmark = pytest.mark.filterwarnings("error:the native kernel")


class Case:
    """Heads, dtype and options, as every function takes them."""

    def __init__(self, seed, kernel, device, set_tile_bytes):
        self.pick = pick = random.Random(seed)
        torch.manual_seed(pick.getrandbits(32))
        self.kernel, self.device = kernel, device
        wide = [torch.float64] * (device.type == "cpu")
        self.dtype = pick.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16, *wide])
        self.batch, self.key_heads = pick.randint(1, 4), pick.randint(1, 3)
        self.heads = self.key_heads * pick.choice([1, 1, 2, 3])
        self.head_dim = pick.choice([2, 8, 18, 32])
        self.value_dim = pick.choice([self.head_dim] * 3 + [5])
        set_tile_bytes(pick.choice([2**10, 2**12, 2**15, 2**20]))
        reaches = [-1, -1, 0, 1, 7, 20, 200]
        self.options = {
            "causal": pick.random() < 0.5,
            "softmax_scale": pick.choice([None, None, 0.1, 1.5]),
            "window_size": pick.choice([(-1, -1), (pick.choice(reaches), pick.choice(reaches))]),
        }
        self.slopes = self.sinks = None
        if kernel == "tiled":  # torch's attention has none of these
            self.options["softcap"] = pick.choice([0.0, 0.0, 1.0, 30.0])
            shape = pick.choice([None, None, (self.heads,), (self.batch, self.heads)])
            self.slopes = None if shape is None else torch.rand(shape) * 0.3
            self.sinks = self.random(self.heads) * 2 if pick.random() < 0.3 else None

    def length(self):
        return self.pick.choice([0, 1, 2, *[self.pick.randint(3, 70)] * 9])

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def sequence(self, query_count, key_count):
        return (
            self.random(query_count, self.heads, self.head_dim),
            self.random(key_count, self.key_heads, self.head_dim),
            self.random(key_count, self.key_heads, self.value_dim),
        )

    def on_device(self, tensor):
        return None if tensor is None else tensor.detach().to(self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def plain(self, sequences, sinks, dropout_p=0.0, kept=None):
        results = [
            plain_attention(
                *sequence, **self.options, s_aux=sinks, dropout_p=dropout_p, kept=kept and kept[index],
                alibi_slopes=None if self.slopes is None else self.slopes.expand(self.batch, -1)[index],
            )
            for index, sequence in enumerate(sequences)
        ]  # fmt: skip
        return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def cases(seed, kernel, device, set_tile_bytes):
    for call in range(CALLS_PER_SEED):
        with attention.force_kernel(kernel):
            yield Case(f"{seed} {call}", kernel, device, set_tile_bytes)


def call_dense(case, q, k, v, query_counts, key_counts, **options):
    q = q.unflatten(0, (case.batch, query_counts[0]))
    k, v = (part.unflatten(0, (case.batch, key_counts[0])) for part in (k, v))
    if "s_aux" in options or k.shape != v.shape:
        result = attention.flash_attn_func(q, k, v, **options)
    elif q.shape == k.shape:
        result = attention.flash_attn_qkvpacked_func(torch.stack((q, k, v), 2), **options)
    else:
        result = attention.flash_attn_kvpacked_func(q, torch.stack((k, v), 2), **options)
    if isinstance(result, tuple):
        return result[0].flatten(0, 1), result[1].transpose(0, 1).flatten(1), result[2]
    return result.flatten(0, 1)


def call_varlen(case, q, k, v, query_counts, key_counts, **options):
    bounds = [case.integers([0, *accumulate(counts)]) for counts in (query_counts, key_counts)]
    sizes = (*bounds, max(query_counts), max(key_counts))
    if "s_aux" in options or k.shape != v.shape:
        return attention.flash_attn_varlen_func(q, k, v, *sizes, **options)
    if q.shape == k.shape and query_counts == key_counts:
        return attention.flash_attn_varlen_qkvpacked_func(torch.stack((q, k, v), 1), *sizes[::2], **options)
    return attention.flash_attn_varlen_kvpacked_func(q, torch.stack((k, v), 1), *sizes, **options)


def check_training_call(case, call, query_counts, key_counts):
    inputs = [torch.cat(parts) for parts in zip(*map(case.sequence, query_counts, key_counts), strict=True)]
    inputs += [] if case.sinks is None else [case.sinks]
    upstream = case.random(sum(query_counts), case.heads, case.value_dim)
    leaves = [case.on_device(tensor).requires_grad_() for tensor in inputs]
    options = {**case.options, "alibi_slopes": case.on_device(case.slopes)}
    options |= {"s_aux": leaves[3]} if case.sinks is not None else {}

    dropout_p, kept, lse = 0.0, None, None
    if case.kernel == "tiled":
        dropout_p = case.pick.choice([0.0, 0.0, 0.17, 0.6]) if sum(query_counts) else 0.0
        out, lse, signed = call(
            case,
            *leaves[:3],
            query_counts,
            key_counts,
            **options,
            dropout_p=dropout_p,
            return_attn_probs=True,
        )
        if dropout_p:
            sizes = zip(signed.cpu(), query_counts, key_counts, strict=True)
            kept = [~weights[:, :rows, :columns].signbit() for weights, rows, columns in sizes]
    else:
        out = call(case, *leaves[:3], query_counts, key_counts, **options)
    got = [out, *torch.autograd.grad(out, leaves, case.on_device(upstream))]

    def written_out(dtype):
        q, k, v, *sinks = leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        sequences = zip(q.split(query_counts), k.split(key_counts), v.split(key_counts), strict=True)
        out, lse = case.plain(sequences, sinks[0] if sinks else None, dropout_p, kept)
        return [out, *torch.autograd.grad(out, leaves, upstream.to(dtype))], lse

    (exact, exact_lse), (baseline, _) = written_out(torch.float64), written_out(case.dtype)
    names = ["output", "dq", "dk", "dv", "dsinks"]
    for name, *results in zip(names, got, exact, baseline, strict=False):
        what = f"{name} of {query_counts} x {key_counts}, {case.dtype}, {case.options}, dropout {dropout_p}"
        assert_within_rule(*(result.detach() for result in results), 2 if name == "output" else 3, what)
    if lse is not None:
        torch.testing.assert_close(lse.cpu().double(), exact_lse.detach(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kernel", KERNELS)
def test_equal_lengths(kernel, seed, device, set_tile_bytes):
    for case in cases(f"dense {seed}", kernel, device, set_tile_bytes):
        queries = case.length()
        keys = case.pick.choice([queries, case.length()])
        check_training_call(case, call_dense, [queries] * case.batch, [keys] * case.batch)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kernel", KERNELS)
def test_packed_sequences(kernel, seed, device, set_tile_bytes):
    for case in cases(f"varlen {seed}", kernel, device, set_tile_bytes):
        queries, keys = ([case.length() for _ in range(case.batch)] for _ in "qk")
        check_training_call(case, call_varlen, queries, case.pick.choice([queries, keys]))


def turned(x, cos, sin, positions, interleaved):
    """Rotary embedding, as a product of complex numbers."""
    count = cos.shape[1]
    first, second = (slice(0, 2 * count, 2), slice(1, 2 * count, 2))
    if not interleaved:
        first, second = slice(count), slice(count, 2 * count)
    result = x.double().clone()
    pairs = torch.complex(result[..., first], result[..., second])
    pairs = pairs * torch.complex(cos.double(), sin.double())[positions, None]
    result[..., first], result[..., second] = pairs.real, pairs.imag
    return result


class Cache:
    """Rows or pages, with NaN wherever no token lies."""

    def __init__(self, case, capacity):
        self.page_size = case.pick.choice([capacity, capacity, 16, 5])
        self.is_paged = self.page_size != capacity
        per_sequence = -(-capacity // self.page_size)
        count = case.batch * per_sequence + 2
        is_shuffled = self.is_paged or case.pick.random() < 0.5
        order = torch.randperm(count) if is_shuffled else torch.arange(count)
        self.table = order[:-2].view(case.batch, -1)
        self.k, self.v = (
            torch.full((count, self.page_size, case.key_heads, size), torch.nan, dtype=case.dtype)
            for size in (case.head_dim, case.value_dim)
        )
        table = case.integers(self.table.tolist())
        self.options = {"cache_batch_idx": table[:, 0]} if is_shuffled else {}
        self.options = {"block_table": table} if self.is_paged else self.options

    def cells(self, sequence, start, stop):
        places = torch.arange(start, stop)
        return self.table[sequence, places // self.page_size], places % self.page_size


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kernel", KERNELS)
def test_kv_cache(kernel, seed, device, set_tile_bytes):
    for case in cases(f"cache {seed}", kernel, device, set_tile_bytes):
        pick, cache = case.pick, Cache(case, 80)
        query_count = pick.choice([1, 1, 3, 9])
        new_count = pick.choice([0, query_count, query_count, 2])
        stops = pick.choice([[case.length()] * case.batch, [case.length() for _ in range(case.batch)]])
        has_pads = not cache.is_paged and pick.random() < 0.3
        starts = [pick.randint(0, stop) if has_pads else 0 for stop in stops]
        for index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            _, cache.k[cache.cells(index, start, stop)], cache.v[cache.cells(index, start, stop)] = (
                case.sequence(0, stop - start)
            )
        q, k, v = map(torch.stack, zip(*(case.sequence(query_count, new_count) for _ in stops), strict=True))

        options = {**case.options, **cache.options}
        options |= {"alibi_slopes": case.on_device(case.slopes), "s_aux": case.on_device(case.sinks)}
        options["cache_seqlens"] = stops[0] if len(set(stops)) == 1 else case.integers(stops)
        options |= {"cache_leftpad": case.integers(starts)} if has_pads else {}
        options |= {"k": case.on_device(k), "v": case.on_device(v)} if new_count else {}
        exact_q, exact_k = q.double(), k.double()
        if new_count and pick.random() < 0.5:
            angles = torch.rand(90, pick.randint(1, case.head_dim // 2)) * 6.28
            tables, interleaved = (
                (angles.cos().to(case.dtype), angles.sin().to(case.dtype)),
                pick.random() < 0.5,
            )
            options |= dict(zip(("rotary_cos", "rotary_sin"), map(case.on_device, tables), strict=True))
            options["rotary_interleaved"] = interleaved
            queries_advance = case.options["causal"] or case.options["window_size"] != (-1, -1)
            firsts = torch.tensor(stops)[:, None]
            exact_q = turned(q, *tables, firsts + torch.arange(query_count) * queries_advance, interleaved)
            exact_k = turned(k, *tables, firsts + torch.arange(new_count), interleaved)

        k_cache, v_cache = case.on_device(cache.k.clone()), case.on_device(cache.v.clone())
        out = attention.flash_attn_with_kvcache(case.on_device(q), k_cache, v_cache, **options)

        exact_keys, sequences = cache.k.double(), []
        for index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            written, whole = (
                cache.cells(index, stop, stop + new_count),
                cache.cells(index, start, stop + new_count),
            )
            exact_keys[written], cache.v[written] = exact_k[index], v[index]
            sequences.append((exact_q[index], exact_keys[whole], cache.v[whole]))
        torch.testing.assert_close(k_cache.cpu(), exact_keys.to(case.dtype), equal_nan=True)
        torch.testing.assert_close(v_cache.cpu(), cache.v, atol=0, rtol=0, equal_nan=True)
        exact, baseline = (
            case.plain(
                [[part.to(dtype) for part in sequence] for sequence in sequences],
                None if case.sinks is None else case.sinks.to(dtype),
            )[0]
            for dtype in (torch.float64, case.dtype)
        )
        assert_within_rule(out.flatten(0, 1), exact, baseline, 3, f"{stops}, {case.dtype}, {list(options)}")


@pytest.mark.parametrize("kernel", KERNELS)
def test_packed_queries_against_pages(kernel, device, set_tile_bytes):
    for case in cases("pages", kernel, device, set_tile_bytes):
        cache = Cache(case, 80)
        queries, keys = ([case.length() for _ in range(case.batch)] for _ in "qk")
        sequences = list(map(case.sequence, queries, keys))
        for index, (_, k, v) in enumerate(sequences):
            cache.k[cache.cells(index, 0, len(k))], cache.v[cache.cells(index, 0, len(k))] = k, v
        q = torch.cat([sequence[0] for sequence in sequences])
        out = call_varlen(
            case, *map(case.on_device, (q, cache.k, cache.v)), queries, keys,
            **case.options, alibi_slopes=case.on_device(case.slopes), s_aux=None,
            block_table=case.integers(cache.table.tolist()),
        )  # fmt: skip
        exact = case.plain([[part.double() for part in sequence] for sequence in sequences], None)[0]
        assert_within_rule(out, exact, case.plain(sequences, None)[0], 2, f"{queries} x {keys}, {case.dtype}")
