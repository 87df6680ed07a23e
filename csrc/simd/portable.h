// The layer for any CPU, in the compiler's generic vectors. Its comments are the contract for the other layers.

constexpr int kWidth = 4;  // lanes in a vector
using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));

// Register tiles: vectors by tokens for linears, and vectors by query rows for attention.
constexpr int kLinearVectors = 2, kLinearTokens = 3;
constexpr int kPageVectors = 2, kPageRows = 3;
// Whether int4 and Q4_K linears take the tile of coarse_scales.h, which pays where float products slow the integer
// ones.
constexpr bool kCoarseScales = false;

using U = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using UShorts = uint16_t __attribute__((vector_size(16)));

// a * b + c. Whether it rounds once or twice may differ between layers, but never within one.
KVFOLD_INLINE F fma(F a, F b, F c) { return a * b + c; }
KVFOLD_INLINE F max(F a, F b) { return a > b ? a : b; }
KVFOLD_INLINE F min(F a, F b) { return a < b ? a : b; }
KVFOLD_INLINE float sum_lanes(F x) { return (x[0] + x[2]) + (x[1] + x[3]); }
KVFOLD_INLINE float max_lanes(F x) { return std::max(std::max(x[0], x[2]), std::max(x[1], x[3])); }
KVFOLD_INLINE bool any_greater(F a, F b) { return a[0] > b[0] || a[1] > b[1] || a[2] > b[2] || a[3] > b[3]; }

// To the nearest integer, ties to even, for |x| below 2^22.
KVFOLD_INLINE I round_to_int(F x) { return (I)((U)(x + 0x1.8p23f) - 0x4B400000u); }

// kWidth narrow numbers, zero-extended; and the low bytes of each lane, stored.
KVFOLD_INLINE I load_u8(const uint8_t* p) { return I{p[0], p[1], p[2], p[3]}; }
KVFOLD_INLINE I load_u16(const void* p) {
  uint16_t x[kWidth];
  std::memcpy(x, p, sizeof x);
  return I{x[0], x[1], x[2], x[3]};
}
KVFOLD_INLINE void store_u8(void* p, I x) {
  for (int lane = 0; lane < kWidth; ++lane) static_cast<uint8_t*>(p)[lane] = static_cast<uint8_t>(x[lane]);
}

KVFOLD_INLINE F from_f16_bits(I half) {
  const I magnitude = half & 0x7FFF;
  const F normal = (F)((magnitude << 13) + (magnitude >= 0x7C00 ? I{} + (224 << 23) : I{} + (112 << 23)));
  const F value = magnitude < 0x400 ? __builtin_convertvector(magnitude, F) * 0x1p-24f : normal;
  return (F)((U)value | ((U)half & 0x8000) << 16);
}
KVFOLD_INLINE F load_f16(const void* p) { return from_f16_bits(load_u16(p)); }
KVFOLD_INLINE F load_e5m2(const uint8_t* p) { return from_f16_bits(load_u8(p) << 8); }
// An E4M3 code moved into f16's fields stands for 1/256 of its number, which is what this returns.
KVFOLD_INLINE F load_e4m3(const uint8_t* p) {
  const I code = load_u8(p);
  return from_f16_bits((code & 0x80) << 8 | (code & 0x7F) << 7);
}

KVFOLD_INLINE void store_f16(void* p, F x) {
  const U magnitude = (U)x & 0x7FFFFFFF;
  const U normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const U subnormal = (U)((F)magnitude + 0.5f) - 0x3F000000;
  U half = magnitude < 113u << 23 ? subnormal : normal;
  half = magnitude >= 143u << 23 ? (magnitude > 255u << 23 ? U{} + 0x7E00 : U{} + 0x7C00) : half;
  half |= (U)x >> 16 & 0x8000;
  const uint16_t packed[kWidth] = {uint16_t(half[0]), uint16_t(half[1]), uint16_t(half[2]), uint16_t(half[3])};
  std::memcpy(p, packed, sizeof packed);
}

// kWidth int8 numbers.
KVFOLD_INLINE I load_i8(const uint8_t* p) { return (load_u8(p) ^ 128) - 128; }

// Each byte, from 0 to 15, becomes that one of the table's 16 bytes.
KVFOLD_INLINE I look_up(const uint8_t* table, I nibbles) {
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof(I)>>(nibbles);
  for (uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<I>(bytes);
}

// Integer products. Each lane holds four bytes, and gains the sum of their four products.

// Unsigned bytes up to kUnsignedTop, times signed bytes. With kPairedRange, the side that we round must keep the sum of
// bytes 0 and 1, and of 2 and 3, within one of its range too.
constexpr int kUnsignedTop = 255;
constexpr bool kPairedRange = false;
KVFOLD_INLINE I dot(I sum, I unsigned_bytes, I signed_bytes) {
  const UShorts u = (UShorts)unsigned_bytes;
  const Shorts s = (Shorts)signed_bytes;
  const I even = (I)((Shorts)(u & 255) * ((Shorts)((UShorts)s << 8) >> 8)), odd = (I)((Shorts)(u >> 8) * (s >> 8));
  return sum + (even >> 16) + (odd >> 16) + ((I)((U)even << 16) >> 16) + ((I)((U)odd << 16) >> 16);
}

// What stored codes of 0 to 255 must lose before they take the unsigned side: 0 or 128.
constexpr int kByteBias = 0;

// `dot` where one side is small. With kNarrowSums the sums are a cheaper kind, with 16 bits for each two bytes of a
// lane. They start at zero and are then widened, and have room for at least eight steps of codes up to 15.
constexpr bool kNarrowSums = true;
KVFOLD_INLINE I dot_nibbles(I sum, I unsigned_bytes, I signed_bytes) {
  const UShorts u = (UShorts)unsigned_bytes;
  const Shorts s = (Shorts)signed_bytes;
  return (I)((Shorts)sum + (Shorts)(u & 255) * ((Shorts)((UShorts)s << 8) >> 8) + (Shorts)(u >> 8) * (s >> 8));
}
KVFOLD_INLINE I widen(I sum) { return (sum >> 16) + ((I)((U)sum << 16) >> 16); }

// Whether the layer has `dot_shorts(sum, a, b)`, in which each lane holds two signed shorts and gains the sum of their
// two products. A layer has it only if that is quicker than two float products.
constexpr bool kShortProducts = false;
