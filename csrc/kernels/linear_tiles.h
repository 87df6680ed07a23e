// The inner loops of a linear: a few tokens times two panels of weights, with every sum in a register.
//
// Each output is summed over its columns in order, in a lane of its own. So its bits are the same whatever the tile's
// shape, and whichever other tokens are in the batch.
//
// One token reads each weight once and does one multiply-add with it, so decode runs at the speed of memory. With
// many tokens the weights stay in cache, and each group costs eight integer products and two float ones for each
// vector of outputs, which caps prefill at 80% of the int8 peak.

constexpr int kTileColumns = 2 * kPanel;
using TileSums = float[kLinearTokens][kTileColumns];

struct PanelPair {
  const uint8_t* panels[2];
  int64_t groups, scale_bytes;
  // While a pair is multiplied, the next is prefetched at an even pace, each tile of tokens taking its share. Bursts
  // would stall on the queue of misses, and then leave memory idle.
  const uint8_t* next[2];
  int64_t fetched;  // bytes of each next panel that earlier tiles have asked for
  int64_t pace;     // bytes from one prefetch to the next
};

constexpr int prefetches_per_group(Element e) { return kPanel * kGroup * bits(e) / 8 / kLine + is_scaled(e); }

// Where each vector of the tile finds its rows, starting from column `first` of the pair.
template <Element E>
struct TileCursor {
  static constexpr int kStep = kPanel * (is_integer(E) ? 4 : bits(E) / 8);  // bytes from one load of a row to its next
  static constexpr int kGroupBytes = kPanel * kGroup * bits(E) / 8;
  static constexpr int kPanels = ceil_div(kLinearVectors * kWidth, kPanel);
  static constexpr int kPrefetches = prefetches_per_group(E);

  KVFOLD_INLINE TileCursor(const PanelPair& pair, int first) : pace(pair.pace) {
    for (int p = 0; p < kPanels; ++p) {
      const uint8_t* panel = pair.panels[first / kPanel + p];
      fetching[p] = reinterpret_cast<uintptr_t>(pair.next[first / kPanel + p]) + pair.fetched;
      scales[p] = panel + first % kPanel * 2;
      codes[p] = panel + pair.scale_bytes + first % kPanel * (kStep / kPanel);
    }
  }

  KVFOLD_INLINE const uint8_t* at(int vector, int step) const {
    return codes[vector * kWidth / kPanel] + vector * kWidth % kPanel * (kStep / kPanel) + step * kStep;
  }
  KVFOLD_INLINE F scale(int vector) const {
    return load_f16(scales[vector * kWidth / kPanel] + vector * kWidth % kPanel * 2);
  }

  KVFOLD_INLINE void next_group() {
    for (int p = 0; p < kPanels; ++p) {
      KVFOLD_UNROLL
      for (int i = 0; i < kPrefetches; ++i, fetching[p] += pace) prefetch(nullptr, fetching[p]);
      scales[p] += kPanel * 2;
      codes[p] += kGroupBytes;
    }
  }

  const uint8_t *scales[kPanels], *codes[kPanels];
  uintptr_t fetching[kPanels];
  int64_t pace;
};

template <int T>
KVFOLD_INLINE void store_tile(const F (&sums)[T][kLinearVectors], int first, TileSums& out) {
  KVFOLD_UNROLL
  for (int t = 0; t < T; ++t) {
    KVFOLD_UNROLL
    for (int v = 0; v < kLinearVectors; ++v) store(&out[t][first + v * kWidth], sums[t][v]);
  }
}

// The integer sums of one group.
template <Element E, int T>
KVFOLD_INLINE void multiply_group(const TileCursor<E>& weights, const ActivationGroup* x,
                                  I (&dots)[T][kLinearVectors]) {
  constexpr int V = kLinearVectors;
  constexpr bool kNibbles = E == Element::Int4, kStartLate = kNibbles ? kNarrowSums : kByteBias == 128;
  KVFOLD_UNROLL
  for (int t = 0; t < T; ++t) {
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) dots[t][v] = kStartLate ? I{} : I{} + (kNibbles ? x[t].int4_start : x[t].int8_start);
  }
  KVFOLD_UNROLL
  for (int step = 0; step < kGroup / 4; ++step) {
    I codes[V];
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) {
      const I stored = load<I>(weights.at(v, kNibbles ? step / 2 : step));
      if constexpr (kNibbles) codes[v] = step % 2 ? high_nibbles(stored) : low_nibbles(stored);
      else codes[v] = minus_bias(stored);
    }
    KVFOLD_UNROLL
    for (int t = 0; t < T; ++t) {
      const I four = splat_bytes(x[t].codes + 4 * step);
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) {
        if constexpr (kNibbles) dots[t][v] = dot_nibbles(dots[t][v], codes[v], four);
        else dots[t][v] = dot(dots[t][v], codes[v], four);
      }
    }
  }
  if constexpr (kNibbles && kNarrowSums) {
    KVFOLD_UNROLL
    for (int t = 0; t < T; ++t) {
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) dots[t][v] = widen(dots[t][v]) + x[t].int4_start;
    }
  }
}

template <Element E, int T>
__attribute__((noinline)) void integer_tile(const PanelPair& pair, int first, const ActivationGroup* x, TileSums& out) {
  TileCursor<E> weights(pair, first);
  F sums[T][kLinearVectors] = {};
  for (int64_t group = pair.groups; group > 0; --group, x += T, weights.next_group()) {
    I dots[T][kLinearVectors];
    multiply_group<E, T>(weights, x, dots);
    KVFOLD_UNROLL
    for (int v = 0; v < kLinearVectors; ++v) {
      const F scale = weights.scale(v);
      KVFOLD_UNROLL
      for (int t = 0; t < T; ++t) sums[t][v] = fma(to_float(dots[t][v]), scale * x[t].scale, sums[t][v]);
    }
  }
  store_tile(sums, first, out);
}

// `x` is [group][T][32].
template <Element E, int T>
__attribute__((noinline)) void float_tile(const PanelPair& pair, int first, const float* x, TileSums& out) {
  TileCursor<E> weights(pair, first);
  F sums[T][kLinearVectors] = {};
  for (int64_t group = pair.groups; group > 0; --group, x += T * kGroup, weights.next_group()) {
    F scales[kLinearVectors];
    if constexpr (is_scaled(E)) {
      KVFOLD_UNROLL
      for (int v = 0; v < kLinearVectors; ++v) scales[v] = weights.scale(v) * load_gain(E);
    }
    _Pragma("GCC unroll 2") for (int step = 0; step < kGroup; ++step) {
      KVFOLD_UNROLL
      for (int v = 0; v < kLinearVectors; ++v) {
        F numbers = load_floats<E>(weights.at(v, step));
        if constexpr (is_scaled(E)) numbers *= scales[v];
        KVFOLD_UNROLL
        for (int t = 0; t < T; ++t) sums[t][v] = fma(numbers, splat(x[t * kGroup + step]), sums[t][v]);
      }
    }
  }
  store_tile(sums, first, out);
}
