// Host memory, accounted for as a caching device allocator would.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "machine.h"

namespace simulator {

inline std::mutex& memory_mutex = *new std::mutex;

struct Figure {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;

  void add(int64_t amount) {
    current += amount;
    peak = std::max(peak, current);
    (amount > 0 ? allocated : freed) += std::abs(amount);
  }
};

class Ledger {
 public:
  int64_t capacity = 0;
  int64_t largest_buffer = 0;  // 0: no limit
  double fraction = 1.0;       // of the capacity that may be used; on MPS, 0 lifts the limit
  Figure blocks, allocated_bytes, requested_bytes, reserved_bytes;
  int64_t refusals = 0;

  int64_t allocated() const { return allocated_bytes.current; }
  int64_t reserved() const { return reserved_bytes.current; }
  int64_t free() const { return std::max<int64_t>(0, capacity - reserved()); }

  void charge(int64_t requested, c10::DeviceIndex index) {
    TORCH_CHECK(!largest_buffer || requested < largest_buffer, "Invalid buffer size: ", text(requested));
    const int64_t size = block_size(requested);
    const bool limited = fraction > 0 || !machine.is_mps();
    if (limited && allocated() + size > capacity * fraction) fail(size, index);
    book(+1, requested);
    if (allocated() > reserved()) reserved_bytes.add(in_segments() - reserved());
  }

  void refund(int64_t requested) { book(-1, requested); }

  void release_cache() { reserved_bytes.add(std::min<int64_t>(0, in_segments() - reserved())); }

  std::array<Figure*, 4> figures() { return {&blocks, &allocated_bytes, &requested_bytes, &reserved_bytes}; }

 private:
  static int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }
  static int64_t block_size(int64_t requested) {
    return machine.is_bare ? std::bit_ceil<uint64_t>(requested) : round_up(requested, machine.is_mps() ? 256 : 512);
  }
  static std::string text(int64_t bytes) {
    if (bytes <= 1024) return std::to_string(bytes) + " bytes";
    const int power = bytes <= (1 << 20) ? 1 : bytes <= (1 << 30) ? 2 : 3;
    char written[32];
    std::snprintf(written, sizeof written, "%.2f %ciB", double(bytes) / (1 << 10 * power), " KMG"[power]);
    return written;
  }

  // The driver hands out 2 MiB segments, but never one that reaches past the card.
  int64_t in_segments() const { return std::max(allocated(), std::min(round_up(allocated(), 2 << 20), capacity)); }

  void book(int sign, int64_t requested) {
    blocks.add(sign);
    allocated_bytes.add(sign * block_size(requested));
    requested_bytes.add(sign * requested);
  }

  void fail(int64_t size, int index) {
    ++refusals;
    release_cache();
    TORCH_CHECK(!machine.is_bare, "clCreateBuffer");
    TORCH_CHECK(!machine.is_mps(), "MPS backend out of memory (MPS allocated: ", text(allocated()),
                ", other allocations: ", text(reserved() - allocated()), ", max allowed: ",
                text(capacity * fraction), "). Tried to allocate ", text(size),
                " on private pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for memory "
                "allocations (may cause system failure).");
    TORCH_CHECK_WITH(OutOfMemoryError, false, machine.vendor, " out of memory. Tried to allocate ", text(size), ". ",
                     machine.type == c10::kCUDA ? "GPU" : machine.vendor, " ", index, " has a total capacity of ",
                     text(capacity), " of which ", text(free()), " is free. Of the allocated memory ",
                     text(allocated()), " is allocated by PyTorch, and ", text(reserved() - allocated()),
                     " is reserved by PyTorch but unallocated.");
  }
};

inline Ledger* const ledgers = new Ledger[kMaxCards];

inline double read_watermark(const char* variable, double unset) {
  const char* text = std::getenv(variable);
  return text ? std::strtod(text, nullptr) : unset;
}

inline double read_mps_limit() {
  const double high = read_watermark("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7);
  const double low = read_watermark("PYTORCH_MPS_LOW_WATERMARK_RATIO", 1.4);
  TORCH_CHECK(high >= 0 && high <= 2, "invalid high watermark ratio ", high);
  TORCH_CHECK(low >= 0 && low <= (high ? high : 2), "invalid low watermark ratio ", low);
  return high;
}

// Not at import: a script may set the variables after that. Not in the template, which would repeat it.
inline void start_mps_allocator() { [[maybe_unused]] static const double once = ledgers->fraction = read_mps_limit(); }

template <class Action>
auto with_ledger(int64_t index, Action action) {
  if (machine.is_mps()) start_mps_allocator();
  Ledger& ledger = ledgers[card_or_current(index)];
  std::lock_guard lock(memory_mutex);
  return action(ledger);
}

// Holds a charge against a card, and the host memory behind it, for as long as a storage lives.
struct Lease {
  const c10::DeviceIndex index;
  const int64_t bytes;
  c10::Storage host;

  Lease(c10::DeviceIndex index, int64_t bytes) : index(card_or_current(index)), bytes(bytes) {
    with_ledger(index, [&](Ledger& ledger) { ledger.charge(bytes, this->index); });
  }
  ~Lease() {
    with_ledger(index, [&](Ledger& ledger) { ledger.refund(bytes); });
  }

  static c10::DataPtr as_pointer(std::unique_ptr<Lease> lease, c10::Storage host, c10::Device device) {
    lease->host = std::move(host);
    void* data = lease->host.mutable_data();
    return {data, lease.release(), [](void* self) { delete static_cast<Lease*>(self); }, device};
  }
};

// Moves what a CPU kernel allocated onto a card's books, without a copy.
inline c10::DataPtr take_over(const c10::Storage& host, c10::DeviceIndex index) {
  if (!host.data()) return {nullptr, label(index)};
  return Lease::as_pointer(std::make_unique<Lease>(index, host.nbytes()), host, label(index));
}

inline void empty_caches() {
  for (int index = 0; index < machine.cards; ++index) with_ledger(index, [](Ledger& l) { l.release_cache(); });
}

inline void reset_peaks(int64_t index) {
  with_ledger(index, [](Ledger& l) {
    for (Figure* figure : l.figures()) figure->peak = figure->current;
  });
}

inline void reset_totals(int64_t index) {
  with_ledger(index, [](Ledger& l) {
    for (Figure* figure : l.figures()) figure->allocated = figure->freed = 0;
  });
}

inline std::tuple<int64_t, int64_t> free_and_total(int64_t index) {
  machine.use();
  return with_ledger(index, [](Ledger& l) { return std::tuple(l.free(), l.capacity); });
}

// It gives no figures, so with this one alone torch.accelerator's memory calls fail.
struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    machine.use();
    if (!bytes) return {nullptr, card()};
    auto lease = std::make_unique<Lease>(current_card, bytes);  // first, so that a refusal costs no host memory
    return Lease::as_pointer(std::move(lease), c10::Storage({}, bytes, c10::GetCPUAllocator()), card());
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
inline CardAllocator& card_allocator = *new CardAllocator;

// Ordinary host memory that remembers being called pinned.
class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    machine.use();
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard lock(memory_mutex);
    if (data) starts_by_end()[address(data) + bytes] = address(data);
    return {data, data, &forget, c10::Device(c10::kCPU)};
  }
  static bool owns(const void* data) {
    std::lock_guard lock(memory_mutex);
    const auto block = starts_by_end().upper_bound(address(data));
    return block != starts_by_end().end() && block->second <= address(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  static uintptr_t address(const void* data) { return reinterpret_cast<uintptr_t>(data); }
  static std::map<uintptr_t, uintptr_t>& starts_by_end() {
    static auto& blocks = *new std::map<uintptr_t, uintptr_t>;
    return blocks;
  }
  static void forget(void* data) {
    if (!data) return;
    std::lock_guard lock(memory_mutex);
    starts_by_end().erase(starts_by_end().upper_bound(address(data)));
    c10::free_cpu(data);
  }
};
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace simulator
