// A fork-join pool for stages that last microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "types.h"

namespace kvfold {

// Each thread gets a contiguous range of the tasks, so that it streams through adjacent memory, and when that is done
// takes tasks from the far end of the others' ranges. The caller works too, and waits for tasks, never for threads: a
// worker that is asleep or descheduled delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(lanes_.size()); }

  // Calls body(task, thread) for each task below `count`. It must not throw. One caller at a time.
  template <class Body>
  void run(int64_t count, const Body& body) {
    const Call call = [](const void* closure, int64_t task, int thread) {
      (*static_cast<const Body*>(closure))(task, thread);
    };
    dispatch(count, call, &body);
  }

  // The first task that `thread` will take in a run of `count` tasks.
  int64_t first_task(int64_t count, int thread) const { return ceil_div(count * thread, size()); }

 private:
  using Call = void (*)(const void*, int64_t, int);

  // A worker learns of new work, and all about it, from this one cache line.
  struct alignas(2 * kLine) Lane {
    std::atomic<uint64_t> range{0};  // next task in the low half, end in the high half
    Call call = nullptr;
    const void* closure = nullptr;
  };

  void dispatch(int64_t count, Call call, const void* closure);
  int64_t drain(int thread);
  void work(int thread);
  bool await_tasks(int thread);
  void stop();

  std::vector<Lane> lanes_;
  std::vector<std::thread> workers_;
  alignas(2 * kLine) std::atomic<int64_t> finished_{0};  // tasks that workers have done, over the pool's life
  alignas(2 * kLine) int64_t expected_ = 0;
  alignas(2 * kLine) std::atomic<int> sleepers_{0};
  std::atomic<uint32_t> alarm_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace kvfold
