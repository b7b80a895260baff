"""The ways to run a call that we take. All but `own` return (B, H, L, Dv), as torch does."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...ops.autocast import autocast
from .._dispatch import attend, attend_under_mask
from .._packed import attend_packed
from .._problem import Options
from .call import Call
from .masks import DescribedMask, as_tensor


def own(call: Call, only_tiled: bool = False) -> Tensor:
    """The kernels of `hf_anydevice.attention`, giving (B, L, H, Dv) as transformers wants it."""
    q, k, v = (autocast(part).transpose(1, 2).expand(len(call.query), -1, -1, -1) for part in call[:3])
    scale, mask = q.shape[3] ** -0.5 if call.scale is None else call.scale, call.attn_mask
    options = Options(
        scale, softcap=call.softcap, dropout_p=call.dropout_p, sinks=call.sinks, deterministic=only_tiled
    )
    if isinstance(mask, DescribedMask) and not mask.pattern.was_read:
        options = options._replace(left=mask.pattern.left, right=mask.pattern.right)
        real_keys, lengths = mask.pattern.real_keys, mask.pattern.lengths
        if lengths is None:
            return attend(q, k, v, options, None if real_keys is None else real_keys.to(q.device)).out
        q, k, v = (part.flatten(0, 1) for part in (q, k, v))
        return attend_packed(q, k, v, lengths, lengths, None, options).out.unflatten(0, (len(call.query), -1))
    if mask is not None:
        return attend_under_mask(q, k, v, autocast(as_tensor(mask)), options)
    if call.is_causal:  # torch aligns it top left, and these kernels bottom right
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        options = options._replace(right=q.shape[1] - k.shape[1])
    return attend(q, k, v, options).out


def fastest(call: Call, only_tiled: bool = False) -> Tensor:
    """The math kernel keeps neither its result nor its queries and keys, so a caller may write to them."""
    if call.needs_grad():
        call = call._replace(query=call.query.clone(), key=call.key.clone())
    return own(call, only_tiled).transpose(1, 2).clone(memory_format=torch.contiguous_format)


tiled = functools.partial(fastest, only_tiled=True)


def folded(call: Call) -> Tensor:
    """For a call that is not in four dimensions. In four the device may fuse it, but only to first order."""
    rank, four = max(part.ndim for part in call[:3]), call.in_four_dimensions()
    assert four is not None
    batch = torch.broadcast_shapes(*(part.shape[:-3] for part in call[:3]))
    out = fastest(four, only_tiled=call.needs_grad() or call.dropout_p > 0 or forward_ad._current_level >= 0)
    return out.view((*batch, *out.shape[1:])[-rank:])
