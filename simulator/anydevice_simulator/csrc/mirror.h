// CPU tensors over the very memory of device tensors, so that CPU kernels can work on them.
#pragma once

#include <ATen/core/Tensor.h>

#include "memory.h"

namespace simulator {

// Lives for one operator call. It maps a tensor or a storage to the same twin every time,
// because kernels test their arguments for identity and for overlap.
class Mirror {
 public:
  at::Tensor on_host(const at::Tensor& tensor) {
    if (tensor.device().type() != machine.type) return tensor;
    for (const auto& pair : tensors_)
      if (pair.device.is_same(tensor)) return pair.host;
    tensors_.push_back({tensor, twin(tensor, on_host(tensor.storage()), c10::DispatchKey::CPU)});
    return tensors_.back().host;
  }

  at::Tensor on_card(const at::Tensor& tensor, c10::DeviceIndex index) {
    for (const auto& pair : tensors_)
      if (pair.host.is_same(tensor)) return pair.device;
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
                                "The simulated device holds dense tensors only");
    const at::ScalarType dtype = granted(tensor.scalar_type());
    const at::Tensor held = dtype == tensor.scalar_type() ? tensor : tensor.to(dtype);
    return twin(held, on_card(held.storage(), index), machine.key);
  }

  // A kernel may have grown an output's storage, given it another, or changed its shape.
  void carry_changes_to_card() {
    for (const auto& [device, host] : storages_) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(take_over(host, device.device().index()));
      device.set_nbytes(host.nbytes());
    }
    for (const auto& [device, host] : tensors_) {
      c10::TensorImpl* impl = device.unsafeGetTensorImpl();
      c10::Storage storage = on_card(host.storage(), device.device().index());
      if (!storage.is_alias_of(device.storage())) impl->set_storage_keep_dtype(std::move(storage));
      if (!same_view(device, host)) copy_view(host, impl);
    }
  }

 private:
  template <class T>
  struct Pair {
    T device, host;
  };
  c10::SmallVector<Pair<at::Tensor>, 8> tensors_;
  c10::SmallVector<Pair<c10::Storage>, 8> storages_;

  c10::Storage on_host(const c10::Storage& storage) {
    for (const auto& pair : storages_)
      if (pair.device.is_alias_of(storage)) return pair.host;
    // The twin owns a reference, since a collective goes on using it after its call has returned.
    c10::DataPtr pointer(storage.mutable_data(), new c10::Storage(storage),
                         [](void* owner) { delete static_cast<c10::Storage*>(owner); }, c10::Device(c10::kCPU));
    storages_.push_back({storage, resizable(storage.nbytes(), std::move(pointer), c10::GetCPUAllocator())});
    return storages_.back().host;
  }

  c10::Storage on_card(const c10::Storage& storage, c10::DeviceIndex index) {
    for (const auto& pair : storages_)
      if (pair.host.is_alias_of(storage)) return pair.device;
    storages_.push_back({resizable(storage.nbytes(), take_over(storage, index), &card_allocator), storage});
    return storages_.back().device;
  }

  static c10::Storage resizable(size_t bytes, c10::DataPtr pointer, c10::Allocator* allocator) {
    return c10::Storage({}, bytes, std::move(pointer), allocator, /*resizable=*/true);
  }

  static bool same_view(const at::Tensor& a, const at::Tensor& b) {
    return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset() &&
           a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
  }

  static void copy_view(const at::Tensor& from, c10::TensorImpl* to) {
    to->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
    to->_set_conj(from.is_conj());
    to->_set_neg(from.is_neg());
  }

  static at::Tensor twin(const at::Tensor& original, c10::Storage storage, c10::DispatchKey key) {
    const auto keys = c10::DispatchKeySet(key) | (original.key_set() & c10::DispatchKeySet(c10::DispatchKey::ZeroTensor));
    at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, original.dtype());
    copy_view(original, result.unsafeGetTensorImpl());
    return result;
  }
};

}  // namespace simulator
