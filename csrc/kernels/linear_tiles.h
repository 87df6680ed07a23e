// The inner loops of a linear: a few tokens times two panels of weights, with every sum in a register.
//
// Each output is summed over its columns in order, in a lane of its own. So its bits are the same whatever the tile's
// shape, and whichever other tokens are in the batch.
//
// One token reads each weight once and does one multiply-add with it, so decode runs at the speed of memory. With
// many tokens the weights stay in cache, and each group costs eight integer products and two float ones for each
// vector of outputs, which caps prefill at 80% of the int8 peak. coarse_scales.h saves one of the two.

constexpr int kTileColumns = 2 * kPanel;
using TileSums = float[kLinearTokens][kTileColumns];

constexpr int kTileWidth = kLinearVectors * kWidth;  // the columns of a pair that one pass makes
constexpr int kTilePanels = ceil_div(kTileWidth, kPanel);

struct PanelPair {
  const Weight* weight;  // for its format and its sizes
  const uint8_t* panels[2];
  uint8_t* unpacked;  // the thread's own room, for formats that need it
  // While a pair is multiplied, the next is prefetched at an even pace, each pass over the columns taking its share.
  // Bursts would stall on the queue of misses, and then leave memory idle.
  const uint8_t* next[2];
  int64_t fetched;  // bytes of each next panel that earlier passes have asked for
  int64_t pace;     // bytes from one prefetch to the next
};

// A tile's T tokens, in whichever forms the linear's weights need.
struct Tokens {
  const ActivationGroup* codes;  // [group][T]
  const float* numbers;          // [group][T][32]
};

// What multiplies a format. Each function takes the kTileWidth columns from `first`.
struct Routines {
  using Tile = void (*)(const PanelPair&, int first, Tokens, TileSums&);

  std::array<Tile, kLinearTokens> tiles{};  // for 1 token, for 2, and so on
  int prefetches = 0;                       // that each of those makes for a group
  // Optional: a quicker tile of kLinearTokens, which reads what `unpack` left.
  void (*unpack)(const PanelPair&, int first) = nullptr;
  Tile unpacked_tile = nullptr;
  int unpack_prefetches = 0;
  int tiles_to_unpack = 0;  // the fewest that repay it
  bool coarse = false;      // whether it needs coarse scales for the activations
};

// {tile(integral_constant<1>), tile(integral_constant<2>), ...}
template <class Choose>
std::array<Routines::Tile, kLinearTokens> for_each_height(const Choose& tile) {
  std::array<Routines::Tile, kLinearTokens> tiles;
  for (int t = 1; t <= kLinearTokens; ++t)
    with_constant<kLinearTokens>(t, [&](auto height) { tiles[t - 1] = tile(height); });
  return tiles;
}

// For each group, in a tile that reads what `unpack` left. With that many tiles, there are several for each line.
constexpr int kRunPrefetches = 2;

class Prefetcher {
 public:
  KVFOLD_INLINE Prefetcher(const PanelPair& pair, int first) : pace_(pair.pace) {
    for (int p = 0; p < kTilePanels; ++p)
      at_[p] = reinterpret_cast<uintptr_t>(pair.next[first / kPanel + p]) + pair.fetched;
  }

  KVFOLD_INLINE void fetch(int count) {
    for (int p = 0; p < kTilePanels; ++p) {
      KVFOLD_UNROLL
      for (int i = 0; i < count; ++i, at_[p] += pace_) prefetch(nullptr, at_[p]);
    }
  }

 private:
  uintptr_t at_[kTilePanels];
  int64_t pace_;
};

// Where each vector of the tile finds its codes, starting from column `first` of the pair.
template <class Code>
struct TileCursor {
  // A group's codes fill a line for each of their bits, and its scales at most one more in any common format.
  static constexpr int kPrefetches = Code::kBits + (Code::kBits <= 8);

  KVFOLD_INLINE TileCursor(const PanelPair& pair, int first) : ahead(pair, first) {
    for (int p = 0; p < kTilePanels; ++p) {
      codes[p] = pair.panels[first / kPanel + p] + pair.weight->header_bytes + first % kPanel * Code::kPiece;
    }
  }

  KVFOLD_INLINE const uint8_t* at(int vector, int piece) const {
    return codes[vector * kWidth / kPanel] + (piece * kPanel + vector * kWidth % kPanel) * Code::kPiece;
  }

  KVFOLD_INLINE void next_group(int prefetches = kPrefetches) {
    ahead.fetch(prefetches);
    for (int p = 0; p < kTilePanels; ++p) codes[p] += kGroupBytes<Code>;
  }

  const uint8_t* codes[kTilePanels];
  Prefetcher ahead;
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
template <class Code, int T, class Start>
KVFOLD_INLINE void multiply_group(const TileCursor<Code>& weights, const ActivationGroup* x,
                                  I (&dots)[T][kLinearVectors], const Start& start_of) {
  constexpr int V = kLinearVectors;
  constexpr bool kNibbles = Code::kBits == 4, kStartLate = kNibbles ? kNarrowSums : kByteBias == 128;
  KVFOLD_UNROLL
  for (int t = 0; t < T; ++t) {
    const int32_t start = start_of(x[t]);
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) dots[t][v] = kStartLate ? I{} : I{} + start;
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
      for (int v = 0; v < V; ++v) dots[t][v] = widen(dots[t][v]) + start_of(x[t]);
    }
  }
}

// For plain formats of 4 and 8 bits, whose codes take so little unpacking that each tile does its own.
template <class Code, int T>
void plain_tile(const PanelPair& pair, int first, Tokens tokens, TileSums& out) {
  const ActivationGroup* x = tokens.codes;
  TileCursor<Code> weights(pair, first);
  F sums[T][kLinearVectors] = {};
  const uint8_t* scales[kTilePanels];
  for (int p = 0; p < kTilePanels; ++p) scales[p] = pair.panels[first / kPanel + p] + first % kPanel * 2;
  for (int64_t group = pair.weight->groups(); group > 0; --group, x += T, weights.next_group()) {
    I dots[T][kLinearVectors];
    multiply_group<Code, T>(weights, x, dots,
                            [](const ActivationGroup& a) { return Code::kBits == 4 ? a.int4_start : a.int8_start; });
    KVFOLD_UNROLL
    for (int v = 0; v < kLinearVectors; ++v) {
      const F scale = load_f16(scales[v * kWidth / kPanel] + v * kWidth % kPanel * 2);
      KVFOLD_UNROLL
      for (int t = 0; t < T; ++t) sums[t][v] = fma(to_float(dots[t][v]), scale * x[t].scale, sums[t][v]);
    }
    for (int p = 0; p < kTilePanels; ++p) scales[p] += kPanel * 2;
  }
  store_tile(sums, first, out);
}

template <class Code, int T>
void float_tile(const PanelPair& pair, int first, Tokens tokens, TileSums& out) {
  const float* x = tokens.numbers;
  TileCursor<Code> weights(pair, first);
  F sums[T][kLinearVectors] = {};
  constexpr Element E = Code::kElement;
  ScaleReader<kLinearVectors> header(pair.weight->format, pair.panels, first);
  for (int64_t group = pair.weight->groups(); group > 0; --group, x += T * kGroup, weights.next_group()) {
    F scales[kLinearVectors];
    if constexpr (is_scaled(E)) {
      header.advance(kGroup);
      KVFOLD_UNROLL
      for (int v = 0; v < kLinearVectors; ++v) scales[v] = header.scales[v] * load_gain(E);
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
