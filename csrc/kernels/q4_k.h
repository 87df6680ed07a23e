// The inner loop for a few tokens and Q4_K, which is most of most GGUF files. It gives the bits of `run_tile`
// (unpacking.h), and is quicker since it knows its header's layout at compile time.

using Nibbles = IntegerCode<4>;
constexpr int kQ4KBlock = 256;

bool is_q4_k(const WeightFormat& format) {
  return format == WeightFormat{.bits = 4, .group = kGroup, .block = kQ4KBlock, .offset = WeightFormat::Offset::Float};
}

// Calls body(scales, offsets) for each group in turn, with a vector of each for each of the tile's vectors of rows.
template <class Body>
KVFOLD_INLINE void for_each_q4_k_group(const PanelPair& pair, int first, const Body& body) {
  constexpr int V = kLinearVectors;
  const auto field = [&](int v, int64_t at, int size) __attribute__((always_inline)) {
    const int row = (kTileWidth < kTileColumns ? first : 0) + v * kWidth;
    return pair.panels[row / kPanel] + at + row % kPanel * size;
  };
  for (int64_t left = pair.weight->groups(), at = 0; left > 0;) {
    F block_scales[V], block_offsets[V];
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v)
      block_scales[v] = load_f16(field(v, at, 2)), block_offsets[v] = load_f16(field(v, at + 2 * kPanel, 2));
    at += 4 * kPanel;
    const int64_t end = std::max<int64_t>(0, left - kQ4KBlock / kGroup);
    _Pragma("GCC unroll 1") for (; left > end; --left, at += 2 * kPanel) {
      F scales[V], offsets[V];
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) {
        scales[v] = block_scales[v] * to_float(load_i8(field(v, at, 1)));
        offsets[v] = block_offsets[v] * to_float(load_i8(field(v, at + kPanel, 1)));
      }
      body(scales, offsets);
    }
  }
}

template <int T>
void q4_k_tile(const PanelPair& pair, int first, Tokens tokens, TileSums& out) {
  const ActivationGroup* x = tokens.codes;
  TileCursor<Nibbles> weights(pair, first);
  F sums[T][kLinearVectors] = {};
  for_each_q4_k_group(pair, first, [&](const F* scales, const F* offsets) __attribute__((always_inline)) {
    I dots[T][kLinearVectors];
    multiply_group<Nibbles, T>(weights, x, dots, [](const ActivationGroup&) { return 0; });
    KVFOLD_UNROLL
    for (int t = 0; t < T; ++t) {
      KVFOLD_UNROLL
      for (int v = 0; v < kLinearVectors; ++v) {
        sums[t][v] = fma(to_float(dots[t][v]), scales[v] * x[t].scale, sums[t][v]);
        sums[t][v] = fma(offsets[v], splat(x[t].total), sums[t][v]);
      }
    }
    x += T, weights.next_group();
  });
  store_tile(sums, first, out);
}
