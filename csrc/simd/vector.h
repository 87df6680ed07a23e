// Vector helpers that are the same over every layer.

using U = uint32_t __attribute__((vector_size(sizeof(I))));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRounder = 0x1.8p23f;  // adding it to a small number leaves the nearest integer in the low bits
constexpr float kLog2e = std::numbers::log2e_v<float>;

template <class T = F>
KVFOLD_INLINE T load(const void* p) {
  T x;
  std::memcpy(&x, p, sizeof x);
  return x;
}

template <class T>
KVFOLD_INLINE void store(void* p, T x) {
  std::memcpy(p, &x, sizeof x);
}

// At most `count` floats, with zeros for the rest.
KVFOLD_INLINE F load_some(const float* p, int64_t count) {
  if (count >= kWidth) [[likely]]
    return load(p);
  float lanes[kWidth] = {};
  if (count > 0) std::memcpy(lanes, p, count * sizeof(float));
  return load(lanes);
}

KVFOLD_INLINE void store_some(float* p, F x, int64_t count) {
  if (count >= kWidth) [[likely]]
    return store(p, x);
  float lanes[kWidth];
  store(lanes, x);
  if (count > 0) std::memcpy(p, lanes, count * sizeof(float));
}

// Calls body(i, count) for each vector of floats from `begin` to `end`. For all but the last, `count` is a constant.
template <class Body>
KVFOLD_INLINE void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kWidth <= end; begin += kWidth) body(begin, kWidth);
  if (begin < end) body(begin, end - begin);
}

KVFOLD_INLINE F splat(float x) { return x - F{}; }
KVFOLD_INLINE I splat_bytes(const void* four_bytes) { return load<int32_t>(four_bytes) + I{}; }
KVFOLD_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
KVFOLD_INLINE F abs(F x) { return (F)((I)x & 0x7FFFFFFF); }
// A layer may have quicker forms of these three. The first stops the compiler from loading a number again for each of
// its uses, and the second takes a `peak` that is not negative.
template <class Vector>
KVFOLD_INLINE Vector in_register(Vector x) {
  return x;
}
template <class Vector>
KVFOLD_INLINE Vector max_magnitude(Vector peak, Vector x) {
  return max(peak, abs(x));
}
template <int N>
KVFOLD_INLINE void store_bytes(uint8_t* p, const I (&x)[N], bool /* whether they are unsigned */) {
  KVFOLD_UNROLL
  for (int v = 0; v < N; ++v) store_u8(p + v * kWidth, x[v]);
}
// x86's min and max return their second operand when either is NaN, so in this order a NaN stays one.
KVFOLD_INLINE F clamp(F x, float low, float high) { return min(splat(high), max(splat(low), x)); }
KVFOLD_INLINE I low_nibbles(I x) { return x & 0x0F0F0F0F; }
KVFOLD_INLINE I high_nibbles(I x) { return x >> 4 & 0x0F0F0F0F; }
KVFOLD_INLINE I minus_128(I bytes) { return bytes ^ static_cast<int32_t>(0x80808080); }
KVFOLD_INLINE I minus_bias(I bytes) { return kByteBias ? minus_128(bytes) : bytes; }

KVFOLD_INLINE I lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I>(kIndices);
}

// Reduces four vectors at once, in a third of the operations. Lane i of the result is for x[i % 4].
template <class Combine, int... kLanes>
KVFOLD_INLINE F reduce_four(const F (&x)[4], const Combine& combine, std::integer_sequence<int, kLanes...>) {
  const auto interleave = [&](F a, F b) __attribute__((always_inline)) {
    return combine(__builtin_shufflevector(a, b, (kLanes / 4 * 4 + kLanes % 4 / 2 + kLanes % 2 * kWidth)...),
                   __builtin_shufflevector(a, b, (kLanes / 4 * 4 + kLanes % 4 / 2 + kLanes % 2 * kWidth + 2)...));
  };
  const F ab = interleave(x[0], x[1]), cd = interleave(x[2], x[3]);
  F all = combine(__builtin_shufflevector(ab, cd, (kLanes / 4 * 4 + kLanes % 2 + kLanes % 4 / 2 * kWidth)...),
                  __builtin_shufflevector(ab, cd, (kLanes / 4 * 4 + kLanes % 2 + kLanes % 4 / 2 * kWidth + 2)...));
  if constexpr (kWidth > 4) all = combine(all, __builtin_shufflevector(all, all, (kLanes ^ 4) % kWidth...));
  if constexpr (kWidth > 8) all = combine(all, __builtin_shufflevector(all, all, (kLanes ^ 8) % kWidth...));
  return all;
}

constexpr std::make_integer_sequence<int, kWidth> kEveryLane;

template <int... kLanes>
KVFOLD_INLINE F neighbours(F x, std::integer_sequence<int, kLanes...>) {
  return __builtin_shufflevector(x, x, (kLanes ^ 1)...);
}

// The largest lane of this is the range that the numbers need, if they are to be rounded for `dot`.
template <bool kPositive = false, bool kPaired = kPairedRange>
KVFOLD_INLINE F extent(F x) {
  if constexpr (!kPaired) return kPositive ? x : abs(x);
  const F pairs = x + neighbours(x, kEveryLane);
  return kPositive ? pairs : max(abs(x), abs(pairs));
}

KVFOLD_INLINE F sum_four(const F (&x)[4]) {
  return reduce_four(x, [](F a, F b) { return a + b; }, kEveryLane);
}
KVFOLD_INLINE F max_four(const F (&x)[4]) {
  return reduce_four(x, [](F a, F b) { return max(a, b); }, kEveryLane);
}
KVFOLD_INLINE void store_four(float* p, F x) { std::memcpy(p, &x, 4 * sizeof(float)); }

// 2^x for x below 127, by a Taylor series about the nearest integer: within 2e-7 at degree 6, and 6e-5 at degree 4.
// It is exactly 1 at 0. Below -80 it is exactly 0, which keeps slow subnormal numbers out of the sums that follow.
template <int kDegree = 6>
KVFOLD_INLINE F exp2(F x) {
  constexpr float kSeries[] = {1.0f, 0.69314718f, 0.24022651f, 0.05550411f, 0.00961813f, 0.00133336f, 0.00015404f};
  const F shifted = x + kRounder;
  const F fraction = x - (shifted - kRounder);
  F power = splat(kSeries[kDegree]);
  KVFOLD_UNROLL
  for (int term = kDegree - 1; term >= 0; --term) power = fma(power, fraction, splat(kSeries[term]));
  return x < -80.0f ? F{} : (F)((U)power + ((U)shifted << 23));
}

KVFOLD_INLINE F sigmoid(F x) { return x < -80.0f ? F{} : 1.0f / (1.0f + exp2(x * -kLog2e)); }

KVFOLD_INLINE F tanh(F x) {
  // Near zero the closed form cancels, and softcap multiplies its error by the cap.
  const F square = x * x;
  const F series =
      x * fma(square, fma(square, fma(square, splat(-17 / 315.f), splat(2 / 15.f)), splat(-1 / 3.f)), splat(1));
  return abs(x) < 0.2f ? series : fma(sigmoid(x + x), splat(2), splat(-1));
}

// Calls body(integral_constant<count>), for a count from 1 to kMost that is known only at run time.
template <int kMost, class Body>
KVFOLD_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// The address need not be valid, so it is computed as an integer.
KVFOLD_INLINE void prefetch(const void* p, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + offset), 0, 2);
}

KVFOLD_INLINE void prefetch_floats(const float* p, int64_t count) {
  for (size_t offset = 0; offset < count * sizeof(float); offset += kLine) prefetch(p, offset);
}
