// The types that Metal's `linear` and convolutions refuse. Checking them in Python would slow every call.
#pragma once

#include <ATen/ops/linear_native.h>

#include "kernels.h"
#include "registration.h"

namespace simulator {

// Takes the place of torch's formula, on every device.
inline Tensor linear(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias) {
  TORCH_CHECK(!input.is_mps() || !c10::isIntegralType(input.scalar_type(), /*includeBool=*/true),
              "MPS device does not support linear for non-float inputs");
  return at::native::linear(input, weight, bias);
}

class MetalConvolution final : public c10::OperatorKernel {
 public:
  explicit MetalConvolution(const c10::FunctionSchema& schema) : kernel_(schema, "", false) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const IValue* arguments = &(*stack)[stack->size() - op.schema().arguments().size()];
    const Tensor& input = arguments[0].toTensor();
    const bool is_transposed_3d = arguments[6].toBool() && input.dim() == 5;
    TORCH_CHECK(!c10::isIntegralType(input.scalar_type(), /*includeBool=*/true),
                "Convolution is supported only for Floating types");
    TORCH_CHECK(!is_transposed_3d || (input.scalar_type() != at::kHalf && input.scalar_type() != at::kBFloat16),
                "ConvTranspose 3D with BF16 or FP16 types is not supported on MPS");
    kernel_(op, keys, stack);
  }

 private:
  HostKernel kernel_;
};

inline void refuse_metals_types(bool has_convolution) {
  register_kernel("aten::linear", torch::CppFunction(TORCH_FN(linear)), c10::DispatchKey::CompositeImplicitAutograd);
  if (!has_convolution) return;
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
  register_kernel("aten::convolution",
                  torch::CppFunction::makeFromBoxedFunctor(std::make_unique<MetalConvolution>(handle.schema())));
}

}  // namespace simulator
