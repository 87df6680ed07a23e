// Conversions between floats and stored elements. They give the same bits as formats/ does in PyTorch.

constexpr float kF16Max = 65504;
constexpr float kFp8Top = 448;

// Calls body(integral_constant<element>) for whichever of the listed elements it is.
template <Element kFirst, Element... kRest, class Body>
KVFOLD_INLINE void with_element(Element element, const Body& body) {
  if constexpr (sizeof...(kRest) > 0) {
    if (element != kFirst) return with_element<kRest...>(element, body);
  }
  body(std::integral_constant<Element, kFirst>{});
}

// What `load_floats` must be multiplied by. It goes into the scale, where it is free.
constexpr float load_gain(Element element) { return element == Element::E4M3 ? 256 : 1; }

template <Element E>
KVFOLD_INLINE F load_floats(const uint8_t* p) {
  if constexpr (E == Element::F32) return load(p);
  if constexpr (E == Element::BF16) return (F)((U)load_u16(p) << 16);
  if constexpr (E == Element::F16) return load_f16(p);
  if constexpr (E == Element::E4M3) return load_e4m3(p);
  if constexpr (E == Element::E5M2) return load_e5m2(p);
}

KVFOLD_INLINE uint16_t to_f16(float x) {
  uint16_t halves[kWidth];
  store_f16(halves, splat(x));
  return halves[0];
}

KVFOLD_INLINE float from_f16(uint16_t half) {
  uint16_t halves[kWidth];
  for (uint16_t& copy : halves) copy = half;
  return load_f16(halves)[0];
}

KVFOLD_INLINE uint16_t to_bf16(float x) {
  const uint32_t word = std::bit_cast<uint32_t>(x);
  return static_cast<uint16_t>((word + 0x7FFF + (word >> 16 & 1)) >> 16);
}

// The nearest FP8 code, ties to even, for |x| up to 448.
KVFOLD_INLINE I to_fp8(F x, Element element) {
  const uint32_t mantissa = element == Element::E4M3 ? 3 : 2, bias = element == Element::E4M3 ? 7 : 15;
  const uint32_t dropped = 23 - mantissa;
  const U magnitude = (U)abs(x);
  const U normal =
      (magnitude - ((127 - bias) << 23) + ((1u << (dropped - 1)) - 1) + (magnitude >> dropped & 1)) >> dropped;
  // Adding a number whose last bit is worth one subnormal step makes the hardware do the rounding.
  const uint32_t anchor = (128 - bias + dropped) << 23;
  const U subnormal = (U)(abs(x) + std::bit_cast<float>(anchor)) - anchor;
  return (I)((magnitude < (128 - bias) << 23 ? subnormal : normal) | ((U)x >> 24 & 0x80));
}

KVFOLD_INLINE float reciprocal(float scale) { return scale == 0 ? 0 : 1 / scale; }
