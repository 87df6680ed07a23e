// Drives the thread pool under ThreadSanitizer. Tasks touch plain memory, so any missing order between them is a
// report.
#include <algorithm>
#include <cstdio>
#include <optional>
#include <random>

#include "thread_pool.h"

using namespace kvfold;
using namespace std::chrono_literals;

namespace {

// Each task reads what another wrote in the run before, and writes to its thread's own place.
bool every_task_runs_once(int threads) {
  ThreadPool pool(threads);
  std::mt19937 generator(0);
  std::vector<int64_t> before(400), after(400), by_thread(threads);
  int64_t issued = 0;
  for (int run = 1; run <= 3000; ++run) {
    if (run % 100 == 0) std::this_thread::sleep_for(5ms);  // the workers fall asleep
    std::optional<ThreadPool::Busy> busy;
    if (run % 3) busy.emplace(pool);
    const int64_t count = generator() % (run % 2 ? 400 : 2 * threads);
    std::ranges::fill(before, run), std::ranges::fill(after, 0);
    pool.run(count, [&](int64_t task, int thread) {
      after[task] += before[count - 1 - task], ++by_thread[thread];
      if (task % 16 == 0) std::this_thread::yield();  // so that workers get a turn on few cores
    });
    issued += count;
    if (std::ranges::count(after, run) != count) return false;
  }
  for (int64_t tasks : by_thread) issued -= tasks;
  return issued == 0 && std::ranges::count(by_thread, 0) == 0;
}

// A task that is told of a previous one relies on what that one left.
bool a_task_knows_the_one_before(int threads) {
  ThreadPool pool(threads);
  std::atomic<bool> right = true;
  for (int run = 0; run < 1000; ++run) {
    std::vector<int64_t> last(threads, -1);
    pool.run_chained(run % 100, [&](int64_t task, int thread, int64_t previous) {
      if (previous != last[thread]) right = false;
      last[thread] = task;
      if (task % 16 == 0) std::this_thread::yield();
    });
  }
  return right;
}

bool a_slow_thread_gets_less() {
  ThreadPool pool(4);
  for (int run = 0; run < 100; ++run)
    pool.run(32, [](int64_t, int thread) { std::this_thread::sleep_for(thread == 2 ? 2ms : 400us); });
  return pool.first_task(1000, 3) - pool.first_task(1000, 2) < 170;
}

}  // namespace

int main() {
  const bool once = every_task_runs_once(16) && every_task_runs_once(3), paced = a_slow_thread_gets_less();
  std::printf("every task runs once: %s\na slow thread gets less: %s\n", once ? "yes" : "NO", paced ? "yes" : "NO");
  const bool chained = a_task_knows_the_one_before(1) && a_task_knows_the_one_before(5);
  std::printf("a task knows the one before: %s\n", chained ? "yes" : "NO");
  return !(once && paced && chained);
}
