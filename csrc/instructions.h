// The instructions of kernels/instructions.py, which says what each one means. An absent option is null or zero.
#pragma once

#include <variant>
#include <vector>

#include "types.h"
#include "weight.h"

namespace kvfold {

struct Embed {
  Weight table;
  Buffer<int32_t> ids;
  Floats out;
};

struct Norm {
  Floats x, out;
  const float* gain;
  float eps;
  const float* bias;
};

enum class Function { Identity, Sigmoid, Silu, Gelu, Tanh, GeluErf };

struct Elementwise {
  // Rows this wide, such as logits, are shared among threads. Narrower ones take less time than handing them out.
  static constexpr int64_t kSpan = 16384;

  Floats x, out, factor, term;
  Function function = Function::Identity;
  float x_scale = 1, scale = 1;
  bool bounded = false;
  float low = 0, high = 0;
};

// How a gate and its up projection combine.
struct Activation {
  enum Kind { Silu, Gelu, Clamped } kind = Silu;
  float limit = 0;
};

struct Linear {
  // With Up, `out` already holds the gate. It is for a gate and an up that differ in format.
  enum class Mode { Store, Add, Gated, Up };
  static constexpr int kMaxWeights = 8;

  Floats x, out;
  Weight weights[kMaxWeights];
  int weight_count = 1;
  Mode mode = Mode::Store;
  Activation activation;
  Function function = Function::Identity;
  const float *bias = nullptr, *norm_gain = nullptr, *input_scale = nullptr;
  const int32_t* input_order = nullptr;
  float norm_eps = 0;
};

struct HeadLinear {
  Floats x, out;
  Weight weight;
};

struct Angles {
  Buffer<int32_t> positions;
  Floats cos, sin;
  const float* frequencies;
  float gain, growth;
  int64_t period;
};

struct ApplyRope {
  Floats x, cos, sin;
  bool interleaved;
};

struct Place {
  int64_t layer, group;
};

struct Append {
  Place place;
  Floats keys, values;
};

struct Seal {
  Place place;
};

struct Attend {
  Place place;
  Floats queries, latent_queries, out, lse;
  float scale, softcap;
  bool causal;
  int64_t window;
  const float *slopes, *sinks;
  Floats additive_mask;
  Buffer<uint8_t> boolean_mask;
  Buffer<int32_t> ahead;

  int64_t keys_ahead(int64_t row) const { return ahead && *ahead.at(row) > 0 ? *ahead.at(row) : 0; }
};

struct SpanAttend {
  Floats queries, keys, values, out;
  Buffer<int32_t> spans;
  float scale;
  bool exact;
};

struct Route {
  static constexpr int kMaxExperts = 4096;

  Floats logits, shares;
  Buffer<int32_t> chosen;
  const float *bias, *expert_scales;
  bool sigmoid, normalize;
  int64_t groups, top_groups, group_experts;
  float scale;
};

struct Experts {
  Floats x, shares, out;
  Buffer<int32_t> chosen;
  Weight gate, up, down;
  Activation activation;
  Floats gate_up_bias, down_bias;
};

struct Convolve {
  Place place;
  Floats x, taps, out;
  const float* bias;
  bool silu;

  int64_t state_floats() const { return (taps.rows - 1) * x.dim; }
  int64_t input_floats() const { return x.dim; }
};

struct DeltaRule {
  Place place;
  Floats queries, keys, values, decays, strengths, out;
  const float *log_rate, *decay_bias;

  int64_t state_floats() const { return values.heads * keys.dim * values.dim; }
  int64_t input_floats() const { return keys.heads * keys.dim + values.heads * (values.dim + 2); }
};

// Neighbouring instructions in which a row depends on no other row. They are fused into one pass, so that a token's
// queries and keys are normed, rotated and written to the cache while they are in L1.
using RowInstruction = std::variant<Embed, Norm, Elementwise, Angles, ApplyRope, Append, Route>;
using RowPass = std::vector<RowInstruction>;

using Stage =
    std::variant<RowPass, Elementwise, Linear, HeadLinear, Seal, Attend, SpanAttend, Experts, Convolve, DeltaRule>;

}  // namespace kvfold
