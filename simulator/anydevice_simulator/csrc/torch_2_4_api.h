// Part of hooks.h: torch 2.4 asks each kind of device for the same things under other names.
#pragma once

#include <ATen/core/GeneratorForPrivateuseone.h>

#include "registration.h"

namespace simulator {

struct RocmBase : CardHooks<at::CUDAHooksInterface> {
  void initCUDA() const override { machine.use(); }
  Device getDeviceFromPtr(void*) const override { return card(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  const at::Generator& getDefaultCUDAGenerator(DeviceIndex index) const override { return default_generator(index); }
};

struct MpsBase : CardHooks<at::MPSHooksInterface> {
  void initMPS() const override { machine.use(); }
  const at::Generator& getDefaultMPSGenerator() const override { return default_generator(0); }
};

struct PlugInBase : CardHooks<at::PrivateUse1HooksInterface> {
  void initPrivateUse1() const override { machine.use(); }
  Device getDeviceFromPtr(void*) const override { return card(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) override { return default_generator(index); }
};

inline bool is_pinned(const at::Tensor& tensor, std::optional<Device>) {
  return tensor.is_cpu() && PinnedAllocator::owns(tensor.storage().data());
}

inline at::Tensor pin(const at::Tensor& tensor, std::optional<Device>) {
  TORCH_CHECK(tensor.is_cpu(), "cannot pin '", tensor.toString(), "' only dense CPU tensors can be pinned");
  const at::Tensor pinned = at::detail::empty_strided_generic(
      tensor.sizes(), tensor.strides(), &pinned_allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.scalar_type());
  return pinned.copy_(tensor);
}

inline void register_services() {
  c10::SetAllocator(machine.type, &card_allocator, UINT8_MAX);
  const bool is_plug_in = machine.type == c10::kPrivateUse1;
  if (is_plug_in) at::_GeneratorRegister{new_generator};
  // Pinning is an operator here, and CUDA's unless a device is named. torch_mlu takes that default over.
  const c10::DispatchKey key = is_plug_in ? c10::DispatchKey::BackendSelect : machine.key;
  register_kernel("aten::is_pinned", torch::CppFunction(TORCH_FN(is_pinned)), key);
  register_kernel("aten::_pin_memory", torch::CppFunction(TORCH_FN(pin)), key);
}

}  // namespace simulator
