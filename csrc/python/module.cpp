// kvfold._native: the kernels of one instruction set, and the threads that run them.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <mutex>

#include "../kernels.h"
#include "../repack.h"
#include "recording.h"

namespace kvfold {
namespace {

using Clock = std::chrono::steady_clock;

class Machine {
 public:
  Machine(const std::string& isa, int threads) : threads_(threads) {
    for (const Isa& supported : supported_isas()) {
      if (supported.name == isa) kernels_ = supported.kernels;
    }
    require(kernels_ && threads > 0, "cannot run ", isa, " on ", threads, " threads");
  }

  ~Machine() { leave_parent(); }

  // Calls work(kernels, context) without the GIL, one caller at a time. Signals are handled at the checkpoints.
  template <class Work>
  void run(const Work& work) {
    leave_parent();
    if (!state_) state_ = std::make_unique<State>(threads_);
    nb::gil_scoped_release released;
    const std::lock_guard lock(state_->mutex);
    state_->context.checkpoint = [polled = Clock::now()]() mutable {
      if (Clock::now() - polled < std::chrono::milliseconds(100)) return;
      nb::gil_scoped_acquire acquired;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      polled = Clock::now();
    };
    const ThreadPool::Busy busy(state_->context.pool);
    work(*kernels_, state_->context);
  }

  // Calls `work`, and returns each of its stages: the seconds before it, and those of its tasks.
  std::vector<std::pair<double, std::vector<double>>> trace(const nb::callable& work) {
    Trace trace;
    const auto attach = [&](Trace* target) {
      run([&](const Kernels&, Context& context) { context.pool.trace = target; });
    };
    attach(&trace);
    try {
      work();
    } catch (...) {
      attach(nullptr);
      throw;
    }
    attach(nullptr);
    std::vector<std::pair<double, std::vector<double>>> stages;
    for (Trace::Stage& stage : trace.stages) stages.emplace_back(stage.before, std::move(stage.tasks));
    return stages;
  }

 private:
  struct State {
    explicit State(int threads) : context(threads) {}
    Context context;
    std::mutex mutex;
    pid_t process = getpid();
  };

  // A forked child has none of the workers, and perhaps a held lock, so it can neither use nor destroy this state.
  void leave_parent() {
    if (state_ && state_->process != getpid()) static_cast<void>(state_.release());
  }

  const Kernels* kernels_ = nullptr;
  int threads_;
  std::unique_ptr<State> state_;
};

class Program {
 public:
  Program(Machine& machine, nb::tuple instructions)
      : machine_(machine), instructions_(std::move(instructions)), recording_(instructions_) {}

  void run(int64_t rows, const nb::sequence& sources) {
    require(rows >= 0 && rows <= recording_.capacity, "cannot run ", rows, " rows: a buffer has only ",
            recording_.capacity);
    const nb::tuple held(sources);
    std::vector<AnyBatch> batches;
    for (nb::handle source : held) batches.push_back(read_batch(source));
    check_run(recording_.stages, rows, batches);
    machine_.run(
        [&](const Kernels& kernels, Context& context) { kernels.run(context, recording_.stages, rows, batches); });
  }

 private:
  Machine& machine_;
  nb::tuple instructions_;  // keeps the tensors alive
  Recording recording_;
};

// Matrix `index` of a stack, which must have `count` rows from `start`.
Weight matrix_with_rows(const Weight& weight, int64_t index, int64_t start, int64_t count) {
  require(start % kPanel == 0, "rows must start on a multiple of ", kPanel, ", not ", start);
  require(index >= 0 && index < weight.stack, "index ", index, " is not among the weight's ", weight.stack,
          " matrices");
  require(start >= 0 && start <= weight.rows - count, count, " rows from ", start, " do not fit in ", weight.rows);
  return weight.matrix(index);
}

void quantize_rows(Machine& machine, nb::handle target, int64_t index, int64_t start, nb::handle floats) {
  const Weight weight = read_weight(target);
  require(weight.format.plain(), "only plain formats are quantized here");
  const auto [element, dtype] = has_dtype(floats, "bfloat16")  ? std::pair{Element::BF16, "bfloat16"}
                                : has_dtype(floats, "float16") ? std::pair{Element::F16, "float16"}
                                                               : std::pair{Element::F32, "float32"};
  FloatRows rows{element, Tensor(floats, "the block of rows", dtype, {kAny, weight.columns}).buffer<uint8_t>()};
  rows.numbers.dim *= bits(element) / 8, rows.numbers.row_stride *= bits(element) / 8;
  const Weight matrix = matrix_with_rows(weight, index, start, rows.numbers.rows);
  machine.run([&](const Kernels& kernels, Context& context) { kernels.quantize_rows(context, matrix, start, rows); });
}

// `fields` has the bytes of each tensor of a `Quantized`, by name.
template <bool kWrite>
void move_rows(Machine& machine, nb::handle source, int64_t index, int64_t start, nb::dict fields) {
  const Weight weight = read_weight(source);
  const WeightFormat& format = weight.format;
  const auto field = [&](const char* name, int64_t rows, int64_t bytes) {
    return Tensor(fields.attr("get")(name), name, "uint8", {rows, bytes}).buffer<uint8_t>();
  };
  const int64_t width = format.group ? format.padded(weight.columns) : weight.columns;
  QuantizedRows rows{field("codes", kAny, width * std::max(format.bits / 8, 1))};
  const int64_t count = rows.codes.rows;
  if (format.group) {
    const int64_t groups = width / format.group, float_bytes = width / format.sharing_floats() * format.scale_size();
    const bool offsets = format.offset == WeightFormat::Offset::Float;
    rows.scales = field("scales", count, float_bytes);
    if (offsets) rows.offsets = field("offsets", count, float_bytes);
    if (format.offset == WeightFormat::Offset::Code) rows.zeros = field("zeros", count, groups);
    if (format.block) rows.scale_factors = field("scale_factors", count, groups);
    if (format.block && offsets) rows.offset_factors = field("offset_factors", count, groups);
  }
  const Weight matrix = matrix_with_rows(weight, index, start, count);
  machine.run([&](const Kernels& kernels, Context& context) {
    (kWrite ? kernels.write_rows : kernels.read_rows)(context, matrix, start, rows);
  });
}

// A view of a contiguous NumPy vector, which the caller keeps alive.
template <class T>
std::span<const T> read_vector(nb::handle source, const char* name) {
  nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu> array;
  require(nb::try_cast(source, array, false), name, " must be a contiguous vector of ", 8 * sizeof(T), "-bit integers");
  return {array.data(), array.size()};
}

Packing read_packing(nb::handle source) {
  const nb::object maps = source.attr("bit_maps"), table = source.attr("scale_table");
  const auto field = [&](const char* name) -> Packing::BitMap {
    const nb::object map = maps.attr("get")(name);
    if (map.is_none()) return {};
    return {read_vector<int32_t>(map.attr("sources"), name), read_vector<uint8_t>(map.attr("inverted"), name)};
  };
  return {.columns = nb::cast<int64_t>(source.attr("columns")),
          .sizes = nb::cast<std::vector<int64_t>>(source.attr("sizes")),
          .codes = field("codes"),
          .scales = field("scales"),
          .offsets = field("offsets"),
          .zeros = field("zeros"),
          .scale_factors = field("scale_factors"),
          .offset_factors = field("offset_factors"),
          .scale_table = table.is_none() ? std::span<const uint16_t>() : read_vector<uint16_t>(table, "scale_table")};
}

void write_packed(Machine& machine, nb::handle target, int64_t index, int64_t start, nb::handle description,
                  nb::tuple arrays, nb::handle numbers) {
  const Packing packing = read_packing(description);
  std::vector<Buffer<const uint8_t>> planes;
  for (nb::handle source : arrays) {
    nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu> plane;
    require(nb::try_cast(source, plane, false), "a plane must be a contiguous uint8 array with 2 axes");
    const int64_t rows = plane.shape(0), bytes = plane.shape(1);
    planes.push_back({plane.data(), rows, 1, bytes, bytes, 0});
  }
  const auto rows = read_vector<int64_t>(numbers, "rows");
  const Weight matrix = matrix_with_rows(read_weight(target), index, start, rows.size());
  machine.run([&](const Kernels&, Context& context) { repack_rows(context, matrix, start, packing, planes, rows); });
}

// Up to `count` strings of UTF-8, each after its length in 64 bits, and the bytes that they took. It stops at the first
// that is not whole.
std::pair<nb::list, size_t> read_strings(nb::handle source, size_t count) {
  const auto bytes = read_vector<uint8_t>(source, "bytes");
  nb::list strings;
  size_t at = 0;
  for (uint64_t size; count > 0 && bytes.size() - at >= sizeof size; --count, at += sizeof size + size) {
    std::memcpy(&size, &bytes[at], sizeof size);
    if (size > bytes.size() - at - sizeof size) break;
    const char* text = reinterpret_cast<const char*>(bytes.data() + at + sizeof size);
    const nb::object string = nb::steal(PyUnicode_DecodeUTF8(text, size, "replace"));
    if (!string.is_valid()) throw nb::python_error();
    strings.append(string);
  }
  return {strings, at};
}

// Writes a zero to each page, without the GIL, until another thread sets the byte `stop`.
void touch_pages(nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu> memory,
                 nb::ndarray<uint8_t, nb::shape<1>, nb::device::cpu> stop) {
  const nb::gil_scoped_release released;
  const size_t page = getpagesize();
  for (size_t at = 0; at < memory.size() && !__atomic_load_n(stop.data(), __ATOMIC_RELAXED); at += page)
    memory.data()[at] = 0;
}

// The median of a few tries of each limit: bytes read a second, and int8 operations a second.
std::pair<double, double> limits(Machine& machine, nb::handle memory) {
  const Tensor bytes(memory, "memory", "uint8", {kAny});
  std::array<double, 7> read, multiplied;
  const auto rate = [](const auto& work) {
    const auto start = Clock::now();
    const double amount = work();
    return amount / std::chrono::duration<double>(Clock::now() - start).count();
  };
  machine.run([&](const Kernels& kernels, Context& context) {
    const std::span span(static_cast<const uint8_t*>(bytes.data), bytes.shape[0]);
    for (size_t attempt = 0; attempt < read.size(); ++attempt) {
      read[attempt] = rate([&] { return kernels.read_memory(context, span); });
      multiplied[attempt] = rate([&] { return kernels.multiply_int8(context); });
    }
  });
  std::ranges::sort(read);
  std::ranges::sort(multiplied);
  return {read[read.size() / 2], multiplied[read.size() / 2]};
}

}  // namespace
}  // namespace kvfold

NB_MODULE(_native, module) {
  using namespace kvfold;
  using namespace nb::literals;

  nb::set_leak_warnings(false);  // back ends live as long as the process
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Invalid& error) {
      PyErr_SetString(nb::module_::import_("kvfold.errors").attr("KvfoldError").ptr(), error.what());
    }
  });

  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });
  module.def("matrix_bytes", [](nb::handle format, int64_t rows, int64_t columns) {
    return Weight(read_format(format), rows, columns).matrix_bytes();
  });
  module.def("read_strings", read_strings);
  module.def("touch_pages", touch_pages, "memory"_a.noconvert(), "stop"_a.noconvert());
  nb::class_<Machine>(module, "Machine")
      .def(nb::init<const std::string&, int>())
      .def("quantize_rows", quantize_rows)
      .def("write_rows", move_rows<true>)
      .def("write_packed", write_packed)
      .def("read_rows", move_rows<false>)
      .def("limits", limits)
      .def("trace", &Machine::trace);
  nb::class_<Program>(module, "Program")
      .def(nb::init<Machine&, nb::tuple>(), nb::keep_alive<1, 2>())
      .def("__call__", &Program::run, "rows"_a, "batches"_a = nb::tuple());
}
