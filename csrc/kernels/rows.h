// The instructions that work a row at a time, and the pass that fuses a run of them.

void norm(const Norm& op, int64_t row) {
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

void angles(const Angles& op, int64_t row) {
  const float position = static_cast<float>(*op.positions.at(row));
  for (int64_t pair = 0; pair < op.cos.dim; ++pair) {
    const float angle = position * op.frequencies[pair];
    op.cos.at(row)[pair] = std::cos(angle) * op.gain;
    op.sin.at(row)[pair] = std::sin(angle) * op.gain;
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

void rope(const Rope& op, int64_t row) {
  const int64_t pairs = op.cos.dim;
  for (int64_t head = 0; head < op.x.heads; ++head) {
    float* x = op.x.at(row, head);
    if (op.interleaved) rotate(x, x + 1, 2, op.cos.at(row), op.sin.at(row), pairs);
    else rotate(x, x + pairs, 1, op.cos.at(row), op.sin.at(row), pairs);
  }
}

void row_pass(Context& context, const RowPass& pass, int64_t rows, std::span<const Batch> batches) {
  // Thirty-two tokens share each cache line of a page's keys, so long runs are cut no finer than that.
  const int64_t per_task = rows >= 128 ? 32 : rows > 32 ? 16 : 4;
  context.pool.run(ceil_div(rows, per_task), [&](int64_t task, int) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) {
      for (const RowInstruction& instruction : pass) {
        if (auto* op = std::get_if<Embed>(&instruction)) dequantize_row(op->table, *op->ids.at(row), op->out.at(row));
        if (auto* op = std::get_if<Norm>(&instruction)) norm(*op, row);
        if (auto* op = std::get_if<Angles>(&instruction)) angles(*op, row);
        if (auto* op = std::get_if<Rope>(&instruction)) rope(*op, row);
        if (auto* op = std::get_if<Append>(&instruction)) append(*op, batches[op->place.group], row);
        if (auto* op = std::get_if<Route>(&instruction)) route(*op, row);
      }
    }
  });
}
