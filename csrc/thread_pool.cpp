#include "thread_pool.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>

namespace kvfold {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two decode steps, and short enough that an idle process uses no CPU.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerYield = 512;
constexpr int kRunsPerShare = 32;  // how many long runs a pace is judged over, and how often ranges move

bool has_tasks(uint64_t range) { return static_cast<uint32_t>(range) < range >> 32; }

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : lanes_(threads), paces_(threads, {.share = 1.0 / threads}) {
  for (int thread = 0; thread <= threads; ++thread) starts_.push_back(kWhole * thread / threads);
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
  for (Lane& lane : lanes_) wake(lane);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::wake(Lane& lane) {
  if (!lane.asleep.load()) return;
  lane.asleep.store(0);
  lane.asleep.notify_one();
}

void ThreadPool::dispatch(int64_t count, Call call, const void* closure) {
  if (trace) return rehearse(count, call, closure);
  if (count <= 1 || size() == 1) {
    for (int64_t task = 0; task < count; ++task) call(closure, task, 0, task - 1);
    return;
  }
  for (int thread = size() - 1; thread >= 0; --thread) {
    const uint64_t begin = first_task(count, thread), end = first_task(count, thread + 1);
    if (begin == end) continue;
    lanes_[thread].call = call;
    lanes_[thread].closure = closure;
    lanes_[thread].range.store(begin | end << 32, std::memory_order_release);
  }
  // One fence for all the lanes lets their stores overlap. After it, a worker either sees its tasks or is seen asleep.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int thread = 1; thread < size(); ++thread) {
    if (first_task(count, thread) < first_task(count, thread + 1)) wake(lanes_[thread]);
  }
  drain(0);
  issued_ += count;
  for (int spins = 1;; ++spins) {
    int64_t finished = 0;
    for (const Lane& lane : lanes_) finished += lane.finished.load(std::memory_order_acquire);
    if (finished == issued_) break;
    spins % kSpinsPerYield ? relax() : std::this_thread::yield();
  }
  learn_paces(count);
}

void ThreadPool::rehearse(int64_t count, Call call, const void* closure) {
  const auto lap = [&] {
    const Clock::time_point start = std::exchange(trace->last, Clock::now());
    return std::chrono::duration<double>(trace->last - start).count();
  };
  const double before = lap();
  Trace::Stage& stage = trace->stages.emplace_back(Trace::Stage{before, std::vector<double>(count)});
  lap();
  for (int thread = 0; thread < size(); ++thread) {
    for (int64_t task = first_task(count, thread), previous = -1; task < first_task(count, thread + 1); ++task) {
      call(closure, task, thread, std::exchange(previous, task));
      stage.tasks[task] = lap();
    }
  }
}

// Stealing evens out one run, but a stolen task comes with nothing prefetched. So what a thread got done becomes its
// share. Each keeps a quarter of an equal share, or one that was held up for a while might never be woken again.
void ThreadPool::learn_paces(int64_t count) {
  for (int thread = 0; thread < size(); ++thread) {
    Pace& pace = paces_[thread];
    const int64_t before = std::exchange(pace.finished, lanes_[thread].finished.load(std::memory_order_relaxed));
    if (is_long(count)) pace.share += (double(pace.finished - before) / count - pace.share) / kRunsPerShare;
  }
  if (!is_long(count) || ++long_runs_ % kRunsPerShare) return;
  // Small differences are left to stealing, since a range that stays put finds its tokens in its thread's own cache.
  const bool even = std::ranges::all_of(paces_, [&](const Pace& pace) { return pace.share * size() > 0.8; });
  const auto weight = [&](const Pace& pace) { return even ? 1 : std::max(pace.share, 0.25 / size()); };
  double total = 0, sum = 0;
  for (const Pace& pace : paces_) total += weight(pace);
  for (int thread = 1; thread < size(); ++thread)
    starts_[thread] = kWhole * (sum += weight(paces_[thread - 1])) / total;
}

// A lane's call is read only after one of its tasks is won. The run cannot end before that task is reported, so a
// worker that arrives late never pairs one run's call with another's task. The caller alone visits every lane.
void ThreadPool::drain(int thread) {
  int64_t done = 0, previous = -1;
  for (int step = 0; step < size(); step += thread == 0 ? 1 : std::max(step, 1)) {
    Lane& lane = lanes_[(thread + step) % size()];
    const bool own = step == 0;
    uint64_t range = lane.range.load(std::memory_order_relaxed);
    while (has_tasks(range)) {
      const uint64_t rest = own ? range + 1 : range - (uint64_t{1} << 32);
      if (!lane.range.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      const int64_t task = own ? static_cast<uint32_t>(range) : rest >> 32;
      lane.call(lane.closure, task, thread, std::exchange(previous, task));
      ++done;
      range = rest;
    }
  }
  std::atomic<int64_t>& finished = lanes_[thread].finished;
  if (done) finished.store(finished.load(std::memory_order_relaxed) + done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  while (await_tasks(lanes_[thread])) drain(thread);
}

bool ThreadPool::await_tasks(Lane& lane) {
  Clock::time_point deadline{};
  for (int spins = 1; !has_tasks(lane.range.load(std::memory_order_relaxed)); ++spins) {
    relax();
    if (spins % kSpinsPerYield) continue;
    const Clock::time_point now = Clock::now();
    if (spins == kSpinsPerYield || busy_.load(std::memory_order_relaxed)) {
      deadline = now + kSpinTime, spins = kSpinsPerYield;
    }
    if (now < deadline) {
      std::this_thread::yield();
      continue;
    }
    lane.asleep.store(1);
    if (!stopping_ && !has_tasks(lane.range.load())) lane.asleep.wait(1);
    lane.asleep.store(0);
    if (stopping_) return false;
    spins = 0;
  }
  return true;
}

}  // namespace kvfold
