// Giving an operator a kernel, in place of any that it has.
#pragma once

#include <torch/library.h>

#include "machine.h"

namespace simulator {

// The dispatcher warns when a kernel takes another's place, which is the point here.
struct Unwarned final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard installed{this};
};

inline void register_kernel(const std::string& op, torch::CppFunction kernel, c10::DispatchKey key = machine.key) {
  static auto& libraries = *new std::map<std::pair<std::string, c10::DispatchKey>, torch::Library>;
  const std::string space = op.substr(0, op.find("::"));
  auto& library = libraries.try_emplace({space, key}, torch::Library::IMPL, space, key, __FILE__, __LINE__).first->second;
  Unwarned unwarned;
  library.impl(op.c_str(), std::move(kernel));
}

}  // namespace simulator
