// Registers the stand-in under torch's own CUDA device type and dispatch key. device.py calls the C functions.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <thread>

#include "kernels.h"

namespace stand_in {

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return kDevices; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return stand_in::current_device; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return counters.contexts >> device & 1; }
  bool isPinnedPtr(const void* data) const override { return is_page_locked(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return generators.at(cuda(device).index());
  }
};

// DDP insists on a timer for its statistics.
struct Timer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

torch::CppFunction on_cpu_kernels() {
  return torch::CppFunction::makeFromBoxedFunction<&run_operator>();
}

void record_tensor_stream(Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(on_cpu_kernels());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", record_tensor_stream);
}

// Collectives go to the process group's CPU back end, which is gloo.
TORCH_LIBRARY_IMPL(c10d, CUDA, library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;  // about replacing torch's kernels, which is the purpose
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (const char* name :
       {"allreduce_", "allreduce_coalesced_", "broadcast_", "allgather_", "_allgather_base_",
        "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_", "reduce_", "gather_", "scatter_", "alltoall_base_", "send", "recv_",
        "barrier"}) {
    library.impl(name, on_cpu_kernels());
  }
}

extern "C" {

Counters* stand_in_install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator);
  c10d::TimerRegistry()->Register(c10::kCUDA, [](c10::Device) { return std::make_unique<Timer>(); });
  // Torch makes its hooks once, at import, and ranks are forked after that. So ours take that object's place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  return &counters;
}

void stand_in_set_generator(int device, c10::GeneratorImpl* generator) {
  generators.at(device) = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int stand_in_lock_pages(const char* address, size_t nbytes) { return lock_pages(address, nbytes); }
int stand_in_unlock_pages(const char* address) { return unlock_pages(address); }

void stand_in_sleep(double seconds) {
  queue_of(current_stream(cuda(current_device))).launch_sleep(seconds);
}

// FSDP2 frees and restores its unsharded parameters this way.
void stand_in_resize_storage(c10::StorageImpl* storage, size_t nbytes) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr data = device_allocator.allocate(nbytes);
  if (size_t kept = std::min(nbytes, storage->nbytes())) {
    queue_of(current_stream(storage->device())).launch([to = data.get(), from = storage->data(), kept] {
      std::memcpy(to, from, kept);
    });
  }
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(nbytes);
}

}  // extern "C"

}  // namespace stand_in
