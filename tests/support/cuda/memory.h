// Device memory, which is host memory with a limit, and page-locked memory, which is a table of addresses.
#pragma once

#include <c10/core/Allocator.h>

#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "streams.h"

namespace stand_in {

constexpr size_t kAlignment = 512;
constexpr int kPoison = 0xEE;  // in memory that is new, or freed

inline void* allocate_aligned(size_t nbytes) {
  return nbytes ? std::aligned_alloc(kAlignment, (nbytes + kAlignment - 1) / kAlignment * kAlignment) : nullptr;
}

struct Block {
  void* data;
  size_t nbytes;
  Queue* owner;
  std::vector<Queue*> other_users;  // by `record_stream`
};

// As in torch's caching allocator, a freed block goes to the next allocation on its own stream. So it is safe for the
// work that this stream has queued or waited for by then, and for no other.
inline auto& freed_blocks = *new std::map<Queue*, std::vector<Block>>;

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard lock(mutex);
  counters.allocated -= block->nbytes;
  for (Queue* user : block->other_users) user->run();
  if (block->data) freed_blocks[block->owner].push_back(*block);
}

inline void overwrite_freed_blocks(Queue& queue) {
  for (const Block& block : std::exchange(freed_blocks[&queue], {})) {
    queue.launch([block] {
      std::memset(block.data, kPoison, block.nbytes);
      std::free(block.data);
    });
  }
}

inline void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  std::lock_guard lock(mutex);
  if (auto* block = data.cast_context<Block>(&free_block)) block->other_users.push_back(&queue_of(stream));
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    std::lock_guard lock(mutex);
    int64_t total = counters.allocated + nbytes;
    TORCH_CHECK_WITH(
        OutOfMemoryError, !nbytes || total <= counters.limit, "CUDA out of memory. Tried to allocate ", nbytes, " bytes");
    counters.allocated += nbytes;
    counters.peak = std::max(counters.peak.load(), total);
    void* data = allocate_aligned(nbytes);
    if (data) std::memset(data, kPoison, nbytes);
    c10::Device device = cuda(current_device);
    Queue& queue = queue_of(current_stream(device));
    overwrite_freed_blocks(queue);
    return {data, new Block{data, nbytes, &queue}, &free_block, device};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};
inline auto& device_allocator = *new DeviceAllocator;

inline auto& page_locked = *new std::map<const char*, size_t>;  // address -> bytes

inline bool is_page_locked(const void* data, size_t nbytes = 1) {
  std::lock_guard lock(mutex);
  auto* address = static_cast<const char*>(data);
  auto after = page_locked.upper_bound(address);
  return after != page_locked.begin() && address + nbytes <= std::prev(after)->first + std::prev(after)->second;
}

// These two return the status of `cudaHostRegister` and `cudaHostUnregister`.
inline int lock_pages(const char* address, size_t nbytes) {
  std::lock_guard lock(mutex);
  counters.contexts |= 1 << current_device;
  if (!nbytes) return 1;  // cudaErrorInvalidValue
  for (auto [start, size] : page_locked) {
    if (address < start + size && start < address + nbytes) return 712;  // cudaErrorHostMemoryAlreadyRegistered
  }
  page_locked[address] = nbytes;
  return 0;
}

inline int unlock_pages(const char* address) {
  std::lock_guard lock(mutex);
  counters.contexts |= 1 << current_device;
  return page_locked.erase(address) ? 0 : 713;  // cudaErrorHostMemoryNotRegistered
}

// For `pin_memory=True`. Like torch's own, it does not give away a block that a queued copy still uses.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = allocate_aligned(nbytes);
    if (data) {
      std::memset(data, kPoison, nbytes);
      lock_pages(static_cast<char*>(data), nbytes);
    }
    return {data, data, &release, c10::kCPU};
  }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    for (auto& [key, queue] : queues) queue.run();
    page_locked.erase(static_cast<char*>(data));
    std::free(data);
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};
inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace stand_in
