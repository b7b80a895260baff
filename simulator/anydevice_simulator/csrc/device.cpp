// What Python may ask of the device: torch.ops.anydevice_simulator.*
#include <pthread.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "hooks.h"
#include "kernels.h"
#include "metal_types.h"
#include "registration.h"

namespace simulator {
namespace {

void route_to_host(const std::vector<std::string>& ops, std::string complaint, bool fatal) {
  for (const std::string& op : ops) {
    const size_t dot = std::min(op.find('.'), op.size());
    const std::string name = op.substr(0, dot), overload = op.substr(std::min(dot + 1, op.size()));
    const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    register_kernel(op, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<HostKernel>(handle.schema(), complaint, fatal)));
  }
}

void route_the_rest(std::string complaint, bool fatal) {
  auto* library = new torch::Library(torch::Library::IMPL, "_", machine.key, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Fallback>(complaint, fatal)));
}

void route_unmirrored(const std::vector<std::string>& ops) {
  for (const std::string& op : ops) register_kernel(op, torch::CppFunction::makeFromBoxedFunction<run_unmirrored>());
}

class Forwarder final : public c10::OperatorKernel {
 public:
  explicit Forwarder(c10::DispatchKey target) : target_(target) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    op.callBoxedForDispatchKey(target_, *stack);
  }

 private:
  const c10::DispatchKey target_;
};

void forward_to(std::string op, std::string key, std::string target) {
  auto forwarder = std::make_unique<Forwarder>(c10::parseDispatchKey(target));
  register_kernel(op, torch::CppFunction::makeFromBoxedFunctor(std::move(forwarder)), c10::parseDispatchKey(key));
}

void withdraw_cuda_kernels(const std::vector<std::string>& ops) {
  for (const std::string& op : ops)
    register_kernel(op, torch::CppFunction::makeFromBoxedFunction<run_formula>(), c10::DispatchKey::CUDA);
}

// Each figure's current, peak, allocated and freed, and last the number of refusals.
std::vector<int64_t> memory_figures(int64_t index) {
  Ledger ledger = with_ledger(index, [](Ledger& l) { return l; });
  std::vector<int64_t> numbers;
  for (const Figure* f : ledger.figures()) numbers.insert(numbers.end(), {f->current, f->peak, f->allocated, f->freed});
  numbers.push_back(ledger.refusals);
  return numbers;
}

// A card's autograd thread frees a finished backward pass after the caller has gone on, and may need the GIL
// for that. If Python is exiting by then, the thread is unwound and the process aborts. Each thread works in
// order, so one more pass, which holds nothing of Python's, waits for all that.
void wait_for_autograd_threads() {
  if (!machine.launches || machine.forked_after_start) return;
  try {
    for (int index = 0; index < machine.cards; ++index) {
      const Tensor nothing = empty_tensor({0}, at::kFloat, {}, card(index), {}, {});
      nothing.detach().requires_grad_().backward(nothing);
    }
  } catch (const c10::Error&) {  // a device or a process that cannot run this pass has run no other
  }
}

void watch_forks() {
  // The lock is held across the fork, or the child could inherit it from a thread that is gone.
  pthread_atfork([] { memory_mutex.lock(); }, [] { memory_mutex.unlock(); }, [] {
    memory_mutex.unlock();
    machine.forked_after_start = machine.started.load();
  });
}

void create(std::string type, std::string vendor, int64_t cards, int64_t capacity, std::string fork_error) {
  TORCH_CHECK(machine.type == c10::kCPU, "A process can have only one simulated device");
  TORCH_CHECK(cards <= kMaxCards, "At most ", kMaxCards, " cards can be simulated");
  machine.type = c10::Device(type).type();
  machine.key = c10::computeDispatchKey(at::kFloat, at::kStrided, c10::Device(machine.type));
  machine.vendor = std::move(vendor);
  machine.cards = cards;
  machine.fork_error = std::move(fork_error);
  for (int index = 0; index < cards; ++index) {
    ledgers[index].capacity = capacity;
    default_generators.push_back(new_generator(index));
  }
  watch_forks();
  machine.is_bare ? register_bare_interfaces() : register_full_interfaces();
  // DistributedDataParallel times its buckets with a timer for the device.
  const auto host_timer = [](c10::Device) { return c10d::TimerRegistry()->Create(c10::kCPU, c10::Device(c10::kCPU)); };
  c10d::TimerRegistry()->Register(machine.type, host_timer, c10::REGISTRY_PREFERRED);
  register_kernel("aten::empty.memory_format", torch::CppFunction(TORCH_FN(empty_tensor)));
  register_kernel("aten::empty_strided", torch::CppFunction(TORCH_FN(empty_strided)));
  register_kernel("aten::copy_", torch::CppFunction(TORCH_FN(copy_)));
  register_kernel("aten::set_", torch::CppFunction(TORCH_FN(set_to_nothing)));
}

}  // namespace

TORCH_LIBRARY(anydevice_simulator, m) {
  m.def("make_bare", [] { machine.is_bare = true; });  // before `create`
  m.def("hide_cuda", hide_cuda);
  m.def("withdraw_cuda_kernels", withdraw_cuda_kernels);
  m.def("create", create);
  m.def("route_to_host", route_to_host);
  m.def("route_the_rest", route_the_rest);
  m.def("route_unmirrored", route_unmirrored);
  m.def("forward_to", forward_to);

  m.def("break_runtime", [](std::string error) { machine.runtime_error = error; });
  m.def("break_kernels", [](std::string error) { machine.kernel_error = error; });
  m.def("refuse_allocating", [](at::ScalarType dtype, std::string error) { machine.unallocatable[dtype] = error; });
  m.def("refuse_computing", [](at::ScalarType dtype, std::string error) { machine.uncomputable[dtype] = error; });
  m.def("refuse_metals_types", refuse_metals_types);
  m.def("compute_float64_in_float32", [](std::string warning) { machine.float64_is_float32_warning = warning; });
  m.def("replace_float64", [](std::string warning) { machine.float64_is_replaced_warning = warning; });
  m.def("leave_index_unset", [] { machine.leaves_index_unset = true; });
  m.def("keep_one_stream", [] { machine.has_one_stream = true; });
  m.def("read_copy_sources_late", [] { machine.copies_read_source_late = true; });
  m.def("limit_buffers", [](int64_t bytes) { ledgers->largest_buffer = bytes; });

  m.def("start_driver", [] { machine.started = true; });
  m.def("use", [] { machine.use(); });
  m.def("forked_after_start", [] { return machine.forked_after_start.load(); });
  m.def("synchronize", synchronize);
  m.def("wait_for_autograd_threads", wait_for_autograd_threads);
  m.def("launches", [] { return machine.launches.load(); });
  m.def("syncs", [] { return machine.syncs.load(); });

  m.def("card_count", []() -> int64_t { return machine.cards; });
  m.def("current_card", []() -> int64_t { return current_card; });
  m.def("select_card", [](int64_t index) -> int64_t { return select_card(index); });
  m.def("current_stream", [](int64_t index) {
    const Stream stream = CardGuard().getStream(card(index));
    return std::tuple<int64_t, int64_t, int64_t>(stream.id(), stream.device_index(), int64_t(machine.type));
  });
  m.def("select_stream", [](int64_t stream, int64_t index) { current_streams[card_or_current(index)] = stream; });

  m.def("default_generator", [](int64_t index) { return default_generator(index); });
  m.def("new_generator", new_generator);
  m.def("draw_seed", [](int64_t index) {
    return static_cast<int64_t>(default_generators.at(index).get<CardGenerator>()->advance() >> 1);
  });

  m.def("memory_figures", memory_figures);
  m.def("free_and_total", free_and_total);
  m.def("empty_caches", empty_caches);
  m.def("reset_peaks", reset_peaks);
  m.def("reset_totals", reset_totals);
  m.def("memory_fraction", [](int64_t index) { return with_ledger(index, [](Ledger& l) { return l.fraction; }); });
  m.def("set_memory_fraction", [](double fraction, int64_t index) {
    with_ledger(index, [&](Ledger& l) { l.fraction = fraction; });
  });
  m.def("resize_storage", [](const Tensor& over, int64_t bytes) { resize_storage(over.storage(), bytes); });

  // For kernels written in Python. Neither copies.
  m.def("on_host", [](const Tensor& tensor) { return Mirror().on_host(tensor); });
  m.def("on_card", [](const Tensor& tensor, int64_t index) {
    launch();
    return Mirror().on_card(tensor, card_or_current(index));
  });
}

}  // namespace simulator
