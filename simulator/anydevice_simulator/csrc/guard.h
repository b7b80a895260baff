// How torch selects a card, a stream or an event.
#pragma once

#include <ATen/native/Resize.h>
#include <c10/core/DeviceGuard.h>

#include <chrono>

#include "queue.h"

#if HAS_ACCELERATOR_API
#define NOEXCEPT_IN_2_4
#else
#define NOEXCEPT_IN_2_4 noexcept
#endif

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
  Stream getStream(Device device) const NOEXCEPT_IN_2_4 override {
    return Stream(Stream::UNSAFE, card(device.index()), current_streams[card_or_current(device.index())]);
  }
  Stream exchangeStream(Stream stream) const NOEXCEPT_IN_2_4 override {
    const Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { synchronize(); }
};

struct CardGuard final : BareGuard {
#if HAS_ACCELERATOR_API
  void synchronizeDevice(DeviceIndex) const override { synchronize(); }
  c10::DeviceCapability getDeviceCapability(Device) const override {
    c10::DeviceCapability capability;
    auto& dtypes = capability.capability_data.supported_scalar_types;
    dtypes.has_Double = dtypes.has_ComplexDouble = !machine.unallocatable.contains(at::kDouble);
    return capability;
  }
#endif

  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made{0};
    return Stream(Stream::UNSAFE, card(device.index()), machine.has_one_stream ? 0 : ++made);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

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

}  // namespace simulator
