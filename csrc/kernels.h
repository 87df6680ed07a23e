// What each instruction set's build of the kernels offers, and what it runs with.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "instructions.h"
#include "thread_pool.h"

namespace kvfold {

// Memory that outlives a call so that the next needn't allocate. Growing it discards its contents.
class Scratch {
 public:
  template <class T>
  T* get(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), kLine);
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kLine) Line {
    uint8_t bytes[kLine];
  };
  std::vector<Line> lines_;
};

struct Context {
  explicit Context(int threads) : pool(threads) {}

  // Equal areas of `count` elements, one for each thread.
  template <class T>
  Buffer<T> per_thread(int64_t count) {
    const int64_t stride = round_up(count, 2 * kLine);
    return {local.get<T>(stride * pool.size()), pool.size(), 1, count, stride, 0};
  }

  ThreadPool pool;
  Scratch local, shared, chunks, choices, experts;
  std::function<void()> checkpoint = [] {};  // called between pieces of work; it throws to abandon the run
};

// All arguments have been checked (checks.h), so kernels trust every shape and index.
struct Kernels {
  void (*run)(Context&, std::span<const Stage>, int64_t rows, std::span<const AnyBatch>);
  void (*quantize_rows)(Context&, const Weight&, int64_t start, const FloatRows&);  // to a plain format
  void (*write_rows)(Context&, const Weight&, int64_t start, const QuantizedRows&);
  void (*read_rows)(Context&, const Weight&, int64_t start, const QuantizedRows&);
  double (*read_memory)(Context&, std::span<const uint8_t>);  // returns the bytes that it read
  double (*multiply_int8)(Context&);                          // returns the operations that it did
};

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// Those that this CPU can run, fastest first.
std::vector<Isa> supported_isas();

}  // namespace kvfold
