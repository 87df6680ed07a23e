// A token's activations on their way into a linear: normed, scaled, and rounded to int8 in groups.

KVFOLD_INLINE float sum_squares(const float* x, int64_t count) {
  F even{}, odd{};
  for (int64_t i = 0; i < count; i += 2 * kWidth) {
    const F first = load_some(x + i, count - i),
            second = load_some(x + std::min(i + kWidth, count), count - i - kWidth);
    even = fma(first, first, even), odd = fma(second, second, odd);
  }
  return sum_lanes(even + odd);
}

KVFOLD_INLINE float inverse_rms(const float* x, int64_t count, float eps) {
  return 1 / std::sqrt(sum_squares(x, count) / static_cast<float>(count) + eps);
}

// One token's activations for one group of columns. A tile of T tokens stores them as [group][T].
struct ActivationGroup {
  int8_t codes[kGroup];
  float scale;
  int32_t int4_start, int8_start;  // what the sums start from, to cancel the bias of the weights' codes
  int16_t sums[2];                 // of the first 16 codes, and of them all
  float anchor;                    // for a coarse scale: see coarse_scales.h
  int32_t anchored_start;
  float total;       // of the numbers that the codes stand for
  int32_t mantissa;  // which one a coarse scale has, times the bytes of a tile's vectors
};

// A *coarse* scale is rounded up to this many bits after its leading one.
constexpr int kCoarseBits = 2, kCoarseShift = 23 - kCoarseBits, kMantissas = 1 << kCoarseBits;

constexpr int kGroupVectors = kGroup / kWidth;

// Four groups at once, which share the reductions across lanes and the division. Only `count` of them are stored.
KVFOLD_INLINE void quantize_groups(const F (&x)[4][kGroupVectors], int64_t count, ActivationGroup* out, int64_t stride,
                                   bool coarse) {
  F peaks[4], totals[4] = {}, halves[4] = {};
  KVFOLD_UNROLL
  for (int g = 0; g < 4; ++g) {
    peaks[g] = extent(x[g][0]);
    for (int v = 1; v < kGroupVectors; ++v) peaks[g] = max(peaks[g], extent(x[g][v]));
  }
  // A coarse scale's floor keeps its product with any f16 clear of the subnormal numbers, so that it is exact.
  const F tops = max(splat(coarse ? 1e-25f : 1e-30f), max_four(peaks));
  F steps = tops * (1.0f / 127);
  if (coarse) steps = (F)(((U)steps + ((1 << kCoarseShift) - 1)) >> kCoarseShift << kCoarseShift);
  const F inverses = coarse ? 1 / steps : 127 / tops;
  KVFOLD_UNROLL
  for (int g = 0; g < 4; ++g) {
    for (int v = 0; v < kGroupVectors && g < count; ++v) {
      const F levels = fma(x[g][v], splat(inverses[g]), splat(kRounder));
      store_u8(out[g * stride].codes + v * kWidth, (I)levels);
      totals[g] += levels - kRounder;
      if (v < kGroupVectors / 2) halves[g] = totals[g];
    }
  }
  // A NaN or an infinity has no code, so it reaches the outputs through the scale.
  const F sums = sum_four(totals), scales = fma(sums, F{}, steps);
  const F anchors = fma((F)((I)scales & 0x7F800000), splat(kRounder), scales * 0);
  const I wholes = round_to_int(sums), firsts = round_to_int(sum_four(halves));
  KVFOLD_UNROLL
  for (int g = 0; g < 4; ++g) {
    if (g >= count) break;
    const int32_t whole = static_cast<int16_t>(wholes[g]);
    out[g * stride].scale = scales[g];
    out[g * stride].int4_start = -8 * whole;
    out[g * stride].anchor = anchors[g];
    out[g * stride].anchored_start = ((U)anchors)[g] - 8 * whole;
    out[g * stride].total = scales[g] * sums[g];
    out[g * stride].mantissa = (((U)scales)[g] >> kCoarseShift) % kMantissas * kLinearVectors * sizeof(F);
    out[g * stride].int8_start = (kByteBias - 128) * whole;
    out[g * stride].sums[0] = static_cast<int16_t>(firsts[g]), out[g * stride].sums[1] = static_cast<int16_t>(whole);
  }
}

__attribute__((noinline)) const float* gather(const float* x, const int32_t* order, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = x[order[i]];
  return out;
}

// Writes a row's groups `stride` apart: as codes, as floats, or both. It does only one of `pieces` runs of them.
void prepare_row(const Linear& op, int64_t row, ActivationGroup* codes, float* numbers, int64_t stride, bool coarse,
                 int64_t piece, int64_t pieces) {
  const float* const in_order[] = {op.x.at(row), op.norm_gain, op.input_scale};
  const int64_t columns = op.x.dim;
  const float norm = op.norm_gain ? inverse_rms(op.x.at(row), columns, op.norm_eps) : 1;
  const auto four_groups = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
    float gathered[3][4 * kGroup];
    const auto columns_of = [&](int which) {
      if (!in_order[which]) return in_order[which];
      if (!op.input_order) return in_order[which] + first * kGroup;
      return gather(in_order[which], op.input_order + first * kGroup, count, gathered[which]);
    };
    const float *source = columns_of(0), *gain = columns_of(1), *scale = columns_of(2);
    F x[4][kGroupVectors] = {};
    KVFOLD_UNROLL
    for (int g = 0; g < 4; ++g) {
      if (g * kGroup >= count) break;
      KVFOLD_UNROLL
      for (int v = 0; v < kGroupVectors; ++v) {
        const int64_t offset = g * kGroup + v * kWidth, at = std::min(offset, count), left = count - offset;
        x[g][v] = load_some(source + at, left);
        if (gain) x[g][v] = x[g][v] * norm * load_some(gain + at, left);
        if (scale) x[g][v] *= load_some(scale + at, left);
        if (numbers) store(numbers + (first + g) * stride * kGroup + v * kWidth, x[g][v]);
      }
    }
    if (codes) quantize_groups(x, ceil_div(count, kGroup), codes + first * stride, stride, coarse);
  };
  const int64_t fours = columns / (4 * kGroup);
  int64_t group = fours * piece / pieces * 4;
  for (const int64_t end = fours * (piece + 1) / pieces * 4; group < end; group += 4) four_groups(group, 4 * kGroup);
  if (piece + 1 == pieces && group * kGroup < columns) four_groups(group, columns - group * kGroup);
}
