// The one simulated runtime of this process: what it is, and whether it may be used.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>
#include <c10/core/ScalarType.h>
#include <torch/csrc/api/include/torch/version.h>

#include <atomic>
#include <map>
#include <string>

// torch 2.4 has an interface of its own for each kind of device. Later ones share torch.accelerator's.
#define HAS_ACCELERATOR_API (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 4)

namespace simulator {

constexpr int kMaxCards = 16;

struct Machine {
  c10::DeviceType type = c10::DeviceType::CPU;
  c10::DispatchKey key = c10::DispatchKey::CPU;
  std::string vendor;  // the word that starts its error messages
  int cards = 0;

  // The profile's faults. An empty message means that the fault is absent.
  std::string fork_error, runtime_error, kernel_error, float64_is_float32_warning;
  std::map<c10::ScalarType, std::string> unallocatable, uncomputable;
  std::string float64_is_replaced_warning;
  bool copies_read_source_late = false, leaves_index_unset = false, has_one_stream = false;
  // A plug-in that implements only what torch cannot do without, and words its errors as OpenCL does.
  bool is_bare = false;

  std::atomic<bool> started{false}, forked_after_start{false};
  std::atomic<int64_t> launches{0}, syncs{0};

  bool is_mps() const { return type == c10::DeviceType::MPS; }

  bool is_available() const { return cards > 0 && runtime_error.empty(); }

  void use() {
    TORCH_CHECK(!forked_after_start, fork_error);
    TORCH_CHECK(runtime_error.empty(), runtime_error);
    started = true;
  }
};

// Globals are never destroyed: tensors are still freed while static destructors run.
inline Machine& machine = *new Machine;
inline thread_local c10::DeviceIndex current_card = 0;

inline c10::DeviceIndex card_or_current(int64_t index) {
  if (index < 0) return current_card;
  TORCH_CHECK(index < machine.cards || !machine.is_bare, "Invalid Device #", index);
  TORCH_CHECK(index < machine.cards, machine.vendor, " error: invalid device ordinal");
  return static_cast<c10::DeviceIndex>(index);
}

inline c10::Device card(int64_t index = -1) { return {machine.type, card_or_current(index)}; }

// What a tensor calls its device. Every sound runtime fills in a missing index.
inline c10::Device label(int64_t index) {
  return index < 0 && machine.leaves_index_unset ? c10::Device(machine.type) : card(index);
}

inline void refuse_if_listed(const std::map<c10::ScalarType, std::string>& refused, c10::ScalarType dtype) {
  const auto found = refused.find(dtype);
  if (found == refused.end()) return;
  TORCH_CHECK_TYPE(!machine.is_mps(), found->second);
  TORCH_CHECK(false, found->second);
}

// The dtype that a request for `wanted` really gets.
inline c10::ScalarType granted(c10::ScalarType wanted) {
  refuse_if_listed(machine.unallocatable, wanted);
  if (wanted != c10::kDouble || machine.float64_is_replaced_warning.empty()) return wanted;
  TORCH_WARN(machine.float64_is_replaced_warning);
  return c10::kFloat;
}

}  // namespace simulator
