// Each card's own random numbers. Drawing them from the CPU's generator would hide every RNG fault.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <cstring>

#include "machine.h"

namespace simulator {

class CardGenerator final : public c10::GeneratorImpl {
 public:
  explicit CardGenerator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(machine.type, index), c10::DispatchKeySet(machine.key)) {}

  // The seed for one operator's draws. Like Philox, the state is a seed and an offset.
  uint64_t advance() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;
    return c10::twang_mix64(c10::twang_mix64(state_.seed) ^ state_.offset);
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::Tensor bytes = at::detail::empty_cpu({state_size()}, at::kByte);
    std::memset(bytes.data_ptr(), 0, state_size());
    std::memcpy(bytes.data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == state_size(), "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

 private:
  struct State {
    uint64_t seed, offset;
  } state_{c10::default_rng_seed_val, 0};

  static int64_t state_size() { return machine.is_mps() ? 44 : sizeof(State); }

  GeneratorImpl* clone_impl() const override {
    auto* twin = new CardGenerator(device_.index());
    twin->state_ = state_;
    return twin;
  }
};

inline std::vector<at::Generator>& default_generators = *new std::vector<at::Generator>;

inline const at::Generator& default_generator(int64_t index) { return default_generators.at(card_or_current(index)); }

inline at::Generator new_generator(int64_t index) { return at::make_generator<CardGenerator>(index); }

}  // namespace simulator
