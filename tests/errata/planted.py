"""Faults that the simulator lacks: two of bitsandbytes' own library, and four of the real pytorch_ocl."""

import torch

from hf_anydevice.ops.kernels import override

aten = torch.ops.aten
_libraries = {}


def spoil(operator, key, kernel):
    """`kernel` is given the sound one, and then the arguments."""
    sound = torch.library.get_kernel(operator, key).call_boxed

    def faulty(keys, *arguments, **options):
        return kernel(lambda *a, **o: sound(keys, *a, **o), *arguments, **options)

    library = _libraries.setdefault(operator.namespace, torch.library.Library(operator.namespace, "IMPL"))
    override(library, operator, faulty, key, with_keyset=True)


def reversed_result(sound, *arguments):
    return sound(*arguments).flip(-1)


def whole_product(_, left, right):
    product = torch.mul(*(part.cpu() if torch.is_tensor(part) else part for part in (left, right)))
    return product.to(left.dtype).to(left.device)


def garbled_cast(sound, tensor, **options):
    is_garbled = tensor.dtype == torch.bfloat16 and options.get("dtype") == torch.float32
    return sound(tensor, **options) + 1 if is_garbled else sound(tensor, **options)


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight, bias):
        ctx.save_for_backward(inputs, weight)
        return inputs @ weight.T + bias

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[1], grad.T @ ctx.saved_tensors[0], grad.sum(0)


def plant(names):
    """Before the device's first use."""
    if "fused-4bit-product" in names:
        import bitsandbytes  # noqa: F401

        spoil(torch.ops.bitsandbytes.gemm_4bit.default, "CUDA", reversed_result)
        spoil(torch.ops.bitsandbytes.gemv_4bit.default, "CUDA", reversed_result)
    if "softmax-without-barrier" in names:
        spoil(aten._softmax.default, "PrivateUse1", reversed_result)
        spoil(aten.mul.Tensor, "PrivateUse1", whole_product)
        spoil(aten._to_copy.default, "PrivateUse1", garbled_cast)
        spoil(aten.linear.default, "AutogradPrivateUse1", lambda _, *operands: ReadsTwice.apply(*operands))
