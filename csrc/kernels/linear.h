// Linears: norm and quantize a block of tokens, multiply it by each pair of panels, and finish the outputs in place.

KVFOLD_INLINE float inverse_rms(const float* x, int64_t count, float eps) {
  F squares{};
  for (int64_t i = 0; i < count; i += kWidth) {
    const F value = load_some(x + i, count - i);
    squares = fma(value, value, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) / static_cast<float>(count) + eps);
}

KVFOLD_INLINE void quantize_activations(const F (&x)[kGroup / kWidth], ActivationGroup& group) {
  F peak = abs(x[0]);
  for (int v = 1; v < kGroup / kWidth; ++v) peak = max(peak, abs(x[v]));
  const float top = std::max(max_lanes(peak), 1e-30f), inverse = 127 / top;
  F total{};
  for (int v = 0; v < kGroup / kWidth; ++v) {
    const F levels = x[v] * inverse + 0x1.8p23f;  // rounded, with the code in the low byte
    store_u8(group.codes + v * kWidth, (I)levels);
    total += levels - 0x1.8p23f;
  }
  // A NaN or an infinity has no code, so it reaches the outputs through the scale.
  const float sum = sum_lanes(total);
  const int32_t whole = static_cast<int16_t>(round_to_int(splat(sum))[0]);
  group.scale = top * (1.0f / 127) + sum * 0;
  group.int4_start = -8 * whole;
  group.int8_start = (kByteBias - 128) * whole;
}

class LinearJob {
 public:
  explicit LinearJob(const Linear& op) : op_(op), groups_(op.weights[0].groups()) {
    for (int w = 0; w < op.weight_count; ++w) {
      (is_integer(op.weights[w].element) ? integers_ : floats_) = true;
      tasks_ += gated() ? (w == 0) * op.weights[w].panels() : ceil_div(op.weights[w].panels(), 2);
    }
  }

  // Tokens whose activations fill about a third of L2. Each such block reads the weights once.
  int64_t block_tokens() const {
    constexpr int64_t kBlockBytes = 320 << 10;
    return kLinearTokens * std::max<int64_t>(8, kBlockBytes / (kLinearTokens * bytes_per_token()));
  }
  int64_t bytes_per_token() const { return groups_ * (integers_ * sizeof(ActivationGroup) + floats_ * kGroup * sizeof(float)); }
  int64_t tiles() const { return ceil_div(count_, kLinearTokens); }
  int64_t tasks() const { return tasks_; }

  void start_block(int64_t first, int64_t count, uint8_t* scratch) {
    first_ = first, count_ = count;
    numbers_ = reinterpret_cast<float*>(scratch);
    codes_ = reinterpret_cast<ActivationGroup*>(numbers_ + floats_ * count * groups_ * kGroup);
  }

  void prepare(int64_t tile) const {
    const int64_t begin = tile * kLinearTokens, tokens = tile_tokens(begin), columns = op_.x.dim, groups = groups_;
    const float *gain = op_.norm_gain, *scale = op_.input_scale;
    for (int64_t t = 0; t < tokens; ++t) {
      const float* row = op_.x.at(first_ + begin + t);
      const float norm = gain ? inverse_rms(row, columns, op_.norm_eps) : 1;
      ActivationGroup* codes = integers_ ? codes_ + begin * groups + t : nullptr;
      float* numbers = floats_ ? numbers_ + (begin * groups + t) * kGroup : nullptr;
      const auto one_group = [&](int64_t group, int64_t count) __attribute__((always_inline)) {
        F x[kGroup / kWidth];
        KVFOLD_UNROLL
        for (int v = 0; v < kGroup / kWidth; ++v) {
          const int64_t at = group * kGroup + std::min<int64_t>(v * kWidth, count), left = count - v * kWidth;
          x[v] = load_some(row + at, left);
          if (gain) x[v] = x[v] * norm * load_some(gain + at, left);
          if (scale) x[v] *= load_some(scale + at, left);
          if (numbers) store(numbers + group * tokens * kGroup + v * kWidth, x[v]);
        }
        if (codes) quantize_activations(x, codes[group * tokens]);
      };
      for (int64_t group = 0; group < columns / kGroup; ++group) one_group(group, kGroup);
      if (columns % kGroup) one_group(groups - 1, columns % kGroup);
    }
  }

  // A task is two neighbouring panels of one weight or, when gated, the same panel of gate and up.
  void multiply(int64_t task, int64_t first_tile, int64_t end_tile) const {
    if (first_tile == end_tile) return;
    const Weight* weight = op_.weights;
    int64_t base = 0;  // the weight's first column in the output
    for (; !gated() && task >= ceil_div(weight->panels(), 2); base += weight->rows, ++weight) {
      task -= ceil_div(weight->panels(), 2);
    }
    const int64_t stride = gated() ? 1 : 2, panel = task * stride;
    const uint8_t* second = gated() ? weight[1].panel(panel) : weight->panel(std::min(panel + 1, weight->panels() - 1));
    PanelPair pair{{weight->panel(panel), second}, groups_, weight->scale_bytes(), stride * weight->panel_bytes(), 0};
    const int64_t column = base + panel * kPanel, width = std::min(stride * kPanel, weight->rows - panel * kPanel);

    with_weight_element(weight->element, [&](auto element) {
      constexpr Element E = element.value;
      const int64_t share = weight->panel_bytes() / (end_tile - first_tile);
      pair.pace = ceil_div(share, groups_ * prefetches_per_group(E));
      for (int64_t begin = first_tile * kLinearTokens; begin < end_tile * kLinearTokens; begin += kLinearTokens) {
        for (int64_t t = 0; t < tile_tokens(begin); ++t) {
          for (int64_t i = 0; i < width; i += kPanel) __builtin_prefetch(op_.out.at(first_ + begin + t) + column + i, 1);
        }
        alignas(kLine) TileSums sums;
        with_constant<kLinearTokens>(tile_tokens(begin), [&](auto tokens) {
          for (int first = 0; first < kTileColumns; first += kLinearVectors * kWidth) {
            if constexpr (is_integer(E)) integer_tile<E, tokens.value>(pair, first, codes_ + begin * groups_, sums);
            else float_tile<E, tokens.value>(pair, first, numbers_ + begin * groups_ * kGroup, sums);
          }
        });
        finish(sums, begin, column, width);
        pair.ahead += share;
      }
    });
  }

 private:
  bool gated() const { return op_.mode == Linear::Mode::Gated; }
  int64_t tile_tokens(int64_t begin) const { return std::min<int64_t>(kLinearTokens, count_ - begin); }

  void finish(const TileSums& sums, int64_t begin, int64_t column, int64_t width) const {
    const Linear::Mode mode = op_.mode;
    const int64_t tokens = tile_tokens(begin), stride = op_.out.row_stride;
    for (int64_t i = 0; i < width; i += kWidth) {
      const auto one_vector = [&](int64_t count) __attribute__((always_inline)) {
        const F bias = op_.bias ? load_some(op_.bias + column + i, count) : F{};
        const F up_bias = op_.bias && gated() ? load_some(op_.bias + op_.out.dim + column + i, count) : F{};
        float* out = op_.out.at(first_ + begin) + column + i;
        for (int64_t t = 0; t < tokens; ++t) {
          F y = load(&sums[t][i]) + bias;
          if (mode == Linear::Mode::Gated) y = y * sigmoid(y) * (load(&sums[t][kPanel + i]) + up_bias);
          if (mode == Linear::Mode::Add) y += load_some(out + t * stride, count);
          store_some(out + t * stride, y, count);
        }
      };
      width - i >= kWidth ? one_vector(kWidth) : one_vector(width - i);
    }
  }

  const Linear& op_;
  int64_t groups_, tasks_ = 0;
  bool integers_ = false, floats_ = false;
  int64_t first_ = 0, count_ = 0;
  float* numbers_ = nullptr;
  ActivationGroup* codes_ = nullptr;
};

void linear(Context& context, const Linear& op, int64_t rows) {
  if (rows == 0) return;
  LinearJob job(op);
  // A long run of tokens is cut into lots. A thread then works on its own tokens, which stay in its cache from one
  // stage to the next. A short run is one lot, so that the weights are read once.
  const int64_t lots = std::clamp<int64_t>(rows / (8 * kLinearTokens), 1, context.pool.size());
  const int64_t block = round_up(ceil_div(rows, ceil_div(rows, lots * job.block_tokens())), kLinearTokens);
  uint8_t* scratch = context.shared.get<uint8_t>(block * job.bytes_per_token());
  for (int64_t first = 0; first < rows; first += block) {
    if (first > 0) context.checkpoint();
    job.start_block(first, std::min(block, rows - first), scratch);
    context.pool.run(job.tiles(), [&](int64_t tile, int) { job.prepare(tile); });
    context.pool.run(lots * job.tasks(), [&](int64_t task, int) {
      const int64_t lot = task / job.tasks();
      job.multiply(task % job.tasks(), ceil_div(job.tiles() * lot, lots), ceil_div(job.tiles() * (lot + 1), lots));
    });
  }
}

// The matrices are many and small, so each is one thread's task.
void head_linear(Context& context, const HeadLinear& op, int64_t rows) {
  const auto of_head = [&](int64_t head) {
    return Linear{.x = op.x.head(head), .out = op.out.head(head), .weights = {op.weight.matrix(head)}};
  };
  const Linear shape = of_head(0);
  const int64_t block = std::min(rows, LinearJob(shape).block_tokens());
  const auto scratch = context.per_thread<uint8_t>(block * LinearJob(shape).bytes_per_token());
  context.pool.run(op.weight.stack, [&](int64_t head, int thread) {
    const Linear one = of_head(head);
    LinearJob job(one);
    for (int64_t first = 0; first < rows; first += block) {
      job.start_block(first, std::min(block, rows - first), scratch.at(thread));
      for (int64_t tile = 0; tile < job.tiles(); ++tile) job.prepare(tile);
      for (int64_t task = 0; task < job.tasks(); ++task) job.multiply(task, 0, job.tiles());
    }
  });
}
