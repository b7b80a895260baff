// The hooks through which torch reaches a device of each kind.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generator.h"
#include "guard.h"
#include "memory.h"

namespace simulator {

template <class Interface>
struct CardHooks : Interface {
  bool hasPrimaryContext(DeviceIndex) const override { return machine.started; }
  DeviceIndex deviceCount() const override { return machine.cards; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  void setCurrentDevice(DeviceIndex index) const override { select_card(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return select_card(index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return select_card(index); }
};

}  // namespace simulator

// Each gives RocmBase, MpsBase, PlugInBase and register_services().
#if HAS_ACCELERATOR_API
#include "accelerator_api.h"
#else
#include "torch_2_4_api.h"
#endif

namespace simulator {

struct RocmHooks final : RocmBase {
  bool hasCUDA() const override { return machine.is_available(); }
  bool hasROCM() const override { return true; }
  int getNumGPUs() const override { return machine.cards; }
  DeviceIndex current_device() const override { return current_card; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
  void deviceSynchronize(DeviceIndex) const override { synchronize(); }
  std::string showConfig() const override { return "  - ROCm (simulated)\n"; }
};

struct MpsHooks final : MpsBase {
  bool hasMPS() const override { return machine.is_available(); }
  c10::Allocator* getMPSDeviceAllocator() const override { return &card_allocator; }
  void deviceSynchronize() const override { synchronize(); }
  void emptyCache() const override { empty_caches(); }
  size_t getCurrentAllocatedMemory() const override { return ledgers->allocated(); }
  size_t getDriverAllocatedMemory() const override { return ledgers->reserved(); }
  void setMemoryFraction(double fraction) const override {
    with_ledger(0, [&](Ledger& l) { l.fraction = fraction; });
  }
  void profilerStartTrace(const std::string&, bool) const override {}
  void profilerStopTrace() const override {}
};

struct PlugInHooks final : PlugInBase {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

struct BareHooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return machine.started; }
};

// `import torch` has already cached its CUDA and MPS hooks, and nothing can replace them.
// Ours hold no data, so they fit into the same object, whichever build made it.
template <class Replacement, class Placeholder>
void construct_over(const Placeholder& placeholder) {
  static_assert(sizeof(Replacement) == sizeof(Placeholder));
  ::new (const_cast<Placeholder*>(&placeholder)) Replacement();
}

// Leaves a CUDA build with the hooks of a CPU build, so that torch never reaches NVIDIA's driver.
inline void hide_cuda() {
  construct_over<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, nullptr);
}

inline void register_bare_interfaces() {
  c10::impl::DeviceGuardImplRegistrar(machine.type, new BareGuard);
  c10::SetAllocator(machine.type, &card_allocator, UINT8_MAX);
  at::RegisterPrivateUse1HooksInterface(new BareHooks);
}

inline void register_full_interfaces() {
  c10::impl::DeviceGuardImplRegistrar(machine.type, new CardGuard);
  register_services();
  switch (machine.type) {
    case c10::kMPS: return construct_over<MpsHooks>(at::detail::getMPSHooks());
    case c10::kCUDA: return construct_over<RocmHooks>(at::detail::getCUDAHooks());
    default: return at::RegisterPrivateUse1HooksInterface(new PlugInHooks);
  }
}

}  // namespace simulator
