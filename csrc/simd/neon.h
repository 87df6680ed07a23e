// The layer for 64-bit Arm with the dot product extension. portable.h says what each name means.

constexpr int kWidth = 4;
using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));

constexpr int kLinearVectors = 4, kLinearTokens = 3;
constexpr int kPageVectors = 4, kPageRows = 4;
constexpr bool kCoarseScales = false;

KVFOLD_INLINE F fma(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
KVFOLD_INLINE F max(F a, F b) { return (F)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
KVFOLD_INLINE F min(F a, F b) { return (F)vminq_f32((float32x4_t)a, (float32x4_t)b); }
KVFOLD_INLINE float sum_lanes(F x) { return vaddvq_f32((float32x4_t)x); }
KVFOLD_INLINE float max_lanes(F x) { return vmaxvq_f32((float32x4_t)x); }
KVFOLD_INLINE bool any_greater(F a, F b) { return vmaxvq_u32((uint32x4_t)(a > b)) != 0; }
KVFOLD_INLINE I round_to_int(F x) { return (I)vcvtnq_s32_f32((float32x4_t)x); }

KVFOLD_INLINE uint8x8_t load_32(const void* p) {
  uint32_t word;
  std::memcpy(&word, p, sizeof word);
  return vreinterpret_u8_u32(vdup_n_u32(word));
}
KVFOLD_INLINE uint16x4_t load_64(const void* p) { return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(p))); }
KVFOLD_INLINE I load_u8(const uint8_t* p) { return (I)vmovl_u16(vget_low_u16(vmovl_u8(load_32(p)))); }
KVFOLD_INLINE I load_i8(const uint8_t* p) {
  return (I)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_32(p)))));
}
KVFOLD_INLINE I load_u16(const void* p) { return (I)vmovl_u16(load_64(p)); }
KVFOLD_INLINE void store_u8(void* p, I x) {
  const uint16x4_t shorts = vmovn_u32((uint32x4_t)x);
  const uint32_t word = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0);
  std::memcpy(p, &word, sizeof word);
}

KVFOLD_INLINE I look_up(const uint8_t* table, I nibbles) { return (I)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles); }

KVFOLD_INLINE F from_f16_bits(uint16x4_t half) { return (F)vcvt_f32_f16(vreinterpret_f16_u16(half)); }
KVFOLD_INLINE F load_f16(const void* p) { return from_f16_bits(load_64(p)); }
KVFOLD_INLINE F load_e5m2(const uint8_t* p) { return from_f16_bits(vget_low_u16(vshll_n_u8(load_32(p), 8))); }
KVFOLD_INLINE F load_e4m3(const uint8_t* p) {
  const uint16x4_t shifted = vreinterpret_u16_s16(vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load_32(p)), 7)));
  return from_f16_bits(vbic_u16(shifted, vdup_n_u16(0x4000)));
}
KVFOLD_INLINE void store_f16(void* p, F x) {
  vst1_u8(static_cast<uint8_t*>(p), vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x)));
}

// SDOT is signed on both sides, so unsigned bytes stop at 127 and codes are centred.
constexpr int kUnsignedTop = 127;
constexpr bool kPairedRange = false;
KVFOLD_INLINE I dot(I sum, I unsigned_bytes, I signed_bytes) {
  return (I)vdotq_s32((int32x4_t)sum, (int8x16_t)unsigned_bytes, (int8x16_t)signed_bytes);
}

constexpr int kByteBias = 128;

constexpr bool kNarrowSums = false;
KVFOLD_INLINE I dot_nibbles(I sum, I unsigned_bytes, I signed_bytes) { return dot(sum, unsigned_bytes, signed_bytes); }
KVFOLD_INLINE I widen(I sum) { return sum; }

constexpr bool kShortProducts = false;
