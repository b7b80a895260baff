// The interfaces through which torch itself reaches a device: guard, streams, events and hooks.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/Resize.h>
#include <c10/core/DeviceGuard.h>

#include <chrono>

#include "generator.h"
#include "memory.h"
#include "queue.h"

namespace simulator {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Moment = std::chrono::steady_clock::time_point;

inline thread_local c10::StreamId current_streams[kMaxCards] = {};

inline DeviceIndex select_card(int64_t index) { return std::exchange(current_card, card_or_current(index)); }

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard on_its_card(storage.device());
  at::native::resize_bytes_cpu(storage.unsafeGetStorageImpl(), bytes);
}

struct BareGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return machine.type; }
  DeviceIndex deviceCount() const noexcept override { return machine.cards; }
  Device getDevice() const override { return card(); }
  Device exchangeDevice(Device device) const override { return {machine.type, select_card(device.index())}; }
  void setDevice(Device device) const override { select_card(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_card = device.index();
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, card(device.index())); }
  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, card(device.index()), current_streams[card_or_current(device.index())]);
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { synchronize(); }
};

struct CardGuard final : BareGuard {
  c10::DeviceCapability getDeviceCapability(Device) const override {
    c10::DeviceCapability capability;
    auto& dtypes = capability.capability_data.supported_scalar_types;
    dtypes.has_Double = dtypes.has_ComplexDouble = !machine.unallocatable.contains(at::kDouble);
    return capability;
  }

  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made{0};
    return Stream(Stream::UNSAFE, card(device.index()), machine.is_mps() ? 0 : ++made);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  void synchronizeDevice(DeviceIndex) const override { synchronize(); }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Moment*>(std::exchange(*event, new Moment(Moment::clock::now())));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Moment*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { synchronize(); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Moment*>(end) - *static_cast<Moment*>(start)).count();
  }
};

template <class Interface>
struct CommonHooks : Interface {
  void init() const override { machine.use(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return machine.cards > 0 && machine.runtime_error.empty(); }
  bool hasPrimaryContext(DeviceIndex) const override { return machine.started; }
  DeviceIndex deviceCount() const override { return machine.cards; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  void setCurrentDevice(DeviceIndex index) const override { select_card(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return select_card(index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return select_card(index); }
  Device getDeviceFromPtr(void*) const override { return card(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<CardGenerator>(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(card_or_current(index));
  }
};

struct RocmHooks final : CommonHooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return isAvailable(); }
  bool hasROCM() const override { return true; }
  int getNumGPUs() const override { return machine.cards; }
  DeviceIndex current_device() const override { return current_card; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
  void deviceSynchronize(DeviceIndex) const override { synchronize(); }
  std::string showConfig() const override { return "  - ROCm (simulated)\n"; }
};

struct MpsHooks final : CommonHooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return isAvailable(); }
  c10::Allocator* getMPSDeviceAllocator() const override { return &card_allocator; }
  void deviceSynchronize() const override { synchronize(); }
  void emptyCache() const override { card_allocator.emptyCache(); }
  size_t getCurrentAllocatedMemory() const override { return ledgers->allocated(); }
  size_t getDriverAllocatedMemory() const override { return ledgers->reserved(); }
  size_t getRecommendedMaxMemory() const override { return ledgers->capacity; }
  size_t getMaxBufferLength() const override { return ledgers->largest_buffer; }
  void setMemoryFraction(double fraction) const override {
    with_ledger(0, [&](Ledger& l) { l.fraction = fraction; });
  }
  void profilerStartTrace(const std::string&, bool) const override {}
  void profilerStopTrace() const override {}
};

struct PlugInHooks final : CommonHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

struct BareHooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return machine.started; }
};

// `import torch` has already cached its placeholder CUDA and MPS hooks, and nothing can replace
// them. Ours hold no data, so they fit into the same object. This is why torch's version is checked.
template <class Replacement, class Placeholder>
void construct_over(const Placeholder& placeholder) {
  static_assert(sizeof(Replacement) == sizeof(Placeholder));
  ::new (const_cast<Placeholder*>(&placeholder)) Replacement();
}

inline void register_bare_interfaces() {
  c10::impl::registerDeviceGuard(machine.type, new BareGuard);
  c10::SetAllocator(machine.type, new BareAllocator, UINT8_MAX);
  at::RegisterPrivateUse1HooksInterface(new BareHooks);
}

inline void register_full_interfaces() {
  c10::SetAllocator(machine.type, &card_allocator, UINT8_MAX);
  at::setHostAllocator(machine.type, &pinned_allocator, UINT8_MAX);
  c10::impl::registerDeviceGuard(machine.type, new CardGuard);
  switch (machine.type) {
    case c10::kMPS: return construct_over<MpsHooks>(at::detail::getMPSHooks());
    case c10::kCUDA: return construct_over<RocmHooks>(at::detail::getCUDAHooks());
    default: return at::RegisterPrivateUse1HooksInterface(new PlugInHooks);
  }
}

}  // namespace simulator
