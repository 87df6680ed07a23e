#include "thread_pool.h"

#include <chrono>
#include <string>
#include <system_error>

namespace kvfold {
namespace {

// Long enough to bridge the Python between two decode steps, and short enough that an idle process uses no CPU.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerYield = 512;

bool has_tasks(uint64_t range) { return static_cast<uint32_t>(range) < range >> 32; }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : lanes_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (const std::system_error& error) {
    stop();
    throw Invalid("cannot start " + std::to_string(threads) + " threads: " + error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++alarm_;
  alarm_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int64_t count, Call call, const void* closure) {
  if (count <= 1 || size() == 1) {
    for (int64_t task = 0; task < count; ++task) call(closure, task, 0);
    return;
  }
  for (int thread = size() - 1; thread >= 0; --thread) {
    const uint64_t begin = first_task(count, thread), end = first_task(count, thread + 1);
    if (begin == end) continue;
    lanes_[thread].call = call;
    lanes_[thread].closure = closure;
    lanes_[thread].range.store(begin | end << 32);
  }
  if (sleepers_.load() > 0) {
    ++alarm_;
    alarm_.notify_all();
  }
  expected_ += count - drain(0);
  for (int spins = 1; finished_.load(std::memory_order_acquire) != expected_; ++spins) {
    spins % kSpinsPerYield ? relax() : std::this_thread::yield();
  }
}

// A lane's call is read only after one of its tasks is won. The run cannot end before that task is reported, so a
// worker that arrives late never pairs one run's call with another's task.
int64_t ThreadPool::drain(int thread) {
  int64_t done = 0;
  for (int step = 0; step < size(); ++step) {
    Lane& lane = lanes_[(thread + step) % size()];
    const bool own = step == 0;
    uint64_t range = lane.range.load(std::memory_order_relaxed);
    while (has_tasks(range)) {
      const uint64_t rest = own ? range + 1 : range - (uint64_t{1} << 32);
      if (!lane.range.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      lane.call(lane.closure, own ? static_cast<uint32_t>(range) : rest >> 32, thread);
      ++done;
      range = rest;
    }
  }
  return done;
}

void ThreadPool::work(int thread) {
  while (await_tasks(thread)) {
    if (const int64_t done = drain(thread)) finished_.fetch_add(done, std::memory_order_release);
  }
}

bool ThreadPool::await_tasks(int thread) {
  const std::atomic<uint64_t>& range = lanes_[thread].range;
  std::chrono::steady_clock::time_point deadline{};
  for (int spins = 1; !has_tasks(range.load(std::memory_order_relaxed)); ++spins) {
    relax();
    if (spins % kSpinsPerYield) continue;
    const auto now = std::chrono::steady_clock::now();
    if (spins == kSpinsPerYield) deadline = now + kSpinTime;
    if (now < deadline) {
      std::this_thread::yield();
      continue;
    }
    const uint32_t alarm = alarm_.load();
    ++sleepers_;
    if (!stopping_ && !has_tasks(range.load())) alarm_.wait(alarm);
    --sleepers_;
    if (stopping_) return false;
    spins = 0;
  }
  return true;
}

}  // namespace kvfold
