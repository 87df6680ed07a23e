// An encoder's attention, over runs of the step's own rows.
//
// Each lane is a query. Keys and values are then only ever broadcast, so they need no packing and no padding, and the
// softmax needs no sums across lanes. A query's bits depend on nothing but its own span.

constexpr int kSpanQueries = kPageVectors * kWidth;  // of one task
constexpr int kSpanKeys = 48;                        // at a time, so that their weights stay in L1

// sums[r] += the sum over d of numbers[r * row_stride + d * depth_stride] * lanes[d].
template <int R, int V>
KVFOLD_INLINE void broadcast_product(F (&sums)[R][V], const float* numbers, int64_t row_stride, int64_t depth_stride,
                                     const F* lanes, int64_t depth) {
  for (int64_t d = 0; d < depth; ++d, numbers += depth_stride, lanes += V) {
    KVFOLD_UNROLL
    for (int r = 0; r < R; ++r) {
      const F number = splat(numbers[r * row_stride]);
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = fma(lanes[v], number, sums[r][v]);
    }
  }
}

// Calls body(first, integral_constant<rows>) for tiles that cover `count` rows.
template <class Body>
KVFOLD_INLINE void for_each_tile(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kPageRows <= count; first += kPageRows) body(first, std::integral_constant<int, kPageRows>{});
  for (; first + 2 <= count; first += 2) body(first, std::integral_constant<int, 2>{});
  if (first < count) body(first, std::integral_constant<int, 1>{});
}

struct SpanBlock {
  int64_t first, count;  // queries that share a span
};

template <int V>
void attend_span(const SpanAttend& op, const SpanBlock& block, int64_t head, float* scratch) {
  constexpr int kLanes = V * kWidth;
  const int64_t dim = op.queries.dim, begin = op.spans.at(block.first)[0], end = op.spans.at(block.first)[1];
  F *const queries = reinterpret_cast<F*>(scratch), *const results = queries + dim * V;  // [channel][V]
  F* const weights = results + dim * V;                                                  // [key][V]
  float* const values = reinterpret_cast<float*>(weights + kSpanKeys * V);               // [key][channel]

  std::fill_n(queries, 2 * dim * V, F{});
  for (int64_t lane = 0; lane < block.count; ++lane) {
    const float* query = op.queries.at(block.first + lane, head);
    for (int64_t d = 0; d < dim; ++d) scratch[d * kLanes + lane] = query[d];
  }
  for (int64_t i = 0; i < dim * V; ++i) queries[i] *= op.scale * kLog2e;

  F peaks[V], totals[V] = {};
  for (F& peak : peaks) peak = splat(-kInfinity);
  for (int64_t start = begin; start < end; start += kSpanKeys) {
    const int64_t keys = std::min<int64_t>(kSpanKeys, end - start);
    for_each_tile(keys, [&](int64_t first, auto rows) __attribute__((always_inline)) {
      F sums[rows.value][V] = {};
      broadcast_product(sums, op.keys.at(start + first, head), op.keys.row_stride, 1, queries, dim);
      KVFOLD_UNROLL
      for (int r = 0; r < rows.value; ++r) {
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) weights[(first + r) * V + v] = sums[r][v];
        const float* value = op.values.at(start + first + r, head);  // rows of a wide buffer share a few cache sets
        for_each_vector(0, dim, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
          store_some(values + (first + r) * dim + i, load_some(value + i, count), count);
        });
      }
    });

    F fades[V];
    for (int v = 0; v < V; ++v) fades[v] = peaks[v];
    for (int64_t key = 0; key < keys; ++key) {
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) peaks[v] = max(peaks[v], weights[key * V + v]);
    }
    for (int v = 0; v < V; ++v) fades[v] = exp2(fades[v] - peaks[v]), totals[v] *= fades[v];
    for (int64_t key = 0; key < keys; ++key) {
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) totals[v] += weights[key * V + v] = exp2<5>(weights[key * V + v] - peaks[v]);
    }

    for_each_tile(dim, [&](int64_t first, auto rows) __attribute__((always_inline)) {
      F sums[rows.value][V];
      KVFOLD_UNROLL
      for (int r = 0; r < rows.value; ++r) {
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] = results[(first + r) * V + v] * fades[v];
      }
      broadcast_product(sums, values + first, 1, dim, weights, keys);
      KVFOLD_UNROLL
      for (int r = 0; r < rows.value; ++r) {
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) results[(first + r) * V + v] = sums[r][v];
      }
    });
  }

  for (F& total : totals) total = 1 / total;
  for (int64_t i = 0; i < dim * V; ++i) results[i] *= totals[i % V];
  for (int64_t lane = 0; lane < block.count; ++lane) {
    float* out = op.out.at(block.first + lane, head);
    for (int64_t d = 0; d < dim; ++d) out[d] = scratch[(dim + d) * kLanes + lane];
  }
}

void span_attend(Context& context, const SpanAttend& op, int64_t rows) {
  SpanBlock* const blocks = context.chunks.get<SpanBlock>(rows);
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const bool joins = row && blocks[count - 1].count < kSpanQueries &&
                       std::equal(op.spans.at(row), op.spans.at(row) + 2, op.spans.at(row - 1));
    if (joins) ++blocks[count - 1].count;
    else blocks[count++] = {row, 1};
  }
  const int64_t heads = op.queries.heads, dim = op.queries.dim;
  const auto scratch = context.per_thread<float>((2 * dim + kSpanKeys) * kSpanQueries + kSpanKeys * dim);
  context.pool.run(count * heads, [&](int64_t task, int thread) {
    const SpanBlock& block = blocks[task / heads];
    with_constant<kPageVectors>(ceil_div(block.count, kWidth), [&](auto vectors) {
      attend_span<vectors.value>(op, block, task % heads, scratch.at(thread));
    });
  });
}
