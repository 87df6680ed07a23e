// The inner loop for many tokens and plain int4 or Q4_K, with one float product fewer for each group.
//
// Other tiles add dot * (weights' scale * activations' scale). Here the activations' scale is *coarse*: a power of two
// times one of a few mantissas. The weights' scales are multiplied by each mantissa once, for all the tiles, and a
// token picks its own. The power of two costs nothing: the integer sum starts from the bits of an *anchor*, a float
// whose last place is worth that power, so taking the anchor away leaves dot * power, in place of the conversion to
// float.
//
// All of that is exact, so the bits are those of the other tiles. The cap on prefill rises from 8/10 of the int8 peak
// to 8/9, or from 8/11 to 8/10 with Q4_K's offsets. The price is that coarse scales make the activations' rounding
// errors larger, by a tenth on average.

constexpr int kCoarseTiles = 5;  // the fewest that repay the multiplying

// With kOffsets the format is Q4_K, and otherwise plain int4.
template <bool kOffsets>
struct ScalesByMantissa {
  F scales[kMantissas + kOffsets][kLinearVectors];  // and then the offsets

  static KVFOLD_INLINE ScalesByMantissa* of(const PanelPair& pair, int first) {
    return reinterpret_cast<ScalesByMantissa*>(pair.unpacked) + first / kTileWidth * pair.weight->groups();
  }
};

template <bool kOffsets>
void multiply_scales(const PanelPair& pair, int first) {
  auto* out = ScalesByMantissa<kOffsets>::of(pair, first);
  Prefetcher ahead(pair, first);
  const auto multiply = [&](const F* scales, const F* offsets) __attribute__((always_inline)) {
    KVFOLD_UNROLL
    for (int v = 0; v < kLinearVectors; ++v) {
      KVFOLD_UNROLL
      for (int m = 0; m < kMantissas; ++m) out->scales[m][v] = scales[v] * (1 + float(m) / kMantissas);
      if constexpr (kOffsets) out->scales[kMantissas][v] = offsets[v];
    }
    ++out, ahead.fetch(1);
  };
  if constexpr (kOffsets) return for_each_q4_k_group(pair, first, multiply);
  ScaleReader<kLinearVectors> header(pair.weight->format, pair.panels, first);
  for (int64_t group = pair.weight->groups(); group > 0; --group)
    header.advance(kGroup), multiply(header.scales, nullptr);
}

template <bool kOffsets, int T>
void coarse_tile(const PanelPair& pair, int first, Tokens tokens, TileSums& out) {
  const ActivationGroup* x = tokens.codes;
  const auto* ready = ScalesByMantissa<kOffsets>::of(pair, first);
  TileCursor<Nibbles> weights(pair, first);
  F sums[T][kLinearVectors] = {};
  for (int64_t group = pair.weight->groups(); group > 0; --group, x += T, ++ready, weights.next_group(kRunPrefetches)) {
    I dots[T][kLinearVectors];
    multiply_group<Nibbles, T>(weights, x, dots, [](const ActivationGroup& a) {
      return kOffsets ? load<int32_t>(&a.anchor) : a.anchored_start;
    });
    KVFOLD_UNROLL
    for (int t = 0; t < T; ++t) {
      const uint8_t* scales = reinterpret_cast<const uint8_t*>(ready) + x[t].mantissa;
      KVFOLD_UNROLL
      for (int v = 0; v < kLinearVectors; ++v) {
        sums[t][v] = fma((F)dots[t][v] - x[t].anchor, load(scales + v * sizeof(F)), sums[t][v]);
        if constexpr (kOffsets) sums[t][v] = fma(ready->scales[kMantissas][v], splat(x[t].total), sums[t][v]);
      }
    }
  }
  store_tile(sums, first, out);
}

template <bool kOffsets>
Routines with_coarse_scales(Routines routines) {
  routines.unpack = multiply_scales<kOffsets>, routines.unpacked_tile = coarse_tile<kOffsets, kLinearTokens>;
  routines.unpack_prefetches = 1, routines.tiles_to_unpack = kCoarseTiles, routines.coarse = true;
  return routines;
}
