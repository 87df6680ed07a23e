// An encoder's attention, over runs of the step's own rows.
//
// Each lane is a query. Keys and values are then only ever broadcast, and the softmax needs no sums across lanes. A
// task copies a block of keys and values once, for all its queries. A query's bits depend on nothing but its own span.
//
// Where it may, it rounds all four operands to 16-bit integers, two of which a lane multiplies at once. Each vector is
// scaled to a fixed length, so no sum of products can overflow. The results then move by about 2 parts in 10,000.

constexpr int kSpanQueries = 256;              // of one task
constexpr int kStrip = kPageVectors * kWidth;  // queries that are multiplied at a time
constexpr int kSpanKeys = 64;                  // at a time, so that their weights stay in L1
constexpr int kSpanToRound = 64;               // a shorter one does not repay the rounding

// The lengths of a rounded query or key and of a block's values in one channel, and the block's largest weight.
constexpr float kRowLength = 32000, kChannelLength = 16000, kTopWeight = 16383;
static_assert(kSpanKeys <= 8 * 8 && 8 * kTopWeight * (kChannelLength + 4) < 0x1p31f);

// Calls body(first, integral_constant<rows>) for tiles that cover `count` rows.
template <class Body>
KVFOLD_INLINE void for_each_tile(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kPageRows <= count; first += kPageRows) body(first, std::integral_constant<int, kPageRows>{});
  for (; first + 2 <= count; first += 2) body(first, std::integral_constant<int, 2>{});
  if (first < count) body(first, std::integral_constant<int, 1>{});
}

// From two numbers to which kRounder has been added.
KVFOLD_INLINE I pair_of_shorts(F low, F high) { return (I)(((U)low & 0xFFFF) | (U)high << 16); }

struct SpanBlock {
  int64_t first, count;  // queries that share a span
};

// One head of a SpanBlock. `Words` is F, or I with two shorts in each lane.
template <class Words>
class SpanTask {
 public:
  SpanTask(const SpanAttend& op, int64_t head, float* scratch)
      : op_(op), head_(head), dim_(op.queries.dim), stride_(round_up(dim_, kWidth)), depth_(ceil_div(dim_, kPack)) {
    keys_ = scratch, values_ = keys_ + kSpanKeys * stride_, value_scales_ = values_ + kSpanKeys * stride_;
    queries_ = reinterpret_cast<Words*>(value_scales_ + stride_);
    results_ = reinterpret_cast<F*>(queries_ + dim_ * kSpanQueries / kWidth);
  }

  static int64_t scratch_floats(int64_t dim) { return (2 * kSpanKeys + 1 + 2 * kSpanQueries) * round_up(dim, kWidth); }

  void run(const SpanBlock& block) {
    take_queries(block);
    const int64_t begin = op_.spans.at(block.first)[0], end = op_.spans.at(block.first)[1];
    for (int64_t start = begin; start < end; start += kSpanKeys) {
      const int64_t keys = std::min<int64_t>(kSpanKeys, end - start);
      for (int64_t key = 0; key < keys; ++key)
        key_scales_[key] = take_row(op_.keys.at(start + key, head_), keys_ + key * stride_);
      take_values(start, keys);
      for (int64_t first = 0; first < block.count; first += kStrip) {
        with_constant<kPageVectors>(ceil_div(block.count - first, kWidth),
                                    [&](auto vectors) { attend<vectors.value>(first / kWidth, keys); });
      }
    }
    give_results(block);
  }

 private:
  static constexpr bool kRounded = std::is_same_v<Words, I>;
  static constexpr int kPack = 1 + kRounded, kVectors = kSpanQueries / kWidth;

  // Queries and results lie as [strip][channel][kStrip].
  float* lane_of(void* strips, int64_t query) const {
    return static_cast<float*>(strips) + query / kStrip * dim_ * kStrip + query % kStrip;
  }

  // Copies a query or a key as words, and returns their scale.
  KVFOLD_INLINE float take_row(const float* row, float* words) const {
    using Shorts = int16_t __attribute__((vector_size(2 * kWidth)));
    const float scale = kRounded ? std::sqrt(sum_squares(row, dim_) + 1e-30f) * (1 / kRowLength) : 1;
    for_each_vector(0, dim_, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      const F x = load_some(row + i, count);
      if constexpr (kRounded) store(words + i / 2, __builtin_convertvector(round_to_int(x * (1 / scale)), Shorts));
      else store(words + i, x);
    });
    return scale;
  }

  void take_queries(const SpanBlock& block) {
    const int64_t vectors = round_up(block.count, kStrip) / kWidth;
    std::fill_n(queries_, vectors * dim_, Words{}), std::fill_n(results_, vectors * dim_, F{});
    for (int64_t v = 0; v < vectors; ++v) query_scales_[v] = totals_[v] = F{}, peaks_[v] = splat(-kInfinity);
    for (int64_t query = 0; query < block.count; ++query) {
      const float scale = take_row(op_.queries.at(block.first + query, head_), keys_);
      query_scales_[query / kWidth][query % kWidth] = scale * op_.scale * kLog2e;
      float* const lane = lane_of(queries_, query);
      for (int64_t d = 0, depth = depth_; d < depth; ++d) store(lane + d * kStrip, load<int32_t>(keys_ + d));
    }
  }

  // As [key][channel], or with two keys in each word.
  void take_values(int64_t start, int64_t keys) {
    for_each_vector(0, dim_, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      F column[kSpanKeys + 1], squares = splat(1e-30f);
      for (int64_t key = 0; key < keys; ++key) {
        column[key] = load_some(op_.values.at(start + key, head_) + i, count);
        if constexpr (kRounded) squares = fma(column[key], column[key], squares);
        else store(values_ + key * stride_ + i, column[key]);
      }
      if constexpr (kRounded) {
        F scales;
        for (int lane = 0; lane < kWidth; ++lane) scales[lane] = std::sqrt(squares[lane]) * (1 / kChannelLength);
        store(value_scales_ + i, scales), column[keys] = F{};
        const auto level = [inverses = 1 / scales](F x) { return fma(x, inverses, splat(kRounder)); };
        for (int64_t key = 0; key < keys; key += 2)
          store(values_ + key / 2 * stride_ + i, pair_of_shorts(level(column[key]), level(column[key + 1])));
      }
    });
  }

  // Calls finish(r, v, sum) with the sum over d of words[r * row_stride + d * depth_stride] * lanes[d][v].
  template <int R, int V, class Finish>
  static KVFOLD_INLINE void multiply(const float* words, int64_t row_stride, int64_t depth_stride, const Words* lanes,
                                     int64_t depth, const Finish& finish) {
    Words sums[R][V] = {};
    for (int64_t d = 0; d < depth; ++d, words += depth_stride, lanes += kPageVectors) {
      KVFOLD_UNROLL
      for (int r = 0; r < R; ++r) {
        const I word = splat_bytes(words + r * row_stride);
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) {
          if constexpr (kRounded) sums[r][v] = dot_shorts(sums[r][v], lanes[v], word);
          else sums[r][v] = fma(lanes[v], (F)word, sums[r][v]);
        }
      }
    }
    KVFOLD_UNROLL
    for (int r = 0; r < R; ++r) {
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) finish(r, v, __builtin_convertvector(sums[r][v], F));
    }
  }

  // Adds the block of keys to the strip that starts at a vector of queries.
  template <int V>
  void attend(int64_t vector, int64_t keys) {
    F scores[kSpanKeys + 1][V], tops[V], fades[V], gains[V];
    for (F& top : tops) top = splat(-kInfinity);
    for_each_tile(keys, [&](int64_t first, auto rows) __attribute__((always_inline)) {
      const auto finish = [&](int r, int v, F sum) __attribute__((always_inline)) {
        if constexpr (kRounded) sum *= key_scales_[first + r];
        tops[v] = max(tops[v], scores[first + r][v] = sum * query_scales_[vector + v]);
      };
      multiply<rows.value, V>(keys_ + first * stride_, stride_, 1, queries_ + vector * dim_, depth_, finish);
    });

    // Weights are taken from the block's own top, so that a high score elsewhere does not round them away.
    Words weights[kSpanKeys / kPack][kPageVectors];
    for (int v = 0; v < V; ++v) {
      F total{};
      scores[keys][v] = splat(-kInfinity);
      for (int64_t key = 0; key < keys; key += kPack) {
        if constexpr (kRounded) {
          const auto level = [&](F score) { return fma(exp2<4>(score - tops[v]), splat(kTopWeight), splat(kRounder)); };
          const F low = level(scores[key][v]), high = level(scores[key + 1][v]);
          weights[key / 2][v] = pair_of_shorts(low, high), total += (low - kRounder) + (high - kRounder);
        } else total += weights[key][v] = exp2<5>(scores[key][v] - tops[v]);
      }
      const F peak = max(peaks_[vector + v], tops[v]);
      fades[v] = exp2(peaks_[vector + v] - peak), gains[v] = exp2(tops[v] - peak);
      peaks_[vector + v] = peak, totals_[vector + v] = fma(total, gains[v], totals_[vector + v] * fades[v]);
    }

    F* const results = results_ + vector * dim_;
    for_each_tile(dim_, [&](int64_t first, auto rows) __attribute__((always_inline)) {
      const auto finish = [&](int r, int v, F sum) __attribute__((always_inline)) {
        if constexpr (kRounded) sum *= value_scales_[first + r];
        F& result = results[(first + r) * kPageVectors + v];
        result = fma(sum, gains[v], result * fades[v]);
      };
      multiply<rows.value, V>(values_ + first, 1, stride_, weights[0], ceil_div(keys, kPack), finish);
    });
  }

  void give_results(const SpanBlock& block) const {
    for (int64_t query = 0; query < block.count; ++query) {
      const float *lane = lane_of(results_, query), inverse = 1 / totals_[query / kWidth][query % kWidth];
      float* const out = op_.out.at(block.first + query, head_);
      for (int64_t d = 0; d < dim_; ++d) out[d] = lane[d * kStrip] * inverse;
    }
  }

  const SpanAttend& op_;
  const int64_t head_, dim_, stride_, depth_;
  float *keys_, *values_, *value_scales_, key_scales_[kSpanKeys];
  Words* queries_;
  F *results_, query_scales_[kVectors], peaks_[kVectors], totals_[kVectors];
};

void span_attend(Context& context, const SpanAttend& op, int64_t rows) {
  SpanBlock* const blocks = context.chunks.get<SpanBlock>(rows);
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const bool joins = row && blocks[count - 1].count < kSpanQueries &&
                       std::equal(op.spans.at(row), op.spans.at(row) + 2, op.spans.at(row - 1));
    if (joins) ++blocks[count - 1].count;
    else blocks[count++] = {row, 1};
  }
  const int64_t heads = op.queries.heads;
  const auto scratch = context.per_thread<float>(SpanTask<F>::scratch_floats(op.queries.dim));
  context.pool.run(count * heads, [&](int64_t task, int thread) {
    using Rounded = SpanTask<std::conditional_t<kShortProducts, I, F>>;
    const SpanBlock& block = blocks[task / heads];
    const int32_t* span = op.spans.at(block.first);
    if (op.exact || span[1] - span[0] < kSpanToRound) SpanTask<F>(op, task % heads, scratch.at(thread)).run(block);
    else Rounded(op, task % heads, scratch.at(thread)).run(block);
  });
}
