"""What stands in for kernels that no simulated device has, against torch's own results on the CPU."""

import pytest
import torch
from torch.nn import functional

from hf_anydevice.diagnose.verifier import _draws
from hf_anydevice.diagnose.verifier._references import reference_for
from hf_anydevice.ops import schemas

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def reference(operator, *arguments):
    given = schemas.by_name(operator.default, arguments, {})
    with torch.no_grad():
        return reference_for(operator.__name__, given).compute(given)


def upstream_and_gradients(result, inputs):
    upstream = torch.randn_like(result)
    return upstream, torch.autograd.grad(result, inputs, upstream)


def test_linear():
    parts = inputs, weight, _ = leaves((2, 3, 4), (5, 4), (5,))
    upstream, expected = upstream_and_gradients(functional.linear(*parts), parts)
    torch.testing.assert_close(
        reference(aten.linear_backward, inputs, upstream, weight, [True] * 3), expected
    )


def test_max_pool():
    [images] = leaves((2, 3, 7, 7))
    upstream, [expected] = upstream_and_gradients(functional.max_pool2d(images, 3), images)
    torch.testing.assert_close(reference(aten.max_pool2d_backward, upstream, images, [3, 3]), expected)


def test_batch_norm_whatever_the_device_saved():
    parts = images, weight, bias = leaves((4, 3, 5), (3,), (3,))
    result = functional.batch_norm(images, None, None, weight, bias, True)
    upstream, expected = upstream_and_gradients(result, parts)
    torch.testing.assert_close(reference(aten.miopen_batch_norm, *parts, None, None, True, 0.1, 1e-5), result)
    saved = None, None, torch.zeros(3), torch.zeros(3)
    backward = reference(aten.miopen_batch_norm_backward, images, upstream, weight, *saved, 1e-5)
    torch.testing.assert_close(backward, expected)


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm_backward"), reason="this torch has no such operator")
def test_rms_norm():
    parts = inputs, weight = leaves((2, 3, 8), (8,))
    result, scale = aten._fused_rms_norm(inputs, [8], weight, 1e-6)
    upstream, expected = upstream_and_gradients(result, parts)
    torch.testing.assert_close(reference(aten._fused_rms_norm, inputs, [8], weight, 1e-6), result)
    backward = reference(aten._fused_rms_norm_backward, upstream, inputs, [8], scale, weight, [True] * 2)
    torch.testing.assert_close(backward, expected)


def test_attention_with_grouped_heads():
    parts = query, key, value = leaves((1, 4, 130, 8), (1, 2, 130, 8), (1, 2, 130, 8))
    repeated = (part.repeat_interleave(2, 1) for part in (key, value))
    result = functional.scaled_dot_product_attention(query, *repeated, is_causal=True)
    upstream, expected = upstream_and_gradients(result, parts)
    torch.testing.assert_close(reference(aten._scaled_dot_product_flash_attention, *parts, 0.0, True), result)
    backward = reference(
        aten._scaled_dot_product_flash_attention_backward, upstream, *parts, *[None] * 7, True
    )
    torch.testing.assert_close(backward, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("normal_", (1, 0.01), (1.03, 0.01)),
        ("normal_", (0, 1), (0, 2)),
        ("uniform_", (-1, 1), (-1, 1.1)),
        ("exponential_", (1,), (2,)),
        ("bernoulli_.float", (0.9,), (0.8,)),
        ("random_.from", (2, 9), (2, 10)),
    ],
)
def test_a_law_tells_its_own_draws_from_others(name, right, wrong, dtype):
    operator, memory = schemas.operator(name), torch.empty(100_000, dtype=dtype)
    given = schemas.by_name(operator, (memory, *right), {})
    law = _draws.law_for(operator.overloadpacket.__name__, given)
    for count in (0, 1, 7, len(memory)):
        assert law([operator(memory[:count], *right)], given) == ""
    assert law([operator(memory, *wrong)], given)
