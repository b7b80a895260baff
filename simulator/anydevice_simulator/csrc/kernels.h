// The device's kernels: each checks its arguments as a real one would, then runs the CPU's.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "generator.h"
#include "mirror.h"
#include "queue.h"

namespace simulator {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// What a CPU kernel calls in turn must be seen neither by autograd nor by a CPU autocast.
struct InsideKernel : c10::impl::ExcludeDispatchKeyGuard {
  InsideKernel()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset) {}
};

inline bool may_hold_tensors(const IValue& value) {
  return value.isList() && !value.isIntList() && !value.isDoubleList() && !value.isBoolList();
}

template <class Visitor>
void for_each_tensor(const IValue& value, const Visitor& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (may_hold_tensors(value))
    for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

template <class Mapping>
IValue map_tensors(const IValue& value, const Mapping& mapping) {
  if (value.isTensor() && value.toTensor().defined()) return mapping(value.toTensor());
  if (!may_hold_tensors(value)) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, mapping));
  return mapped;
}

inline bool is_computed_in_32_bits(const Tensor& tensor) {
  return !machine.float64_is_float32_warning.empty() &&
         (tensor.scalar_type() == at::kDouble || tensor.scalar_type() == at::kComplexDouble);
}

inline void lose_precision(const Tensor& host) {
  if (is_computed_in_32_bits(host)) host.copy_(host.to(host.is_complex() ? at::kComplexFloat : at::kFloat));
}

class HostKernel final : public c10::OperatorKernel {
 public:
  // `complaint` is for an operator that the device lacks: its error, or else its one warning.
  // A `{}` in it stands for the operator.
  HostKernel(const c10::FunctionSchema& schema, std::string complaint, bool fatal)
      : complaint_(std::move(complaint)), fatal_(fatal) {
    if (const size_t gap = complaint_.find("{}"); gap != std::string::npos)
      complaint_.replace(gap, 2, c10::toString(schema.operator_name()));
    const std::string& name = schema.name();
    // NCCL and CNCL compare element counts here, where gloo compares shapes.
    flattens_ = name == "c10d::_allgather_base_" || name == "c10d::_reduce_scatter_base_";
    for (const c10::Argument& argument : schema.arguments()) {
      const std::string type = argument.type()->str();
      parameters_.push_back({
          .is_generator = type.starts_with("Generator"),
          .is_group = type.ends_with("c10d.ProcessGroup"),
          .is_written = argument.alias_info() && argument.alias_info()->isWrite(),
          .may_be_on_host = (argument.name() == "indices" && type == "Tensor?[]") ||
                            (name.starts_with("aten::_ctc_loss") && argument.name().ends_with("_lengths")) ||
                            (name == "aten::bernoulli_" && argument.name() == "p"),
      });
    }
    // These return a number, or a tensor whose size depends on the data, so the host must wait.
    for (const char* waiting : {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "_unique2",
                                "unique_dim", "unique_consecutive", "bincount"})
      synchronizes_ |= name == std::string("aten::") + waiting;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    complain();
    launch();
    if (synchronizes_ || falls_back()) synchronize();
    const size_t base = stack->size() - parameters_.size();
    const c10::DeviceIndex index = card_of(op.schema(), &(*stack)[base]).index();

    Mirror mirror;
    c10::SmallVector<Tensor, 4> written;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      IValue& argument = (*stack)[base + i];
      argument = for_host(parameters_[i], argument, index, mirror);
      if (parameters_[i].is_written) for_each_tensor(argument, [&](const Tensor& t) { written.push_back(t); });
    }
    InsideKernel inside;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    mirror.carry_changes_to_card();
    for (const Tensor& tensor : written) lose_precision(tensor);
    const bool is_collective = op.schema().name().starts_with("c10d::");  // its results are still being written
    for (size_t i = base; i < stack->size(); ++i)
      (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
        if (written.empty() && !is_collective) lose_precision(result);
        return mirror.on_card(result, index);
      });
  }

 private:
  struct Parameter {
    bool is_generator, is_group, is_written, may_be_on_host;
  };
  std::vector<Parameter> parameters_;
  std::string complaint_;
  const bool fatal_;
  bool flattens_ = false, synchronizes_ = false;
  std::atomic<bool> warned_{false};

  bool falls_back() const { return !complaint_.empty(); }

  void complain() {
    if (complaint_.empty()) return;
    TORCH_CHECK_NOT_IMPLEMENTED(!fatal_, complaint_);
    if (!warned_.exchange(true) || machine.is_bare) TORCH_WARN(complaint_);
  }

  c10::Device card_of(const c10::FunctionSchema& schema, const IValue* arguments) const {
    std::optional<c10::Device> found;
    const auto consider = [&](c10::Device device) {
      if (!found && device.type() == machine.type) found = label(device.index());
    };
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (arguments[i].isDevice()) consider(arguments[i].toDevice());
      for_each_tensor(arguments[i], [&](const Tensor& tensor) { consider(tensor.device()); });
    }
    // Only a generator can have sent a call here that has nothing else on the device.
    TORCH_CHECK(found, "Expected a 'cpu' device type for generator but found '", machine.type, "'");

    for (size_t i = 0; i < parameters_.size(); ++i)
      for_each_tensor(arguments[i], [&](const Tensor& tensor) {
        if (tensor.device() == *found) {
          if (!falls_back()) refuse_if_listed(machine.uncomputable, tensor.scalar_type());
          return;
        }
        const bool is_scalar_input = tensor.dim() == 0 && !parameters_[i].is_written;
        if (tensor.is_cpu() && (is_scalar_input || parameters_[i].may_be_on_host)) return;
        TORCH_CHECK(schema.name() != "aten::index", "indices should be either on cpu or on the same device as the "
                    "indexed tensor (", arguments[0].toTensor().device(), ")");
        TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ", *found,
                    " and ", tensor.device(), "! (argument ", schema.arguments()[i].name(), " of ", schema.name(), ")");
      });
    return *found;
  }

  IValue for_host(const Parameter& parameter, const IValue& argument, c10::DeviceIndex index, Mirror& mirror) const {
    // A fallback is the CPU's operator, random numbers and all. A bare plug-in's kernels ignore the argument.
    if (parameter.is_generator && falls_back()) return argument;
    if (parameter.is_generator) return host_generator(machine.is_bare ? IValue() : argument, index);
    if (parameter.is_group) return host_group(argument);
    if (argument.isDevice()) return c10::Device(c10::kCPU);
    return map_tensors(argument, [&](const Tensor& tensor) {
      return flattens_ ? mirror.on_host(tensor).view(-1) : mirror.on_host(tensor);
    });
  }

  static at::Generator host_generator(const IValue& given, c10::DeviceIndex index) {
    const bool is_given = given.isGenerator() && given.toGenerator().defined();
    const at::Generator generator = is_given ? given.toGenerator() : default_generator(index);
    TORCH_CHECK(generator.device().type() == machine.type, "Expected a '", machine.type,
                "' device type for generator but found '", generator.device().type(), "'");
    return at::detail::createCPUGenerator(generator.get<CardGenerator>()->advance());
  }

  // A group that serves the mirrored tensors with the backend that the user chose for the device.
  // A group without one fails here, as it would on hardware.
  static IValue host_group(const IValue& given) {
    const auto group = given.toCustomClass<c10d::ProcessGroup>();
    auto mirrored = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
    mirrored->setBoundDeviceId(group->getBoundDeviceId());
    mirrored->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, group->getBackend(machine.type));
    return mirrored;
  }
};

// Serves every operator that has no kernel. As on hardware, the dispatcher does not list those as present.
class Fallback final : public c10::OperatorKernel {
 public:
  Fallback(std::string complaint, bool fatal) : complaint_(std::move(complaint)), fatal_(fatal) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    std::unique_lock lock(memory_mutex);  // the one lock that survives a fork
    HostKernel& kernel = kernels_.try_emplace(op.operator_name(), op.schema(), complaint_, fatal_).first->second;
    lock.unlock();
    kernel(op, keys, stack);
  }

 private:
  const std::string complaint_;
  const bool fatal_;
  std::unordered_map<c10::OperatorName, HostKernel> kernels_;
};

// For CPU kernels that touch only metadata or only call other operators: they need no mirror.
inline void run_unmirrored(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor& self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  c10::DeviceGuard on_its_card(self.device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// In place of a kernel of NVIDIA's that the CPU has no twin of: torch's own formula, if there is one.
inline void run_formula(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), "The simulated device cannot run '",
                              op.operator_name(), "'.");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// `make` is given the allocator, the dispatch keys and the dtype.
template <class Factory>
Tensor allocate(std::optional<at::ScalarType> wanted, std::optional<c10::Device> device, std::optional<bool> pinned,
                const Factory& make) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const at::ScalarType dtype = granted(c10::dtype_or_default(wanted));
  const c10::Device target = label(device ? device->index() : current_card);
  if (!target.has_index()) {
    machine.use();
    return Mirror().on_card(make(c10::GetCPUAllocator(), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype), -1);
  }
  c10::DeviceGuard on_its_card(target);
  return make(&card_allocator, c10::DispatchKeySet(machine.key), dtype);
}

inline Tensor empty_tensor(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                           std::optional<c10::Device> device, std::optional<bool> pinned,
                           std::optional<at::MemoryFormat> format) {
  return allocate(dtype, device, pinned, [&](auto... how) { return at::detail::empty_generic(size, how..., format); });
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool> pinned) {
  return allocate(dtype, device, pinned,
                  [&](auto... how) { return at::detail::empty_strided_generic(size, stride, how...); });
}

inline Tensor& copy_(Tensor& destination, const Tensor& source, bool non_blocking) {
  const bool upload = source.is_cpu(), download = destination.is_cpu();
  // Bytes of float8 can be copied, but a cast is a kernel, unless it is done before an upload.
  if (!upload && source.scalar_type() != destination.scalar_type())
    for (const at::ScalarType dtype : {source.scalar_type(), destination.scalar_type()})
      if (c10::isFloat8Type(dtype)) refuse_if_listed(machine.uncomputable, dtype);
  if (!upload && !download) launch();
  else if (non_blocking) machine.use();
  else synchronize();

  Mirror mirror;
  InsideKernel inside;
  const Tensor target = mirror.on_host(destination);
  target.copy_(mirror.on_host(source));
  if (!download && is_computed_in_32_bits(destination)) {
    if (upload) TORCH_WARN_ONCE(machine.float64_is_float32_warning);
    lose_precision(target);
  }
  if (upload && non_blocking && machine.copies_read_source_late) late_copies.add(source, destination);
  return destination;
}

inline Tensor& set_to_nothing(Tensor& self) {
  c10::DeviceGuard on_its_card(self.device());
  return self.set_(c10::Storage(c10::Storage::use_byte_size_t(), 0, &card_allocator, /*resizable=*/true), 0, {0}, {});
}

}  // namespace simulator
