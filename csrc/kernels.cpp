// The kernels, compiled once for each instruction set: KVFOLD_ISA names the namespace, and KVFOLD_LAYER its header.
//
// The target is set by a pragma below the shared headers, not by compiler flags. With flags, this file's copy of an
// inline function such as std::vector's could be the one that the linker keeps, and would crash an older CPU.
#include "kernels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numbers>
#include <numeric>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define KVFOLD_STRING(x) #x
#define KVFOLD_PRAGMA(x) _Pragma(KVFOLD_STRING(x))

#if defined(KVFOLD_TARGET) && defined(__clang__)
#define KVFOLD_PUSH(t) KVFOLD_PRAGMA(clang attribute push(__attribute__((target(t))), apply_to = function))
KVFOLD_PUSH(KVFOLD_TARGET)
#elif defined(KVFOLD_TARGET)
#define KVFOLD_PUSH(t) _Pragma("GCC push_options") KVFOLD_PRAGMA(GCC target(t))
KVFOLD_PUSH(KVFOLD_TARGET)
#endif

#define KVFOLD_INLINE inline __attribute__((always_inline))
#define KVFOLD_UNROLL _Pragma("GCC unroll 16")

namespace kvfold::KVFOLD_ISA {
namespace {

// In order of dependence.
// clang-format off
#include KVFOLD_LAYER
#include "simd/vector.h"
#include "kernels/elements.h"
#include "kernels/functions.h"
#include "kernels/panels.h"
#include "kernels/weights.h"
#include "kernels/activations.h"
#include "kernels/linear_tiles.h"
#include "kernels/q4_k.h"
#include "kernels/coarse_scales.h"
#include "kernels/unpacking.h"
#include "kernels/linear.h"
#include "kernels/upcoming.h"
#include "kernels/linear_stages.h"
#include "kernels/experts.h"
#include "kernels/fitting.h"
#include "kernels/pages.h"
#include "kernels/rows.h"
#include "kernels/page_product.h"
#include "kernels/attention_block.h"
#include "kernels/attention.h"
#include "kernels/span_attention.h"
#include "kernels/scan.h"
#include "kernels/convolve.h"
#include "kernels/delta_rule.h"
#include "kernels/limits.h"
// clang-format on

void run(Context& context, std::span<const Stage> stages, int64_t rows, std::span<const AnyBatch> batches) {
  std::vector<AttendPlan> plans;
  for (const Stage& stage : stages) {
    const Upcoming upcoming{{&stage + 1, stages.data() + stages.size()}, batches};
    if (auto* op = std::get_if<Linear>(&stage)) linear(context, *op, rows, upcoming);
    if (auto* op = std::get_if<RowPass>(&stage)) row_pass(context, *op, rows, batches);
    if (auto* op = std::get_if<Seal>(&stage)) seal(context, *op, std::get<Batch>(batches[op->place.group]));
    if (auto* op = std::get_if<Attend>(&stage)) attend(context, *op, std::get<Batch>(batches[op->place.group]), plans);
    if (auto* op = std::get_if<SpanAttend>(&stage)) span_attend(context, *op, rows);
    if (auto* op = std::get_if<HeadLinear>(&stage)) head_linear(context, *op, rows);
    if (auto* op = std::get_if<Experts>(&stage)) experts(context, *op, rows, upcoming);
    if (auto* op = std::get_if<Elementwise>(&stage)) wide_elementwise(context, *op, rows);
    if (auto* op = std::get_if<Convolve>(&stage))
      convolve(context, *op, std::get<StateBatch>(batches[op->place.group]));
    if (auto* op = std::get_if<DeltaRule>(&stage))
      delta_rule(context, *op, std::get<StateBatch>(batches[op->place.group]));
    context.checkpoint();
  }
}

}  // namespace

extern const Kernels kernels;
const Kernels kernels{run, quantize_rows, transfer_rows<true>, transfer_rows<false>, read_memory, multiply_int8};

}  // namespace kvfold::KVFOLD_ISA

#if defined(KVFOLD_TARGET) && defined(__clang__)
#pragma clang attribute pop
#elif defined(KVFOLD_TARGET)
#pragma GCC pop_options
#endif
