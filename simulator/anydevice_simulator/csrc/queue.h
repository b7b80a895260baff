// What is left of a command queue when every kernel finishes at once: counters, and late copies.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <list>
#include <mutex>

#include "machine.h"

namespace simulator {

// Metal reads the source of a non-blocking copy when the queue gets to it. If the source
// has been freed by then, the destination holds whatever took its place.
class LateCopies {
 public:
  void add(const at::Tensor& source, const at::Tensor& destination) {
    if (!destination.is_non_overlapping_and_dense()) return;  // these go through a blocking copy
    std::lock_guard lock(mutex_);
    pending_.push_back({source.storage().getWeakStorageImpl(), destination.storage().getWeakStorageImpl(),
                        destination.storage_offset() * destination.itemsize(), destination.nbytes()});
  }

  void spoil_orphans(bool drained) {
    std::lock_guard lock(mutex_);
    pending_.remove_if([&](const Copy& copy) {
      const auto destination = copy.destination.lock();
      const bool orphaned = copy.source.expired();
      if (destination && orphaned && copy.offset + copy.bytes <= destination->nbytes())
        std::memset(static_cast<char*>(destination->mutable_data()) + copy.offset, 0x7b, copy.bytes);
      return drained || orphaned || !destination;
    });
  }

 private:
  struct Copy {
    c10::weak_intrusive_ptr<c10::StorageImpl> source, destination;
    size_t offset, bytes;
  };
  std::mutex mutex_;
  std::list<Copy> pending_;
};
inline LateCopies& late_copies = *new LateCopies;

inline void launch() {
  machine.use();
  TORCH_CHECK(machine.kernel_error.empty(), machine.kernel_error);
  ++machine.launches;
  if (machine.copies_read_source_late) late_copies.spoil_orphans(/*drained=*/false);
}

inline void synchronize() {
  machine.use();
  ++machine.syncs;
  if (machine.copies_read_source_late) late_copies.spoil_orphans(/*drained=*/true);
}

}  // namespace simulator
