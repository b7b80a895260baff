"""What is promised beside the numbers: signatures, cost, and the helpers."""

import inspect
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_anydevice import attention
from hf_anydevice.attention import bert_padding, flash_attn_func, force_kernel
from hf_anydevice.cuda_compat.packages import modules

TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "func": f"q k v {TAIL}",
        "qkvpacked_func": f"qkv {TAIL}",
        "kvpacked_func": f"q kv {TAIL}",
        "varlen_func": f"q k v {LENGTHS} {TAIL} block_table",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
        "varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
        "with_kvcache": """q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx
            cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes
            num_splits return_softmax_lse""",
    }.items(),
)
def test_positional_parameters_are_flash_attns(name, parameters):
    found = inspect.signature(getattr(attention, f"flash_attn_{name}")).parameters.values()
    assert [each.name for each in found if each.kind != each.KEYWORD_ONLY] == parameters.split()


class Ledger(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.largest, self.multiplications = Counter(), 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        name = operator.overloadpacket.__name__
        tensors = [part for part in tree_leaves(result) if torch.is_tensor(part)]
        to_host = name == "_to_copy" and result.is_cpu and not arguments[0].is_cpu
        self.calls["wait" if to_host or name in ("_local_scalar_dense", "nonzero") else name] += 1
        self.largest = max([self.largest, *(part.numel() for part in tensors)])
        if "bmm" in name:
            self.multiplications += result.numel() * arguments[-1].shape[1]
        return result


def ledger_of(device, length, kernel="tiled", **options):
    leaves = [torch.randn(1, length, 2, 8).to(device).requires_grad_() for _ in "qkv"]
    with force_kernel(kernel), Ledger() as ledger:
        flash_attn_func(*leaves, **options).sum().backward()
    return ledger


def test_the_tiled_kernel_builds_no_score_matrix_and_never_waits(device, set_tile_bytes):
    set_tile_bytes(2**14)
    ledger = ledger_of(device, 256, causal=True, dropout_p=0.1, softcap=5.0)
    assert ledger.calls["bmm"] > 20
    assert ledger.largest <= 256 * 256 / 4
    assert ledger.calls["wait"] == 0


def test_hidden_tiles_are_skipped(device, set_tile_bytes):
    set_tile_bytes(2**12)
    full, causal, window = (
        ledger_of(device, 128, window_size=window).multiplications for window in ((-1, -1), (-1, 0), (7, 0))
    )
    assert causal < 0.7 * full
    assert window < 0.35 * full


def test_the_fused_kernel_is_chosen_only_where_it_is_fused(device):
    leaves = [torch.randn(2, 512, 8, 64).to(device, torch.float16).requires_grad_() for _ in "qkv"]
    with Ledger() as stock:
        heads_first = [leaf.transpose(1, 2) for leaf in leaves]
        torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    with Ledger() as ledger:
        flash_attn_func(*leaves, causal=True)
    assert ("bmm" in ledger.calls) == ("bmm" in stock.calls)
    assert "_softmax" not in ledger.calls
    assert "_safe_softmax" not in ledger.calls


def test_a_neighbours_nan_stays_in_its_sequence(device):
    qkv = torch.randn(9, 3, 2, 8)
    qkv[:4] = torch.nan
    bounds = torch.tensor([0, 4, 7, 9], dtype=torch.int32)
    for causal in (False, True):
        out = attention.flash_attn_varlen_qkvpacked_func(qkv.to(device), bounds, 4, causal=causal)
        assert out[4:].isfinite().all()


def test_autocast_leaves_the_dtype_alone(device):
    q = torch.randn(1, 20, 2, 8).to(device)
    for kernel in ("tiled", "native"):
        with force_kernel(kernel), torch.autocast(device.type, torch.float16):
            cast = flash_attn_func(q, q, q)
        torch.testing.assert_close(cast.cpu(), flash_attn_func(q, q, q).cpu())


def test_padding_helpers_undo_each_other(device):
    states = torch.randn(3, 4, 2)
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]])
    tokens, indices, bounds, longest, used = bert_padding.unpad_input(
        *(part.to(device) for part in (states, mask, unused))
    )
    assert (bounds.tolist(), bounds.dtype, longest, used.tolist()) == (
        [0, 3, 3, 6],
        torch.int32,
        3,
        [2, 0, 3],
    )
    assert torch.equal(
        bert_padding.pad_input(tokens, indices, 3, 4).cpu(), states * (mask + unused)[..., None]
    )

    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    _, indices, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 8, 9, 10, 11], [0, 1, 3, 7], 4)


def test_the_substitute_turns_each_packed_sequence_from_its_own_offset():
    turn = modules("flash_attn")["flash_attn"].layers.rotary.apply_rotary_emb
    angles = torch.arange(9.0)[:, None]
    x = torch.tensor([1.0, 0.0]).expand(5, 1, 2)
    bounds, offsets = torch.tensor([0, 2, 5]), torch.tensor([4, 0])
    turned = turn(x, angles.cos(), angles.sin(), seqlen_offsets=offsets, cu_seqlens=bounds, max_seqlen=3)
    torch.testing.assert_close(turned[:, 0, 1], torch.tensor([4.0, 5, 0, 1, 2]).sin())
