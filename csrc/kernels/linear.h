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
  F peak = abs(x[0]), poison = x[0] * 0;
  for (int v = 1; v < kGroup / kWidth; ++v) peak = max(peak, abs(x[v])), poison = fma(x[v], F{}, poison);
  const float top = std::max(max_lanes(peak), 1e-30f), inverse = 127 / top;
  I total{};
  for (int v = 0; v < kGroup / kWidth; ++v) {
    const I codes = round_to_int(x[v] * inverse);
    store_u8(group.codes + v * kWidth, codes);
    total = (I)((U)total + (U)codes);
  }
  // A NaN or an infinity has no code, so it reaches the outputs through the scale.
  const float sum = sum_lanes(to_float(total) + poison);
  const int32_t whole = sum == sum ? static_cast<int32_t>(sum) : 0;
  group.scale = sum == sum ? top * (1.0f / 127) : sum;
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
    const int64_t begin = tile * kLinearTokens, tokens = tile_tokens(begin), columns = op_.x.dim;
    for (int64_t t = 0; t < tokens; ++t) {
      const float* row = op_.x.at(first_ + begin + t);
      const float norm = op_.norm_gain ? inverse_rms(row, columns, op_.norm_eps) : 1;
      for (int64_t group = 0; group < groups_; ++group) {
        F x[kGroup / kWidth];
        for (int v = 0; v < kGroup / kWidth; ++v) {
          const int64_t at = std::min(group * kGroup + v * kWidth, columns);
          x[v] = load_some(row + at, columns - at);
          if (op_.norm_gain) x[v] = x[v] * norm * load_some(op_.norm_gain + at, columns - at);
          if (op_.input_scale) x[v] *= load_some(op_.input_scale + at, columns - at);
        }
        const int64_t place = begin * groups_ + group * tokens + t;
        if (integers_) quantize_activations(x, codes_[place]);
        if (floats_) std::memcpy(numbers_ + place * kGroup, x, sizeof x);
      }
    }
  }

  // A task is two neighbouring panels of one weight or, when gated, the same panel of gate and up.
  void multiply(int64_t task) const {
    const Weight* weight = op_.weights;
    int64_t base = 0;  // the weight's first column in the output
    for (; !gated() && task >= ceil_div(weight->panels(), 2); base += weight->rows, ++weight) {
      task -= ceil_div(weight->panels(), 2);
    }
    const int64_t stride = gated() ? 1 : 2, panel = task * stride;
    const uint8_t* second = gated() ? weight[1].panel(panel) : weight->panel(std::min(panel + 1, weight->panels() - 1));
    PanelPair pair{{weight->panel(panel), second}, groups_, weight->scale_bytes(), stride * weight->panel_bytes()};
    const int64_t column = base + panel * kPanel, width = std::min(stride * kPanel, weight->rows - panel * kPanel);

    with_weight_element(weight->element, [&](auto element) {
      constexpr Element E = element.value;
      for (int64_t begin = 0; begin < count_; begin += kLinearTokens) {
        alignas(kLine) TileSums sums;
        with_constant<kLinearTokens>(tile_tokens(begin), [&](auto tokens) {
          for (int first = 0; first < kTileColumns; first += kLinearVectors * kWidth) {
            if constexpr (is_integer(E)) integer_tile<E, tokens.value>(pair, first, codes_ + begin * groups_, sums);
            else float_tile<E, tokens.value>(pair, first, numbers_ + begin * groups_ * kGroup, sums);
          }
        });
        finish(sums, begin, column, width);
      }
    });
  }

 private:
  bool gated() const { return op_.mode == Linear::Mode::Gated; }
  int64_t tile_tokens(int64_t begin) const { return std::min<int64_t>(kLinearTokens, count_ - begin); }

  void finish(const TileSums& sums, int64_t begin, int64_t column, int64_t width) const {
    for (int64_t t = 0, tokens = tile_tokens(begin); t < tokens; ++t) {
      float* out = op_.out.at(first_ + begin + t) + column;
      for (int64_t i = 0; i < width; i += kWidth) {
        F y = load(&sums[t][i]);
        if (op_.bias) y += load_some(op_.bias + column + i, width - i);
        if (gated()) {
          F up = load(&sums[t][kPanel + i]);
          if (op_.bias) up += load_some(op_.bias + op_.out.dim + column + i, width - i);
          y = y * sigmoid(y) * up;
        } else if (op_.mode == Linear::Mode::Add) {
          y += load_some(out + i, width - i);
        }
        store_some(out + i, y, width - i);
      }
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
  const int64_t block = round_up(ceil_div(rows, ceil_div(rows, job.block_tokens())), kLinearTokens);
  uint8_t* scratch = context.shared.get<uint8_t>(block * job.bytes_per_token());
  for (int64_t first = 0; first < rows; first += block) {
    if (first > 0) context.checkpoint();
    job.start_block(first, std::min(block, rows - first), scratch);
    context.pool.run(job.tiles(), [&](int64_t tile, int) { job.prepare(tile); });
    context.pool.run(job.tasks(), [&](int64_t task, int) { job.multiply(task); });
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
      for (int64_t task = 0; task < job.tasks(); ++task) job.multiply(task);
    }
  });
}
