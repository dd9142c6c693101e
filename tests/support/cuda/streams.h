// Streams and events. Work is queued, and runs as late as CUDA allows: when something waits for it.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace stand_in {

constexpr c10::DeviceIndex kDevices = 2;
constexpr size_t kQueueLength = 1024;  // as on a GPU, a launch into a full queue waits

// Python reads and writes these through `_Counters` in device.py, which lists them in the same order.
struct Counters {
  std::atomic<int64_t> kernels, transfers, pageable_transfers, synchronizations;
  std::atomic<int64_t> allocated, peak, limit{INT64_MAX};
  std::atomic<int64_t> contexts;  // a bit for each device that has been used
};
inline Counters counters;

// A recursive mutex that its holder can let go of while it sleeps.
class Mutex {
 public:
  void lock() {
    if (depth_++ == 0) mutex_.lock();
  }

  void unlock() {
    if (--depth_ == 0) mutex_.unlock();
  }

  void sleep(double seconds) {
    mutex_.unlock();
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    mutex_.lock();
  }

 private:
  std::mutex mutex_;
  static inline thread_local int depth_ = 0;
};

// Guards every queue, and the table of page-locked memory. Its holder never needs the GIL.
inline Mutex mutex;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDevices> current_streams{};

inline c10::Device cuda(c10::DeviceIndex index) {
  return {c10::kCUDA, index < 0 ? current_device : index};
}

inline c10::Stream current_stream(c10::Device device) {
  device = cuda(device.index());
  return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
}

class Queue {
 public:
  // Returns the position at which `work` will have run.
  int64_t launch(std::function<void()> work) {
    std::lock_guard lock(mutex);
    waiting_.push_back(std::move(work));
    int64_t position = started_ + waiting_.size();
    run_until(position - kQueueLength);
    return position;
  }

  void run_until(int64_t position) {
    std::lock_guard lock(mutex);
    while (started_ < position || (started_ == position && sleeping_)) {
      if (sleeping_) {  // on another thread
        mutex.sleep(0.001);
        continue;
      }
      auto work = std::move(waiting_.front());
      waiting_.pop_front();
      started_++;
      work();
    }
  }

  // A long kernel. As on a GPU, it holds up no launch and no recording of an event, which keep the GIL.
  void launch_sleep(double seconds) {
    launch([this, seconds] {
      sleeping_ = true;
      mutex.sleep(seconds);
      sleeping_ = false;
    });
  }

  void run() {
    std::lock_guard lock(mutex);
    run_until(started_ + waiting_.size());
  }

  bool idle() {
    std::lock_guard lock(mutex);
    return waiting_.empty() && !sleeping_;
  }

 private:
  std::deque<std::function<void()>> waiting_;
  int64_t started_ = 0;
  bool sleeping_ = false;
};

inline auto& queues = *new std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Queue>;  // outlives every tensor

inline Queue& queue_of(c10::Stream stream) {
  std::lock_guard lock(mutex);
  counters.contexts |= 1 << stream.device_index();
  return queues[{stream.device_index(), stream.id()}];
}

inline void run_device(c10::DeviceIndex device) {
  std::lock_guard lock(mutex);
  for (auto& [key, queue] : queues) {
    if (key.first == device) queue.run();
  }
}

// One recording of an event. Recording it again does not move those who already wait for it.
struct Recording {
  Queue* queue;
  int64_t position = 0;
  std::atomic<bool> reached = false;
  std::chrono::steady_clock::time_point time;
};
using Event = std::shared_ptr<Recording>;

void record_stream(const c10::DataPtr& data, c10::Stream stream);

// What torch's device guards, `torch.Stream`, `torch.Event` and the autograd engine call.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return cuda(current_device); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = cuda(device.index()).index(); }

  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, cuda(device.index()));
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last = 0;
    return c10::Stream(c10::Stream::UNSAFE, cuda(device.index()), ++last);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto before = current_stream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return before;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    auto recording = std::make_shared<Recording>(&queue_of(stream));
    auto reach = [recording] {
      recording->time = std::chrono::steady_clock::now();
      recording->reached = true;
    };
    if (recording->queue->idle()) {
      reach();
    } else {
      recording->position = recording->queue->launch(reach);
    }
    destroyEvent(*event, 0);
    *event = new Event(recording);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (queryEvent(event)) return;
    queue_of(stream).launch([recording = of(event)] { recording->queue->run_until(recording->position); });
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return !event || of(event)->reached; }
  bool queryStream(const c10::Stream& stream) const override { return queue_of(stream).idle(); }

  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "CUDA error: device not ready");
    return std::chrono::duration<double, std::milli>(of(second)->time - of(first)->time).count();
  }

  void synchronizeEvent(void* event) const override {
    counters.synchronizations++;
    if (event) of(event)->queue->run_until(of(event)->position);
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    counters.synchronizations++;
    queue_of(stream).run();
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    counters.synchronizations++;
    counters.contexts |= 1 << cuda(device).index();
    run_device(cuda(device).index());
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }

 private:
  static Event of(void* event) { return *static_cast<Event*>(event); }
};

}  // namespace stand_in
