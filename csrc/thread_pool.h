// A fork-join pool for stages that last microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "types.h"

namespace kvfold {

// What a pool would have been asked to do, for replaying on more threads than the machine has.
struct Trace {
  struct Stage {
    double before;              // seconds in which the caller worked alone
    std::vector<double> tasks;  // the seconds of each
  };
  std::vector<Stage> stages;
  std::chrono::steady_clock::time_point last = std::chrono::steady_clock::now();
};

// Each thread gets a contiguous range of the tasks, so that it streams through adjacent memory, and when that is done
// takes tasks from the far end of others' ranges. The caller works too, and waits for tasks, never for threads: a
// worker that is asleep or descheduled delays nobody.
//
// No cache line is written by all threads. A worker learns of work, reports it and sleeps through lines of its own, and
// looks into only log2(threads) other ranges. The ranges follow each thread's recent pace, so a slow core gets less.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(lanes_.size()); }

  // Calls body(task, thread) for each task below `count`. It must not throw. One caller at a time.
  template <class Body>
  void run(int64_t count, const Body& body) {
    run_chained(count, [body](int64_t task, int thread, int64_t) { body(task, thread); });
  }

  // Calls body(task, thread, previous), where `previous` is the thread's last task in this run, or -1. So a task can
  // use what that one left in the thread's own memory.
  template <class Body>
  void run_chained(int64_t count, const Body& body) {
    const Call call = [](const void* closure, int64_t task, int thread, int64_t previous) {
      (*static_cast<const Body*>(closure))(task, thread, previous);
    };
    dispatch(count, call, &body);
  }

  // The first task that `thread` will take in a run of `count` tasks.
  int64_t first_task(int64_t count, int thread) const {
    return is_long(count) ? (count * starts_[thread] + kWhole / 2) / kWhole : ceil_div(count * thread, size());
  }

  // While one lives, workers that a stage leaves idle stay awake for the next.
  class Busy {
   public:
    explicit Busy(ThreadPool& pool) : pool_(pool) { pool.busy_.store(!pool.trace, std::memory_order_relaxed); }
    ~Busy() { pool_.busy_.store(false, std::memory_order_relaxed); }

   private:
    ThreadPool& pool_;
  };

  Trace* trace = nullptr;  // if set, the caller runs every task itself, and times it

 private:
  using Call = void (*)(const void*, int64_t, int, int64_t);
  static constexpr int64_t kWhole = 1 << 16;

  struct Lane {
    alignas(2 * kLine) std::atomic<uint64_t> range{0};  // next task in the low half, end in the high half
    Call call = nullptr;
    const void* closure = nullptr;
    alignas(2 * kLine) std::atomic<int64_t> finished{0};  // tasks that the lane's thread has done, in the pool's life
    std::atomic<int> asleep{0};
  };

  // The caller's own notes on a thread. It writes them at every run, so they share no line with anything else.
  struct alignas(2 * kLine) Pace {
    int64_t finished = 0;
    double share = 0;  // of the tasks of recent long runs
  };

  // A run with fewer tasks is shared equally, since rounding would leave threads with none.
  bool is_long(int64_t count) const { return count >= 4 * size(); }

  void dispatch(int64_t count, Call call, const void* closure);
  void rehearse(int64_t count, Call call, const void* closure);
  void learn_paces(int64_t count);
  void drain(int thread);
  void work(int thread);
  bool await_tasks(Lane& lane);
  void wake(Lane& lane);
  void stop();

  std::vector<Lane> lanes_;
  std::vector<std::thread> workers_;
  std::vector<int64_t> starts_;  // where each thread's range begins, out of kWhole, and then the end
  std::atomic<bool> stopping_{false};
  alignas(2 * kLine) std::atomic<bool> busy_{false};
  alignas(2 * kLine) std::vector<Pace> paces_;
  int64_t issued_ = 0, long_runs_ = 0;
};

}  // namespace kvfold
