// Every operation on the device: torch's CPU kernel, run on the same memory in the order of the stream.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>

#include <set>

#include "memory.h"

namespace stand_in {

using at::Tensor;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kOnCpu(c10::DispatchKey::CPU), kOnCuda(c10::DispatchKey::CUDA);
constexpr int64_t kCatBatch = 64;  // tensors that CUDA's `cat` takes in one kernel, whatever their strides

inline std::array<at::Generator, kDevices> generators;  // CPU generators that device.py hands over

// Queued work runs on whichever thread waits for it, and must not see that thread's autograd, autocast or modes.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard defaults{c10::default_included_set, c10::default_excluded_set};
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

// A CPU tensor on the same memory. Like a kernel's pointer, it keeps that alive only if it is given the `owner`.
inline Tensor on_host(const Tensor& tensor, c10::Storage owner = {}) {
  Tensor alias = at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [owner](void*) {}, at::TensorOptions(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline Tensor empty(
    at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator, kOnCuda, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(
    at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kOnCuda, c10::dtype_or_default(dtype));
}

inline void launch_copy(Queue& queue, const Tensor& to, const Tensor& from) {
  queue.launch([to, from] {
    PlainDispatch plain;
    to.copy_(from);
  });
}

// Between host and device. Only a non-blocking copy of page-locked memory leaves the host's side for later.
inline void transfer(const Tensor& to, const Tensor& from, bool non_blocking) {
  const Tensor& host = to.is_cpu() ? to : from;
  Queue& queue = queue_of(current_stream((to.is_cpu() ? from : to).device()));
  bool locked = host.is_non_overlapping_and_dense() && is_page_locked(host.data_ptr(), host.nbytes());
  counters.transfers++;
  counters.pageable_transfers += !locked;
  launch_copy(queue, on_host(to), from.is_cpu() && !locked ? on_host(from).clone() : on_host(from));
  if (!non_blocking || (to.is_cpu() && !locked)) {
    counters.synchronizations++;
    queue.run();
  }
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  if (to.is_cuda() && from.is_cuda()) {
    counters.kernels++;
    launch_copy(queue_of(current_stream(to.device())), on_host(to), on_host(from));
    return to;
  }
  // A transfer moves one stretch of bytes. Anything else goes through a temporary on the device, as in torch.
  const Tensor& there = to.is_cuda() ? to : from;
  const Tensor& host = to.is_cuda() ? from : to;
  bool same_order = to.strides() == from.strides() && to.is_non_overlapping_and_dense();
  bool converts_there = non_blocking && to.dtype() != from.dtype();
  if ((there.is_contiguous() || same_order) && !converts_there) {
    transfer(to, from, non_blocking);
    return to;
  }
  Tensor temporary = empty(to.sizes(), host.scalar_type(), {}, there.device(), {}, {});
  copy_(temporary, from, non_blocking);
  return copy_(to, temporary, non_blocking);
}

// One call of an operator, with host aliases in place of its tensors.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments)
      : op_(op), name_(op.schema().name()), collective_(name_.starts_with("c10d::")), arguments_(std::move(arguments)) {
    for (size_t i = 0; i < arguments_.size(); i++) host_arguments_.push_back(to_host(arguments_[i], writes(i)));
  }

  Stack run() {
    check_dtypes();
    counters.kernels += kernel_count();
    counters.synchronizations += op_.hasTag(at::Tag::data_dependent_output) || name_ == "aten::nonzero";
    Queue& queue = queue_of(current_stream(device_));
    if (auto results = results_known_at_launch()) {
      queue.launch([op = op_, stack = host_arguments_]() mutable { run_on_cpu(op, stack); });
      return *results;
    }
    queue.run();
    Stack results = host_arguments_;
    bool random = op_.hasTag(at::Tag::nondeterministic_seeded);
    if (random) swap_generators();
    run_on_cpu(op_, results);
    if (random) swap_generators();
    for (auto& [tensor, alias] : aliases_) {
      if (tensor.sizes() != alias.sizes()) on_host(tensor.resize_(alias.sizes())).copy_(alias);
    }
    for (auto& result : results) result = to_device(result);
    return results;
  }

 private:
  static void run_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
    PlainDispatch plain;
    op.redispatchBoxed(kOnCpu, &stack);
  }

  bool writes(size_t index) const {
    auto* alias = op_.schema().arguments()[index].alias_info();
    return alias && alias->isWrite();
  }

  c10::IValue to_host(const c10::IValue& value, bool written, bool in_list = false) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const auto& item : value.toListRef()) list.push_back(to_host(item, written, true));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cpu()) {
      bool scalar = !tensor.dim() && !written && !in_list;
      bool indices = in_list && name_.find("index") != std::string::npos;
      TORCH_CHECK(scalar || indices, "Expected all tensors to be on the same device in ", name_, ", but found cpu");
      Tensor copy = on_host(tensor).clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      return copy;
    }
    device_ = tensor.device();
    bool to_be_sized = written && !tensor.numel();
    needs_sizes_ |= to_be_sized;
    Tensor alias = on_host(tensor, collective_ ? tensor.storage() : c10::Storage());
    aliases_.emplace_back(tensor, to_be_sized ? alias.clone() : alias);
    return aliases_.back().second;
  }

  c10::IValue to_device(const c10::IValue& value) const {
    if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const auto& item : value.toListRef()) list.push_back(to_device(item));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    for (auto& [tensor, alias] : aliases_) {
      if (alias.is_same(result)) return tensor;
    }
    Tensor tensor = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, device_, {});
    on_host(tensor).copy_(result);
    return tensor;
  }

  // An operator can be queued if it returns only arguments that it writes to. Structured operators, which are most,
  // arrive in that form. Random ones cannot, since a launch advances the generator.
  std::optional<Stack> results_known_at_launch() const {
    if (collective_ || needs_sizes_ || op_.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
    Stack results;
    for (const auto& result : op_.schema().returns()) {
      for (size_t i = 0; i < arguments_.size() && result.alias_info(); i++) {
        if (writes(i) && *op_.schema().arguments()[i].alias_info() == *result.alias_info()) {
          results.push_back(arguments_[i]);
        }
      }
    }
    return results.size() == op_.schema().returns().size() ? std::optional(results) : std::nullopt;
  }

  void swap_generators() const {
    at::Generator host = at::detail::getDefaultCPUGenerator(), device = generators.at(device_.index());
    Tensor state = host.get_state();
    host.set_state(device.get_state());
    device.set_state(state);
  }

  // Two gaps in CUDA's kernels that code for fingerprints could fall into.
  void check_dtypes() const {
    static const std::set<std::string> products{
        "aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::addmv", "aten::dot", "aten::vdot"};
    for (auto& [tensor, alias] : aliases_) {
      auto dtype = tensor.scalar_type();
      bool missing = (products.contains(name_) && c10::isIntegralType(dtype, true)) ||
          (c10::isBarebonesUnsignedType(dtype) && name_ != "aten::cat" && name_ != "aten::fill_");
      TORCH_CHECK_NOT_IMPLEMENTED(!missing, name_, " is not implemented on CUDA for ", dtype);
    }
  }

  int64_t kernel_count() const {
    if (name_ == "aten::_local_scalar_dense") return 0;
    if (name_ == "aten::cat") return (arguments_[0].toListRef().size() + kCatBatch - 1) / kCatBatch;
    if (name_ == "aten::sum") {  // CUDA converts the input first
      return aliases_.front().first.dtype() == aliases_.back().first.dtype() ? 1 : 2;
    }
    return 1;
  }

  c10::OperatorHandle op_;
  std::string name_;
  bool collective_;
  Stack arguments_, host_arguments_;
  std::vector<std::pair<Tensor, Tensor>> aliases_;  // on the device, and on the host
  c10::Device device_ = cuda(current_device);
  bool needs_sizes_ = false;  // of an `out` argument that is still empty
};

inline void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  auto* returned = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  bool resizes = schema.name() == "aten::resize_" || schema.name() == "aten::set_";
  // What touches only sizes, strides and storages is the same code on every device.
  if ((returned && !returned->isWrite()) || resizes || schema.name() == "aten::is_set_to") {
    c10::DeviceGuard guard(torch::jit::peek(*stack, 0, schema.arguments().size()).toTensor().device());
    if (resizes) queue_of(current_stream(guard.current_device())).run();
    op.redispatchBoxed(kOnCpu, stack);
    return;
  }
  Call call(op, torch::jit::pop(*stack, schema.arguments().size()));
  for (auto& result : call.run()) stack->push_back(std::move(result));
}

}  // namespace stand_in
