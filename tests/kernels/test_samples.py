import pytest
import torch
from samples import VARIANTS, sample


@pytest.mark.parametrize("name", VARIANTS)
def test_plain_torch_agrees_with_each_formats_own_library(name):
    stack = sample(name, 37, 300, experts=2)
    for form, parts, values in (sample(name, 3, 70), stack.of_expert(1)):
        assert form.encoding() and 0.01 < values.abs().max() < 10
        torch.testing.assert_close(form.expand(parts, slice(0, form.rows)), values, rtol=1e-6, atol=1e-7)
