// The instructions that work a row at a time, and the pass that fuses a run of them.

// Takes the mean from `x`, into `out`.
void center(const float* x, float* out, int64_t dim) {
  F sum{};
  for_each_vector(0, dim,
                  [&](int64_t i, int64_t count) __attribute__((always_inline)) { sum += load_some(x + i, count); });
  const float mean = sum_lanes(sum) / static_cast<float>(dim);
  for_each_vector(0, dim, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    store_some(out + i, load_some(x + i, count) - mean, count);
  });
}

void layer_norm(const Norm op, int64_t row) {
  for (int64_t head = 0; head < op.x.heads; ++head) {
    float* out = op.out.at(row, head);
    center(op.x.at(row, head), out, op.x.dim);
    const float factor = inverse_rms(out, op.x.dim, op.eps);
    for_each_vector(0, op.x.dim, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      const F y = load_some(out + i, count) * factor;
      store_some(out + i, fma(y, load_some(op.gain + i, count), load_some(op.bias + i, count)), count);
    });
  }
}

void norm(const Norm& op, int64_t row) {
  if (op.bias) return layer_norm(op, row);
  const int64_t dim = op.x.dim;
  for (int64_t head = 0; head < op.x.heads; ++head) {
    const float* x = op.x.at(row, head);
    const float factor = inverse_rms(x, dim, op.eps);
    for (int64_t i = 0; i < dim; i += kWidth) {
      store_some(op.out.at(row, head) + i, load_some(x + i, dim - i) * factor * load_some(op.gain + i, dim - i),
                 dim - i);
    }
  }
}

// Channels `begin` to `end` of each head. `op` is a copy, which no store can change.
void elementwise(const Elementwise op, int64_t row, int64_t begin, int64_t end) {
  const bool one_value = op.x.dim == 1;
  for (int64_t head = 0; head < op.out.heads; ++head) {
    const float *x = op.x.at(row, head), *factor = op.factor.at(row, head), *term = op.term.at(row, head);
    float* out = op.out.at(row, head);
    const F value = one_value ? apply(op.function, splat(*x * op.x_scale)) : F{};
    for_each_vector(begin, end, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      F y = one_value ? value : apply(op.function, load_some(x + i, count) * op.x_scale);
      if (factor) y *= load_some(factor + i, count);
      if (term) y += load_some(term + i, count);
      store_some(out + i, op.bounded ? clamp(y * op.scale, op.low, op.high) : y * op.scale, count);
    });
  }
}

void wide_elementwise(Context& context, const Elementwise& op, int64_t rows) {
  const int64_t spans = ceil_div(op.out.dim, Elementwise::kSpan);
  context.pool.run(rows * spans, [&](int64_t task, int) {
    const int64_t begin = task % spans * Elementwise::kSpan;
    elementwise(op, task / spans, begin, std::min(op.out.dim, begin + Elementwise::kSpan));
  });
}

void angles(const Angles& op, int64_t row) {
  const int32_t position = *op.positions.at(row);
  const float gain = op.gain * (1 + op.growth * std::log1p(static_cast<float>(std::max(position, 0) / op.period)));
  for (int64_t pair = 0; pair < op.cos.dim; ++pair) {
    const float angle = static_cast<float>(position) * op.frequencies[pair];
    op.cos.at(row)[pair] = std::cos(angle) * gain;
    op.sin.at(row)[pair] = std::sin(angle) * gain;
  }
}

KVFOLD_INLINE void rotate(float* __restrict a, float* __restrict b, int64_t stride, const float* cos, const float* sin,
                          int64_t pairs) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const float first = a[pair * stride], second = b[pair * stride];
    a[pair * stride] = first * cos[pair] - second * sin[pair];
    b[pair * stride] = second * cos[pair] + first * sin[pair];
  }
}

void rope(const ApplyRope& op, int64_t row) {
  const int64_t pairs = op.cos.dim;
  for (int64_t head = 0; head < op.x.heads; ++head) {
    float* x = op.x.at(row, head);
    if (op.interleaved) rotate(x, x + 1, 2, op.cos.at(row), op.sin.at(row), pairs);
    else rotate(x, x + pairs, 1, op.cos.at(row), op.sin.at(row), pairs);
  }
}

void row_pass(Context& context, const RowPass& pass, int64_t rows, std::span<const AnyBatch> batches) {
  // Thirty-two tokens share each cache line of a page's keys, so a run is cut finer only to feed the threads.
  const int64_t per_task = std::bit_floor(std::clamp<uint64_t>(rows / (2 * context.pool.size()), 2, 32));
  context.pool.run(ceil_div(rows, per_task), [&](int64_t task, int) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) {
      for (const RowInstruction& instruction : pass) {
        if (auto* op = std::get_if<Embed>(&instruction)) dequantize_row(op->table, *op->ids.at(row), op->out.at(row));
        if (auto* op = std::get_if<Norm>(&instruction)) norm(*op, row);
        if (auto* op = std::get_if<Elementwise>(&instruction)) elementwise(*op, row, 0, op->out.dim);
        if (auto* op = std::get_if<Angles>(&instruction)) angles(*op, row);
        if (auto* op = std::get_if<ApplyRope>(&instruction)) rope(*op, row);
        if (auto* op = std::get_if<Append>(&instruction)) append(*op, std::get<Batch>(batches[op->place.group]), row);
        if (auto* op = std::get_if<Route>(&instruction)) route(*op, row);
      }
    }
  });
}
