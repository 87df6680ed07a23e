// Rows of floats times one section of a page. Both of attention's products are this: queries times keys, and softmax
// weights times values.
//
// A section's number is scale[d] * level[d][lane] + offset[d], so a row x gives
//
//   sum_d (x[d] * scale[d]) * level[d][lane]  +  sum_d x[d] * offset[d].
//
// The scales are folded into the row, which is then rounded to 8 bits if the levels are integers, and the offsets give
// one number for all lanes. The codes go from memory to the multiplier as they are, each read once for a tile of rows.

// The next page is prefetched while this one is worked on: in address order, which memory delivers much faster than a
// tile's strided lines, and at an even pace. Folding takes this many of its bytes for each number of a row in each of
// its two passes over the first rows, and the tiles share the rest.
constexpr int fold_pace(Element e) { return is_integer(e) ? bits(e) : 0; }

template <Element E>
KVFOLD_INLINE void prefetch_while_folding(const uint8_t* codes, int64_t& ahead) {
  constexpr int kBytes = kWidth * fold_pace(E);
  if (!codes) return;
  KVFOLD_UNROLL
  for (int line = 0; line < kBytes; line += kLine) prefetch(codes, ahead + line);
  ahead += kBytes;
}

// Folding takes two passes over up to four rows, whose chains of dependent operations then overlap. Each of `constants`
// sums, across its lanes, to what every lane of that row's product gains.
//
// The first pass takes row r's numbers from number(r, d). For float codes it stores the folded rows, and for integer
// codes it returns, in lane r, the largest that the row will have to round.
template <Element E, bool kPositive, int R, class Number>
KVFOLD_INLINE F scale_rows(const Number& number, const float* scales, int depth, uint8_t* operands, F* constants,
                           const uint8_t* codes, int64_t ahead) {
  constexpr bool kPaired = kPairedRange && E == Element::Int8;
  const float* offsets = scales + depth;
  F peaks[4] = {}, sums[R];
  KVFOLD_UNROLL
  for (int r = 0; r < R; ++r) sums[r] = kPositive ? constants[r] : F{};
  for (int d = 0; d < depth; d += kWidth) {
    prefetch_while_folding<E>(codes, ahead);
    const F scale = load(scales + d), offset = load(offsets + d);
    KVFOLD_UNROLL
    for (int r = 0; r < R; ++r) {
      const F value = in_register(number(r, d)), scaled = value * scale;
      sums[r] = fma(value, offset, sums[r]);
      if constexpr (!is_integer(E)) store(operands + (r * depth + d) * sizeof(float), scaled);
      else if constexpr (kPositive || kPaired) peaks[r] = max(peaks[r], extent<kPositive, kPaired>(scaled));
      else peaks[r] = max_magnitude(peaks[r], scaled);
    }
  }
  KVFOLD_UNROLL
  for (int r = 0; r < R; ++r) constants[r] = sums[r];
  return max(max_four(peaks), splat(1e-30f));
}

// Softmax weights (kPositive) take the unsigned side of the multiply, which gives them one more bit.
template <bool kPositive>
constexpr float kRoundedTop = kPositive ? kUnsignedTop : 127;

// The second pass, for integer codes. A unit of row r is worth steps[r], and `inverses` are their reciprocals.
template <Element E, bool kPositive, int R>
KVFOLD_INLINE void round_rows(const float* x, const float* scales, int depth, const float* steps, const float* inverses,
                              uint8_t* operands, F* constants, const uint8_t* codes, int64_t ahead) {
  U totals[R] = {};
  const auto vectors = [&]<int N>(int d) __attribute__((always_inline)) {
    F scale[N];
    KVFOLD_UNROLL
    for (int v = 0; v < N; ++v) scale[v] = load(scales + d + v * kWidth), prefetch_while_folding<E>(codes, ahead);
    KVFOLD_UNROLL
    for (int r = 0; r < R; ++r) {
      const F inverse = splat(inverses[r]);
      I rounded[N];
      KVFOLD_UNROLL
      for (int v = 0; v < N; ++v) {
        rounded[v] = round_to_int(load(x + r * depth + d + v * kWidth) * scale[v] * inverse);
        totals[r] += (U)rounded[v];
      }
      store_bytes(operands + r * depth + d, rounded, kPositive);
    }
  };
  int d = 0;
  for (; d + 4 * kWidth <= depth; d += 4 * kWidth) vectors.template operator()<4>(d);
  for (; d < depth; d += kWidth) vectors.template operator()<1>(d);
  // The multiply sees code - bias where the level is code - top_level. Making that up from the rounded row, not the
  // float one, is what centres the codes: rounding errors then meet levels that are small and of either sign.
  constexpr float kBias = bits(E) < 8 ? 0 : kPositive ? 128 : kByteBias;
  KVFOLD_UNROLL
  for (int r = 0; r < R; ++r)
    constants[r] = fma(to_float((I)totals[r]), splat(steps[r]) * (kBias - top_level(E)), constants[r]);
}

struct Product {
  const uint8_t* codes;
  int depth, lanes;
  int needed_lanes;  // those after them may be left as they are
  int64_t ahead;     // bytes from these codes to the first that the tiles prefetch
  int pace;          // bytes that they prefetch for each kLine that they read

  const uint8_t* operands;  // [row] folded rows, as bytes for integer codes and as floats for others
  int64_t operand_stride;
  const float* steps;      // [row]
  const float* constants;  // [row] out = product * step + constant; if null, out += product * step
  float* out;              // [row][lanes]
  int64_t out_stride;
};

template <Element E, bool kPositive, int R, int V>
KVFOLD_INLINE void integer_step(const uint8_t* codes, const uint8_t* operands, int64_t stride, I (&sums)[R][V]) {
  if constexpr (bits(E) < 8) {
    constexpr int kFields = 8 / bits(E);  // in a byte
    const auto field = [&](int v, int index) __attribute__((always_inline)) {
      return load<I>(codes + v * sizeof(I)) >> bits(E) * index & ((1 << bits(E)) - 1) * 0x01010101;
    };
    const auto multiply = [&](I sum, I nibbles, const uint8_t* four) __attribute__((always_inline)) {
      return kPositive ? dot_nibbles(sum, splat_bytes(four), nibbles) : dot_nibbles(sum, nibbles, splat_bytes(four));
    };
    if constexpr (kNarrowSums) {
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) {
        I fields[kFields];
        KVFOLD_UNROLL
        for (int i = 0; i < kFields; ++i) fields[i] = field(v, i);
        KVFOLD_UNROLL
        for (int r = 0; r < R; ++r) {
          I narrow{};
          KVFOLD_UNROLL
          for (int i = 0; i < kFields; ++i) narrow = multiply(narrow, fields[i], operands + r * stride + 4 * i);
          sums[r][v] += widen(narrow);
        }
      }
    } else {
      KVFOLD_UNROLL
      for (int i = 0; i < kFields; ++i) {
        I nibbles[V];
        KVFOLD_UNROLL
        for (int v = 0; v < V; ++v) nibbles[v] = field(v, i);
        KVFOLD_UNROLL
        for (int r = 0; r < R; ++r) {
          KVFOLD_UNROLL
          for (int v = 0; v < V; ++v) sums[r][v] = multiply(sums[r][v], nibbles[v], operands + r * stride + 4 * i);
        }
      }
    }
  } else {
    I bytes[V];
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) {
      const I stored = load<I>(codes + v * sizeof(I));
      bytes[v] = kPositive ? minus_128(stored) : minus_bias(stored);
    }
    KVFOLD_UNROLL
    for (int r = 0; r < R; ++r) {
      const I four = splat_bytes(operands + r * stride);
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) {
        if constexpr (kPositive) sums[r][v] = dot(sums[r][v], four, bytes[v]);
        else sums[r][v] = dot(sums[r][v], bytes[v], four);
      }
    }
  }
}

template <Element E, int R, int V>
KVFOLD_INLINE void float_step(const uint8_t* codes, const uint8_t* operands, int64_t stride, F (&sums)[R][V]) {
  F numbers[V];
  KVFOLD_UNROLL
  for (int v = 0; v < V; ++v) numbers[v] = load_floats<E>(codes + v * kWidth * bits(E) / 8);
  KVFOLD_UNROLL
  for (int r = 0; r < R; ++r) {
    const F factor = splat(load<float>(operands + r * stride));
    KVFOLD_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = fma(numbers[v], factor, sums[r][v]);
  }
}

// R rows from `row`, by V vectors of lanes from `lane`. A kLight tile is one of so many that share the prefetching that
// a line for each step is enough.
template <Element E, bool kPositive, int R, int V, bool kLight>
KVFOLD_INLINE void product_tile(const Product& p, int row, int lane, int64_t& ahead, int64_t pace) {
  constexpr int kDepths = is_integer(E) ? 32 / bits(E) : 1, kLaneBytes = kDepths * bits(E) / 8;
  constexpr int kLines = kLight ? 1 : ceil_div(V * kWidth * kLaneBytes, kLine);
  constexpr int kStepBytes = is_integer(E) ? kDepths : sizeof(float);
  std::conditional_t<is_integer(E), I, F> sums[R][V] = {};
  const int64_t stride = p.lanes * kLaneBytes, operand_stride = p.operand_stride;
  const uint8_t *const start = p.codes, *codes = start + lane * kLaneBytes;
  const uint8_t *operands = p.operands + row * operand_stride, *end = operands + p.depth * (kStepBytes / kDepths);
  do {
    KVFOLD_UNROLL
    for (int line = 0; line < kLines; ++line) prefetch(start, ahead + line * kLine);
    if constexpr (is_integer(E)) integer_step<E, kPositive>(codes, operands, operand_stride, sums);
    else float_step<E>(codes, operands, operand_stride, sums);
    codes += stride, ahead += pace;
  } while ((operands += kStepBytes) < end);

  const float *steps = p.steps + row, *constants = p.constants;
  float* out = p.out + row * p.out_stride + lane;
  const int64_t out_stride = p.out_stride;
  const auto finish = [&](const auto& base) __attribute__((always_inline)) {
    KVFOLD_UNROLL
    for (int r = 0; r < R; ++r, out += out_stride) {
      const F step = splat(steps[r]);
      F bases[V];
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) bases[v] = base(r, v);
      KVFOLD_UNROLL
      for (int v = 0; v < V; ++v) store(out + v * kWidth, fma(__builtin_convertvector(sums[r][v], F), step, bases[v]));
    }
  };
  if (constants) finish([&](int r, int) __attribute__((always_inline)) { return splat(constants[row + r]); });
  else finish([&](int, int v) __attribute__((always_inline)) { return load(out + v * kWidth); });
}

// `tiles` tiles of R rows from `row`, each by `widths` times V vectors from `lane`. Together they prefetch once what
// they read.
template <Element E, bool kPositive, int R, int V, bool kLight = false>
__attribute__((noinline)) void product_tiles(const Product& product, int row, int tiles, int lane, int widths) {
  constexpr int kDepths = is_integer(E) ? 32 / bits(E) : 1, kLaneBytes = kDepths * bits(E) / 8;
  const Product p = product;  // a copy, which no store can change
  int64_t ahead = p.ahead + lane * kLaneBytes * ceil_div(p.depth, kDepths) * p.pace / kLine;
  const int64_t pace = (V * kWidth * kLaneBytes * p.pace / kLine + tiles - 1) / tiles;
  for (int width = 0; width < widths; ++width) {
    for (int tile = 0; tile < tiles; ++tile)
      product_tile<E, kPositive, R, V, kLight>(p, row + tile * R, lane + width * V * kWidth, ahead, pace);
  }
}

template <Element E, bool kPositive>
void multiply(const Product& p, int rows) {
  constexpr bool kUnsigned = kPositive && is_integer(E);
  constexpr int kTileLanes = kPageVectors * kWidth;
  const int widths = round_up(p.needed_lanes, 16) / kTileLanes, lane = widths * kTileLanes;
  for (int row = 0; row < rows;) {
    // Seven rows run faster as four and three than as six and one.
    const int left = rows - row, whole = left / kPageRows - (left % kPageRows && left % kPageRows < kPageRows / 2 + 1);
    const int tiles = std::max(whole, 1), count = whole > 0 ? kPageRows : left > kPageRows ? (left + 1) / 2 : left;
    with_constant<kPageRows>(count, [&](auto tile) {
      if (tile.value == kPageRows && tiles >= kPageVectors)
        product_tiles<E, kUnsigned, kPageRows, kPageVectors, true>(p, row, tiles, 0, widths);
      else product_tiles<E, kUnsigned, tile.value, kPageVectors>(p, row, tiles, 0, widths);
      if constexpr (kTileLanes > 16) {
        if (lane >= p.needed_lanes) return;
        with_constant<kPageVectors - 1>(ceil_div(p.needed_lanes - lane, kWidth), [&](auto vectors) {
          product_tiles<E, kUnsigned, tile.value, vectors.value>(p, row, tiles, lane, 1);
        });
      }
    });
    row += tiles * count;
  }
}

// A latent is stored for the first product, with tokens as lanes. These turn one page of it for the second.
using Sixteen = uint8_t __attribute__((vector_size(16)));
using Eight = uint16_t __attribute__((vector_size(16)));

// [channel / 4][token][4] -> int8 codes [token / 4][channel][4]. Sixteen bytes are a 4 by 4 block of either.
template <Element E>
void transpose_integers(const uint8_t* codes, int channels, uint8_t* out) {
  for (int c = 0; c < channels; c += 32 / bits(E)) {
    for (int token = 0; token < kPage; token += 4, codes += sizeof(Sixteen)) {
      Sixteen block = load<Sixteen>(codes);
      block = __builtin_shufflevector(block, block, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
      uint8_t* target = out + token * channels + c * 4;
      if constexpr (E == Element::Int8) {
        store(target, block);
      } else {  // biased so that an int8 level is the int4 level
        store(target, (block & 15) + 120);
        store(target + sizeof block, (block >> 4) + 120);
      }
    }
  }
}

// [channel][token] -> f16 [token][channel], without the gain of `load_gain`.
template <Element E>
void transpose_floats(const uint8_t* codes, int channels, int tokens, uint8_t* out) {
  for (int c = 0; c < channels; c += 8) {
    for (int token = 0; token < tokens; token += 8) {
      Eight block[8];
      KVFOLD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint8_t* source = codes + ((c + i) * kPage + token) * bits(E) / 8;
        if constexpr (E == Element::F16) {
          block[i] = load<Eight>(source);
        } else {
          using Words = uint64_t __attribute__((vector_size(16)));
          const Sixteen bytes = (Sixteen)Words{load<uint64_t>(source), 0};
          block[i] =
              (Eight)__builtin_shufflevector(Sixteen{}, bytes, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
          if constexpr (E == Element::E4M3) block[i] = (block[i] & 0x8000) | (block[i] >> 1 & 0x3F80);
        }
      }
      KVFOLD_UNROLL
      for (int pass = 0; pass < 3; ++pass) {  // three perfect shuffles transpose eight rows
        Eight mixed[8];
        KVFOLD_UNROLL
        for (int i = 0; i < 4; ++i) {
          mixed[2 * i] = __builtin_shufflevector(block[i], block[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
          mixed[2 * i + 1] = __builtin_shufflevector(block[i], block[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        KVFOLD_UNROLL
        for (int i = 0; i < 8; ++i) block[i] = mixed[i];
      }
      KVFOLD_UNROLL
      for (int i = 0; i < 8; ++i) store(out + ((token + i) * channels + c) * 2, block[i]);
    }
  }
}
