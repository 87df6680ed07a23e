// The inner loop for integer formats of any description.
//
// A *run* is the columns that share both a weight's scale and an activation's: 16 or 32. It adds to each output
//
//   weights' scale * activations' scale * sum of (code - zero) * activation's code + weights' offset * sum of
//   activations
//
// where the first sum is an exact integer. A few tiles of tokens read codes and scales straight from the panels. For
// more, a pair of panels is first unpacked to a byte for each code and a float for each scale, which stay in L2 for all
// the tiles. One loop takes either source, so the bits are the same.
//
// For each vector of outputs, 32 columns cost eight integer products and two float ones. Offsets add a float product,
// and groups of 16 add two, so such formats prefill at no more than 10/11 and 10/12 of int4's rate.

// Unpacking takes about as long as one tile, mostly in stores, and makes each tile up to an eighth quicker.
constexpr int kTilesToUnpack = 8;

template <int kRunColumns, bool kFitsNarrow>
struct Run {
  static constexpr int kColumns = kRunColumns, kSteps = kColumns / 4;
  static constexpr bool kNarrow = kFitsNarrow;

  // The sum of the activations of run `index` of a group.
  static KVFOLD_INLINE int32_t total(const ActivationGroup& x, int index) {
    return kColumns == kGroup ? x.sums[1] : index == 0 ? x.sums[0] : x.sums[1] - x.sums[0];
  }
  static KVFOLD_INLINE float float_total(const ActivationGroup& x, int index) {
    return kColumns == kGroup ? x.total : x.scale * static_cast<float>(total(x, index));
  }

  I codes[kSteps][kLinearVectors];
  F scales[kLinearVectors], offsets[kLinearVectors];
};

// A narrow sum takes two products a step. Their activations add up to at most 128 with kPairedRange, and otherwise 254.
constexpr bool fits_narrow(int code_bits, int columns) {
  return kNarrowSums && ((1 << code_bits) - 1) * (kPairedRange ? 128 : 254) * (columns / 4) <= INT16_MAX;
}

template <class Code, bool kTable, class R>
class PackedRuns {
 public:
  using Run = R;

  KVFOLD_INLINE PackedRuns(const PanelPair& pair, int first)
      : cursor_(pair, first), header_(pair.weight->format, pair.panels, first) {
    if constexpr (kTable) {
      for (int code = 0; code < 16; ++code) table_[code] = (*pair.weight->format.table)[code] + 128 - kByteBias;
    }
  }

  // Asked at run time, which halves the number of tiles to compile.
  static KVFOLD_INLINE bool has_offsets(const WeightFormat& format) { return format.has_offsets(); }
  KVFOLD_INLINE void begin_run() { header_.advance(R::kColumns); }
  KVFOLD_INLINE I codes(int run, int step, int v) const {
    const auto word = [&](int i) __attribute__((always_inline)) { return load<U>(cursor_.at(v, i)); };
    const I codes = (I)unpack_step<Code::kBits>(word, run * R::kSteps + step);
    if constexpr (kTable) return look_up(table_, codes);
    return Code::kBits == 8 ? minus_bias(codes) : codes;
  }
  KVFOLD_INLINE F scale(int, int v) const { return header_.scales[v]; }
  KVFOLD_INLINE F offset(int, int v) const { return header_.offsets[v]; }
  KVFOLD_INLINE void next_group() { cursor_.next_group(); }

 private:
  TileCursor<Code> cursor_;
  ScaleReader<kLinearVectors> header_;
  uint8_t table_[16];
};

// Enough for a pair of panels in any format.
constexpr int64_t kUnpackedGroupBytes = 2 * sizeof(Run<16, false>) * (kTileColumns / kTileWidth);
static_assert(sizeof(ScalesByMantissa<true>) <= 2 * sizeof(Run<16, false>));

template <class R>
KVFOLD_INLINE R* unpacked_runs(const PanelPair& pair, int first) {
  return reinterpret_cast<R*>(pair.unpacked) + first / kTileWidth * pair.weight->groups() * (kGroup / R::kColumns);
}

template <class R, bool kOffsets>
class UnpackedRuns {
 public:
  using Run = R;

  KVFOLD_INLINE UnpackedRuns(const PanelPair& pair, int first)
      : runs_(unpacked_runs<R>(pair, first)), ahead_(pair, first) {}

  static KVFOLD_INLINE bool has_offsets(const WeightFormat&) { return kOffsets; }
  KVFOLD_INLINE void begin_run() {}
  KVFOLD_INLINE I codes(int run, int step, int v) const { return runs_[run].codes[step][v]; }
  KVFOLD_INLINE F scale(int run, int v) const { return runs_[run].scales[v]; }
  KVFOLD_INLINE F offset(int run, int v) const { return runs_[run].offsets[v]; }
  KVFOLD_INLINE void next_group() { runs_ += kGroup / R::kColumns, ahead_.fetch(kRunPrefetches); }

 private:
  const R* runs_;
  Prefetcher ahead_;
};

template <class Packed>
void unpack(const PanelPair& pair, int first) {
  using R = typename Packed::Run;
  R* out = unpacked_runs<R>(pair, first);
  const bool offsets = pair.weight->format.has_offsets();
  Packed weights(pair, first);
  for (int64_t group = pair.weight->groups(); group > 0; --group, weights.next_group()) {
    KVFOLD_UNROLL
    for (int run = 0; run < kGroup / R::kColumns; ++run, ++out) {
      weights.begin_run();
      KVFOLD_UNROLL
      for (int v = 0; v < kLinearVectors; ++v) {
        I codes[R::kSteps];  // all loaded before any is stored, or each store would make the words be loaded again
        KVFOLD_UNROLL
        for (int step = 0; step < R::kSteps; ++step) codes[step] = weights.codes(run, step, v);
        KVFOLD_UNROLL
        for (int step = 0; step < R::kSteps; ++step) out->codes[step][v] = codes[step];
        out->scales[v] = weights.scale(run, v);
        if (offsets) out->offsets[v] = weights.offset(run, v);
      }
    }
  }
}

// `shift` is what turns a code, as `weights` gives it, into its level.
template <class R, int T, class Source>
KVFOLD_INLINE void multiply_run(const Source& weights, int run, int32_t shift, bool offsets, const ActivationGroup* x,
                                F (&sums)[T][kLinearVectors]) {
  constexpr int V = kLinearVectors;
  const auto start = [&](int t) __attribute__((always_inline)) { return I{} + shift * R::total(x[t], run); };
  I dots[T][V];
  KVFOLD_UNROLL
  for (int t = 0; t < T; ++t) {
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) dots[t][v] = R::kNarrow ? I{} : start(t);
  }
  KVFOLD_UNROLL
  for (int step = 0; step < R::kSteps; ++step) {
    I codes[V];
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) codes[v] = weights.codes(run, step, v);
    KVFOLD_UNROLL
    for (int t = 0; t < T; ++t) {
      const I four = splat_bytes(x[t].codes + run * R::kColumns + 4 * step);
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v)
        dots[t][v] = R::kNarrow ? dot_nibbles(dots[t][v], codes[v], four) : dot(dots[t][v], codes[v], four);
    }
  }
  KVFOLD_UNROLL
  for (int t = 0; t < T; ++t) {
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) {
      const F whole = to_float(R::kNarrow ? widen(dots[t][v]) + start(t) : dots[t][v]), scale = weights.scale(run, v);
      sums[t][v] = fma(whole, scale * x[t].scale, sums[t][v]);
      if (offsets) sums[t][v] = fma(weights.offset(run, v), splat(R::float_total(x[t], run)), sums[t][v]);
    }
  }
}

template <class Source, int T>
void run_tile(const PanelPair& pair, int first, Tokens tokens, TileSums& out) {
  using R = typename Source::Run;
  const ActivationGroup* x = tokens.codes;
  const WeightFormat& format = pair.weight->format;
  const bool offsets = Source::has_offsets(format);
  const int32_t shift = (format.bits == 8 || format.table ? kByteBias : 0) - (offsets ? 0 : format.zero());
  Source weights(pair, first);
  F sums[T][kLinearVectors] = {};
  const auto loop = [&](int32_t shift, bool offsets) __attribute__((always_inline)) {
    for (int64_t group = pair.weight->groups(); group > 0; --group, x += T, weights.next_group()) {
      KVFOLD_UNROLL
      for (int run = 0; run < kGroup / R::kColumns; ++run) {
        weights.begin_run();
        multiply_run<R, T>(weights, run, shift, offsets, x, sums);
      }
    }
  };
  offsets ? loop(kByteBias ? shift : 0, true) : loop(shift, false);
  store_tile(sums, first, out);
}

template <class Code, bool kTable, int kColumns>
Routines run_routines(const WeightFormat& format) {
  using R = Run<kColumns, fits_narrow(kTable ? 8 : Code::kBits, kColumns)>;
  using Packed = PackedRuns<Code, kTable, R>;
  return {for_each_height([](auto t) { return run_tile<Packed, t.value>; }),
          TileCursor<Code>::kPrefetches,
          unpack<Packed>,
          format.has_offsets() ? run_tile<UnpackedRuns<R, true>, kLinearTokens>
                               : run_tile<UnpackedRuns<R, false>, kLinearTokens>,
          TileCursor<Code>::kPrefetches,
          kTilesToUnpack};
}

template <class Code>
Routines routines_for(const WeightFormat& format) {
  constexpr int kPrefetches = TileCursor<Code>::kPrefetches;
  if constexpr (!Code::kInteger) {
    return {for_each_height([](auto t) { return float_tile<Code, t.value>; }), kPrefetches};
  } else {
    if constexpr (Code::kBits == 4 || Code::kBits == 8) {
      const auto tiles = for_each_height([](auto t) { return plain_tile<Code, t.value>; });
      if constexpr (Code::kBits == 4 && kCoarseScales) {
        if (format.plain()) return with_coarse_scales<false>({tiles, kPrefetches});
      }
      if (format.plain()) return {tiles, kPrefetches};
    }
    if constexpr (Code::kBits == 4 && kCoarseScales) {
      if (is_q4_k(format))
        return with_coarse_scales<true>({for_each_height([](auto t) { return q4_k_tile<t.value>; }), kPrefetches});
    }
    if constexpr (Code::kBits == 4) {
      if (format.table)
        return format.group == 16 ? run_routines<Code, true, 16>(format) : run_routines<Code, true, kGroup>(format);
    }
    return format.group == 16 ? run_routines<Code, false, 16>(format) : run_routines<Code, false, kGroup>(format);
  }
}
