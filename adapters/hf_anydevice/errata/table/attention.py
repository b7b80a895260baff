"""`scaled_dot_product_attention`. Most rows guard it above autograd, before torch chooses a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, inf

from ..._modes import has_values, runs_eagerly
from ...backends.base import gqa_option
from ...ops.slices import rows_within, slices
from .. import limits
from ..probing import agrees
from ..row import Erratum, Known, Mend, When
from ._common import HALVES, ROCM, TORCH, numbers, soil

_attention = torch.ops.aten.scaled_dot_product_attention.default
# Up to here Metal takes its kernels for decoding, and from so many keys the one with two passes.
_FEW_QUERIES, _MANY_KEYS = 8, 1024
_WIDEST_HEAD = 256
_SCORES_AT_ONCE = 2**26


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(part.requires_grad for part in self[:3])

    @property
    def is_half(self) -> bool:
        return self.query.dtype in HALVES

    @property
    def is_short(self) -> bool:
        return self.query.shape[-2] <= _FEW_QUERIES and not self.needs_grad

    def by(self, operator: Any) -> Any:
        return operator(*self[:6], scale=self.scale, **gqa_option(self.enable_gqa))

    def in_query_slices(self, attend: Callable[[_Call], Tensor], most_scores: int) -> Tensor:
        length, keys = self.query.shape[-2], self.key.shape[-2]
        step = rows_within(most_scores, math.prod(self.query.shape[:-2]) * keys)
        if length <= step:
            return attend(self)
        results = []
        for rows in slices(length, step):
            mask = self.mask
            if self.is_causal:
                mask = self.query.new_zeros(rows.stop - rows.start, keys)
                mask = mask.masked_fill(torch.ones_like(mask, dtype=torch.bool).triu(rows.start + 1), -inf)
            elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
                mask = mask[..., rows, :]
            results.append(attend(self._replace(query=self.query[..., rows, :], mask=mask, is_causal=False)))
        return torch.cat(results, -2)


def _mend(trigger: Callable[..., object], way_round: Callable[[Any, _Call], Tensor]) -> Mend:
    def attend(operator: Any, *arguments: Any, **options: Any) -> Tensor:
        return way_round(operator, _Call(*arguments, **options))

    return Mend("scaled_dot_product_attention", trigger, attend, above_autograd=True)


def _mends(trigger: Callable[[_Call], object], way_round: Callable[[Any, _Call], Tensor]) -> list[Mend]:
    def meets(*arguments: Any, **options: Any) -> object:
        call = _Call(*arguments, **options)
        return min(map(Tensor.dim, call[:3])) > 1 and trigger(call)

    return [_mend(meets, way_round)]


def _math(call: _Call) -> Tensor:
    if call.mask is not None and call.mask.dtype == torch.bool:
        bias = torch.zeros_like(call.mask, dtype=call.query.dtype).masked_fill(~call.mask, -inf)
        call = call._replace(mask=bias)
    return call.by(torch._scaled_dot_product_attention_math)[0]


def _by_math(_: Any, call: _Call) -> Tensor:
    """With dropout it is taken whole, so that it draws what torch draws when a gradient is needed."""
    return _math(call) if call.dropout_p else call.in_query_slices(_math, _SCORES_AT_ONCE)


def _with_tensors(call: _Call, change: Callable[[Tensor], Tensor]) -> _Call:
    return call._replace(query=change(call.query), key=change(call.key), value=change(call.value))


def _in_float32(operator: Any, call: _Call) -> Tensor:
    mask = call.mask.float() if call.mask is not None and call.mask.is_floating_point() else call.mask
    return _with_tensors(call, Tensor.float)._replace(mask=mask).by(operator).to(call.query.dtype)


def _on_contiguous(operator: Any, call: _Call) -> Tensor:
    return _with_tensors(call, Tensor.contiguous).by(operator)


def _with_blind_rows_opened(operator: Any, call: _Call) -> Tensor:
    is_boolean = call.mask.dtype == torch.bool
    blind = ~(call.mask if is_boolean else call.mask != -inf).any(-1, keepdim=True)
    opened = call.mask.masked_fill(blind, True if is_boolean else 0)
    return call._replace(mask=opened).by(operator).masked_fill(blind, 0)


def _with_whole_mask(operator: Any, call: _Call) -> Tensor:
    whole = call.mask.expand(*call.query.shape[:-1], call.key.shape[-2])
    return call._replace(mask=whole.contiguous()).by(operator)


def _again_if_not_finite(operator: Any, call: _Call) -> Tensor:
    """Only the values tell, and nearly all calls are sound. So it waits for the device, where it may."""
    if not (runs_eagerly() and has_values(call.query)) or torch.cuda.is_current_stream_capturing():
        return call.by(operator) if call.needs_grad else _by_math(operator, call)
    result = call.by(operator)
    return result if result.isfinite().all() else _by_math(operator, call)


def _drops_without_grad(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout_p: float = 0, *_: Any, **__: Any
) -> bool:
    """Nearly every call on a Mac is asked this, so it reads the arguments as they come."""
    return 0 < dropout_p <= 1 and not _Call(query, key, value).needs_grad


def _has_huge_scores(query: Tensor, key: Tensor, *_: Any, **__: Any) -> bool:
    return query.shape[:-1].numel() * key.shape[-2] > limits.UINT32


def _in_smaller_calls(operator: Any, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """This is Metal's kernel itself. torch drops its second result, the weights."""
    call = _Call(*arguments[:6], **options)
    result = call.in_query_slices(lambda part: part.by(operator)[0], limits.INT32)
    return result, result.new_empty(()).expand(*result.shape[:-1], call.key.shape[-2])


def _heads(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [numbers(device, *shape, dtype=dtype, seed=seed) for seed in range(3)]


def _probe_dropout(device: torch.device) -> bool:
    """Dropping every weight draws no random number."""
    return not _attention(*_heads(device, 1, 2, 4, 64), dropout_p=1.0).cpu().any()


def _probe_blind_rows(device: torch.device) -> bool:
    """Before torch 2.5 the CPU gives NaN too."""
    masks = (torch.zeros(1, 1, length, length, dtype=torch.bool).to(device) for length in (2, 32))
    return not any(
        _attention(*_heads(device, 1, 1, mask.shape[2], 64, dtype=dtype), mask).cpu().any()
        for mask in masks
        for dtype in (torch.float32, torch.float16)
    )


def _probe_causal(device: torch.device) -> Any:
    shapes = (1, 4, 8, 64), (1, 4, 64, 64)
    return [_attention(*_heads(device, *shape, dtype=torch.float16), is_causal=True) for shape in shapes]


def _probe_decoding(device: torch.device) -> Tensor:
    _, key, value = _heads(device, 1, 2, _MANY_KEYS, 64, dtype=torch.float16)
    return _attention(numbers(device, 1, 2, 1, 64, dtype=torch.float16), key, value)


def _probe_transposed(device: torch.device) -> Any:
    return [
        _attention(*(part.transpose(1, 2) for part in _heads(device, batch, 5, 3, 64))) for batch in (1, 4)
    ]


def _probe_mask(*shape: int, dtype: torch.dtype, mask_dtype: torch.dtype) -> Callable[[torch.device], Any]:
    """The second sample is padded on the left."""

    def probe(device: torch.device) -> bool:
        heads, mask = (
            _heads(device, *shape, dtype=dtype),
            torch.zeros(2, 1, shape[2], shape[2], dtype=mask_dtype),
        )
        mask[1, :, :, : shape[2] // 2] = -1e4
        expected = _attention(*(part.cpu().float() for part in (*heads, mask)))
        return agrees(_attention(*heads, mask.to(device)), expected.to(dtype))

    return probe


def _probe_wide(width: int) -> Callable[[torch.device], Tensor]:
    def probe(device: torch.device) -> Tensor:
        heads = _heads(device, 1, 1, 128, width, dtype=torch.float16)
        soil(device, heads[0].numel(), torch.float16)
        return _attention(*heads)

    return probe


def _probe_transposed_value(device: torch.device) -> Tensor:
    query, key, _ = _heads(device, 1, 16, 62, 128, dtype=torch.bfloat16)
    return _attention(query, key, numbers(device, 1, 62, 16, 128, dtype=torch.bfloat16).transpose(1, 2))


def _probe_large_scores(device: torch.device) -> bool:
    equal = torch.full((1, 1, 16, 16), 133_120.0, dtype=torch.bfloat16).to(device)
    return bool(_attention(equal, equal, equal).cpu().isfinite().all())


def _may_fuse() -> bool:
    switches = torch.backends.cuda
    return (
        switches.flash_sdp_enabled() and switches.mem_efficient_sdp_enabled() and switches.math_sdp_enabled()
    )


_MATH = "torch's math kernel runs instead."
# torch reads the variable that admits ROCm's fused kernels only once, when attention first runs.
_ON_ROCM: dict[str, Any] = {"when": When.FIRST_CALL, "can_probe": _may_fuse}

ERRATA = [
    Erratum(
        "attention-refuses-dropout",
        "mps",
        f"{TORCH}/blob/v2.13.0/aten/src/ATen/native/mps/operations/Attention.mm",
        fault="Attention refuses or ignores dropout when no gradient is needed, as in frozen layers or under "
        "reentrant checkpointing.",
        remedy=_MATH,
        known=Known(">=2.5,<2.16"),
        mends=[_mend(_drops_without_grad, _by_math)],
        probe=_probe_dropout,
        raises=True,
    ),
    Erratum(
        "masked-row-gives-nan",
        "mps",
        f"{TORCH}/issues/156707",
        fault="Attention gives NaN for a query whose keys are all masked, as in a left-padded batch.",
        remedy="The row is opened, and its result is set to zero.",
        known=Known("<2.13"),
        mends=_mends(lambda call: call.mask is not None, _with_blind_rows_opened),
        probe=_probe_blind_rows,
    ),
    Erratum(
        "causal-mask-leaks",
        "mps",
        f"{TORCH}/issues/195910",
        fault="Causal attention in half precision lets three of four queries see later tokens.",
        remedy=_MATH,
        known=Known("<2.13"),
        mends=_mends(lambda call: call.is_causal and call.is_half and not call.needs_grad, _by_math),
        probe=_probe_causal,
    ),
    Erratum(
        "decoding-overruns-scratch",
        "mps",
        f"{TORCH}/issues/174861",
        fault="Half-precision attention of up to 8 queries over 1,024 keys or more writes past its buffers.",
        remedy="It runs in float32.",
        known=Known(">=2.8,<2.11"),
        mends=_mends(
            lambda call: call.is_half and call.key.shape[-2] >= _MANY_KEYS and call.is_short, _in_float32
        ),
        probe=_probe_decoding,
        trusts_reports=True,
    ),
    Erratum(
        "short-attention-ignores-strides",
        "mps",
        f"{TORCH}/issues/163597",
        fault="Attention of up to 8 queries misreads heads that were made by transposing.",
        remedy="They are made contiguous first.",
        known=Known(">=2.8,<2.12"),
        mends=_mends(
            lambda call: call.is_short and not all(map(Tensor.is_contiguous, call[:3])), _on_contiguous
        ),
        probe=_probe_transposed,
    ),
    Erratum(
        "short-attention-misreads-mask",
        "mps",
        f"{TORCH}/pull/184180",
        fault="Attention of up to 8 queries reads the wrong part of a mask that the heads share.",
        remedy="Each head gets a copy of the mask.",
        known=Known("<2.13"),
        mends=_mends(
            lambda call: call.mask is not None and call.mask.dim() > 2 and call.is_short, _with_whole_mask
        ),
        probe=_probe_mask(2, 4, 8, 64, dtype=torch.float32, mask_dtype=torch.float32),
    ),
    Erratum(
        "attention-takes-query-width",
        "mps",
        f"{TORCH}/issues/176767",
        fault="Attention returns the wrong shape if the values' heads differ in size from the queries', as "
        "in DeepSeek.",
        remedy=_MATH,
        known=Known("<2.12"),
        mends=_mends(
            lambda call: call.value.shape[-1] != call.query.shape[-1] and not call.needs_grad, _by_math
        ),
        probe=lambda device: [
            _attention(*_heads(device, 1, 2, length, 64)[:2], numbers(device, 1, 2, length, 32))
            for length in (4, 16)
        ],
        raises=True,
    ),
    Erratum(
        "prefill-attention-scrambled",
        "mps",
        f"{TORCH}/pull/191794",
        fault="On some nightly builds, half-precision attention of more than 8 queries is scrambled.",
        remedy=_MATH,
        known=None,
        mends=_mends(lambda call: call.is_half and not (call.is_short or call.needs_grad), _by_math),
        probe=lambda device: _attention(*_heads(device, 1, 2, 64, 128, dtype=torch.float16)),
    ),
    Erratum(
        "huge-attention-scores",
        "mps",
        f"{TORCH}/issues/179352",
        fault="Attention is wrong if it has more than 2³² scores in all.",
        remedy="The queries are taken in pieces.",
        known=Known(),
        mends=[Mend("_scaled_dot_product_attention_math_for_mps", _has_huge_scores, _in_smaller_calls)],
    ),
    Erratum(
        "wide-heads-unwritten",
        "rocm",
        f"{TORCH}/issues/189849",
        fault="Fused attention leaves its result unwritten for heads wider than 256, as in most VAEs.",
        remedy=_MATH,
        known=Known(">=2.13,<2.15", chips=("gfx11",)),
        mends=_mends(lambda call: max(call.query.shape[-1], call.value.shape[-1]) > _WIDEST_HEAD, _by_math),
        probe=_probe_wide(512),
        raises=True,
        **_ON_ROCM,
    ),
    Erratum(
        "wide-heads-leave-strips",
        "rocm",
        f"{ROCM}/legacy-rocm-build/issues/6601",
        fault="Fused attention leaves strips of bad values for heads that are 384 wide, as in Qwen-Image's "
        "VAE.",
        remedy=_MATH,
        known=Known(">=2.11", ">=7.14,<7.15", ("gfx1201",)),
        mends=_mends(lambda call: _WIDEST_HEAD < call.query.shape[-1] <= 384, _by_math),
        probe=_probe_wide(384),
        trusts_reports=True,
        **_ON_ROCM,
    ),
    Erratum(
        "mask-of-another-dtype",
        "rocm",
        f"{TORCH}/issues/143242",
        fault="Fused attention gives NaN if the mask has another dtype than the queries.",
        remedy=_MATH,
        known=Known("<2.7"),
        mends=_mends(
            lambda call: call.mask is not None and call.mask.dtype not in (torch.bool, call.query.dtype),
            _by_math,
        ),
        probe=_probe_mask(2, 2, 16, 64, dtype=torch.float16, mask_dtype=torch.float32),
        **_ON_ROCM,
    ),
    Erratum(
        "attention-misreads-padding",
        "rocm",
        f"{TORCH}/issues/147460",
        fault="Fused attention is wrong under a mask, as for a left-padded batch.",
        remedy=_MATH,
        known=Known(">=2.6,<2.7", chips=("gfx90a",)),
        mends=_mends(lambda call: call.mask is not None, _by_math),
        probe=_probe_mask(2, 2, 16, 64, dtype=torch.float16, mask_dtype=torch.float16),
        **_ON_ROCM,
    ),
    Erratum(
        "attention-ignores-value-strides",
        "rocm",
        f"{ROCM}/pytorch/issues/3230",
        fault="Fused attention misreads transposed values beside contiguous queries and keys.",
        remedy="The values are made contiguous first.",
        known=Known(">=2.9,<2.10", chips=("gfx942",)),
        mends=_mends(
            lambda call: call.key.is_contiguous() and not call.value.is_contiguous(), _on_contiguous
        ),
        probe=_probe_transposed_value,
        **_ON_ROCM,
    ),
    Erratum(
        "causal-attention-does-not-launch",
        "rocm",
        f"{ROCM}/TheRock/issues/7407",
        fault="On some builds, fused causal attention fails to launch, and the next call raises.",
        remedy=_MATH,
        known=None,
        mends=_mends(lambda call: call.is_causal and call.is_half, _by_math),
        probe=lambda device: (
            _attention(*_heads(device, 1, 16, 8, 128, dtype=torch.bfloat16), is_causal=True) * 2
        ),
        raises=True,
        **_ON_ROCM,
    ),
    Erratum(
        "causal-gradient-is-nan",
        "rocm",
        f"{ROCM}/aotriton/issues/183",
        fault="Fused causal attention in float32 with heads of 80 gives NaN gradients in half of the calls.",
        remedy=_MATH,
        known=Known(chips=("gfx1150",)),
        mends=_mends(
            lambda call: (
                call.is_causal and call.query.shape[-1] == 80 and not call.is_half and call.needs_grad
            ),
            _by_math,
        ),
    ),
    Erratum(
        "large-scores-overflow",
        "rocm",
        f"{ROCM}/aotriton/issues/54",
        fault="Fused attention in half precision gives NaN for very large scores, as in SAM 2.1.",
        remedy="Each result is checked, which waits for the GPU, and one that is not finite is computed "
        "again.",
        known=Known(chips=("gfx942", "gfx1151")),
        mends=_mends(lambda call: call.is_half, _again_if_not_finite),
        probe=_probe_large_scores,
        **_ON_ROCM,
    ),
]
