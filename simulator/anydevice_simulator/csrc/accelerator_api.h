// Part of hooks.h: what torch.accelerator asks of every device.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

namespace simulator {

struct ReportingAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return card_allocator.allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool initialized() override { return machine.started; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void emptyCache(c10::MempoolId_t) override { empty_caches(); }
  void resetAccumulatedStats(DeviceIndex index) override { reset_totals(index); }
  void resetPeakStats(DeviceIndex index) override { reset_peaks(index); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    const auto [free, total] = free_and_total(index);
    return {free, total};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    const Ledger ledger = with_ledger(index, [](Ledger& l) { return l; });
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = as_stat(ledger.blocks);
    stats.allocated_bytes[0] = stats.active_bytes[0] = as_stat(ledger.allocated_bytes);
    stats.requested_bytes[0] = as_stat(ledger.requested_bytes);
    stats.reserved_bytes[0] = as_stat(ledger.reserved_bytes);
    stats.num_ooms = ledger.refusals;
    return stats;
  }

 private:
  static c10::CachingAllocator::Stat as_stat(const Figure& f) {
    return {.current = f.current, .peak = f.peak, .allocated = f.allocated, .freed = f.freed};
  }
};

struct HostAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override { return pinned_allocator.allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

template <class Interface>
struct AcceleratorHooks : CardHooks<Interface> {
  void init() const override { machine.use(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return machine.is_available(); }
  Device getDeviceFromPtr(void*) const override { return card(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
};

using RocmBase = AcceleratorHooks<at::CUDAHooksInterface>;
using PlugInBase = AcceleratorHooks<at::PrivateUse1HooksInterface>;

struct MpsBase : AcceleratorHooks<at::MPSHooksInterface> {
  size_t getRecommendedMaxMemory() const override { return ledgers->capacity; }
  size_t getMaxBufferLength() const override { return ledgers->largest_buffer; }
};

inline void register_services() {
  c10::SetAllocator(machine.type, new ReportingAllocator, UINT8_MAX);
  at::setHostAllocator(machine.type, new HostAllocator, UINT8_MAX);
}

}  // namespace simulator
