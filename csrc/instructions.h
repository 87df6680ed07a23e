// The instructions of kernels/instructions.py, which says what each one means. An absent option is null or zero.
#pragma once

#include <variant>
#include <vector>

#include "types.h"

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
};

struct Linear {
  enum class Mode { Store, Add, Gated };
  static constexpr int kMaxWeights = 8;

  Floats x, out;
  Weight weights[kMaxWeights];
  int weight_count = 1;
  Mode mode = Mode::Store;
  const float *bias = nullptr, *norm_gain = nullptr, *input_scale = nullptr;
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
  float gain;
};

struct Rope {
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
};

struct Route {
  static constexpr int kMaxExperts = 4096;

  Floats logits, shares;
  Buffer<int32_t> chosen;
  const float* bias;
  bool sigmoid, normalize;
  int64_t groups, top_groups, group_experts;
  float scale;
};

struct Experts {
  Floats x, shares, out;
  Buffer<int32_t> chosen;
  Weight gate, up, down;
};

// Neighbouring instructions in which a row depends on no other row. They are fused into one pass, so that a token's
// queries and keys are normed, rotated and written to the cache while they are in L1.
using RowInstruction = std::variant<Embed, Norm, Angles, Rope, Append, Route>;
using RowPass = std::vector<RowInstruction>;

using Stage = std::variant<RowPass, Linear, HeadLinear, Seal, Attend, Experts>;

}  // namespace kvfold
