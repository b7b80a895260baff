"""Each error names the argument at fault."""

import pytest
import torch

from hf_anydevice import attention
from hf_anydevice.attention import bert_padding


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


GOOD = {
    "flash_attn_func": {"q": zeros(2, 5, 4, 8), "k": zeros(2, 7, 2, 8), "v": zeros(2, 7, 2, 8)},
    "flash_attn_qkvpacked_func": {"qkv": zeros(2, 5, 3, 4, 8)},
    "flash_attn_kvpacked_func": {"q": zeros(2, 5, 4, 8), "kv": zeros(2, 7, 2, 2, 8)},
    "flash_attn_varlen_func": {
        "q": zeros(5, 4, 8),
        "k": zeros(7, 2, 8),
        "v": zeros(7, 2, 8),
        "max_seqlen_q": 3,
        "max_seqlen_k": 4,
        "cu_seqlens_q": integers(0, 2, 5),
        "cu_seqlens_k": integers(0, 3, 7),
    },
    "flash_attn_varlen_qkvpacked_func": {
        "qkv": zeros(5, 3, 4, 8),
        "cu_seqlens": integers(0, 2, 5),
        "max_seqlen": 3,
    },
    "flash_attn_with_kvcache": {
        "q": zeros(2, 1, 4, 8),
        "k_cache": zeros(2, 6, 2, 8),
        "v_cache": zeros(2, 6, 2, 8),
        "k": torch.ones(2, 1, 2, 8),
        "v": torch.ones(2, 1, 2, 8),
        "cache_seqlens": integers(2, 5),
    },
}
BAD = {
    "flash_attn_func": [
        ("q", zeros(5, 4, 8)),
        ("q", [1.0]),
        ("q", zeros(2, 5, 4, 8, dtype=torch.int64)),
        ("q", zeros(2, 5, 3, 8)),
        ("k", zeros(2, 7, 2, 4)),
        ("k", zeros(2, 7, 2, 8, dtype=torch.float16)),
        ("k", zeros(2, 7, 2, 8, device="meta")),
        ("v", zeros(2, 6, 2, 8)),
        ("dropout_p", 1.0),
        ("dropout_p", -0.1),
        ("dropout_p", None),
        ("softmax_scale", float("nan")),
        ("softmax_scale", "auto"),
        ("softcap", -1.0),
        ("softcap", None),
        ("window_size", 4),
        ("window_size", (None, 0)),
        ("alibi_slopes", zeros(3)),
        ("alibi_slopes", [0.1] * 4),
        ("alibi_slopes", zeros(4, device="meta")),
        ("s_aux", zeros(2)),
    ],
    "flash_attn_qkvpacked_func": [("qkv", zeros(2, 5, 2, 4, 8)), ("qkv", zeros(2, 5, 4, 8))],
    "flash_attn_kvpacked_func": [("kv", zeros(2, 7, 2, 3, 8)), ("kv", zeros(3, 7, 2, 2, 8))],
    "flash_attn_varlen_func": [
        ("cu_seqlens_q", integers(1, 2, 5)),
        ("cu_seqlens_q", integers(0, 6, 5)),
        ("cu_seqlens_q", integers(0, 2, 4)),
        ("cu_seqlens_q", integers()),
        ("cu_seqlens_q", integers(0, 2, 5).float()),
        ("cu_seqlens_q", integers(0, 2, 5)[None]),
        ("cu_seqlens_q", [0, 2, 5]),
        ("cu_seqlens_k", integers(0, 1, 3, 7)),
        ("cu_seqlens_k", integers(0, 3, 9)),
        ("max_seqlen_q", 2),
        ("max_seqlen_k", None),
    ],
    "flash_attn_varlen_qkvpacked_func": [("cu_seqlens", integers(0, 2, 6)), ("max_seqlen", 1)],
    "flash_attn_with_kvcache": [
        ("cache_seqlens", None),
        ("cache_seqlens", 6),
        ("cache_seqlens", integers(2, -1)),
        ("cache_seqlens", integers(2)),
        ("cache_batch_idx", integers(0, 2)),
        ("cache_leftpad", integers(3, 0)),
        ("block_table", integers(0, 2)[:, None]),
        ("block_table", integers(0, 1)),
        ("rotary_cos", zeros(9, 4)),
        ("v", None),
        ("v_cache", zeros(2, 5, 2, 8)),
    ],
}


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [(function, *fault) for function, faults in BAD.items() for fault in faults],
)
def test_the_error_names_the_argument_and_nothing_is_written(function, name, value):
    def call(**changes):
        given = {key: part.clone() if torch.is_tensor(part) else part for key, part in GOOD[function].items()}
        try:
            getattr(attention, function)(**given | changes)
        except (TypeError, ValueError):
            assert not given.get("k_cache", zeros(1)).any()
            raise

    call()
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        call(**{name: value})


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="'tiled' or 'native'"), attention.force_kernel("triton"):
        pass


def test_forcing_native_says_when_it_cannot_be_had():
    with attention.force_kernel("native"), pytest.warns(UserWarning, match="softcap"):
        attention.flash_attn_func(**GOOD["flash_attn_func"], softcap=1.0)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("attention_mask", lambda: bert_padding.unpad_input(zeros(2, 3, 4), zeros(2, 4))),
        ("indices", lambda: bert_padding.pad_input(zeros(3, 4), integers(0, 1), 2, 2)),
        ("indices", lambda: bert_padding.index_first_axis(zeros(3, 4), zeros(2))),
        (
            "attention_mask_in_length",
            lambda: bert_padding.unpad_input_for_concatenated_sequences(zeros(1, 2, 4), integers(2, 1)[None]),
        ),
    ],
)
def test_padding_helpers_name_the_argument(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call()
