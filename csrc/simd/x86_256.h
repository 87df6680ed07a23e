// What the layers with vectors of 256 bits share.

constexpr int kWidth = 8;
using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));

KVFOLD_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
KVFOLD_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
KVFOLD_INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
KVFOLD_INLINE float sum_lanes(F x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
KVFOLD_INLINE float max_lanes(F x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}
KVFOLD_INLINE bool any_greater(F a, F b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0; }
KVFOLD_INLINE I round_to_int(F x) { return (I)_mm256_cvtps_epi32(x); }

KVFOLD_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
KVFOLD_INLINE I load_u8(const uint8_t* p) { return (I)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
KVFOLD_INLINE I load_i8(const uint8_t* p) { return (I)_mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
KVFOLD_INLINE I load_u16(const void* p) { return (I)_mm256_cvtepu16_epi32(load_128(p)); }
KVFOLD_INLINE void store_u8(void* p, I x) {
  const __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

KVFOLD_INLINE I look_up(const uint8_t* table, I nibbles) {
  return (I)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), (__m256i)nibbles);
}

KVFOLD_INLINE F load_f16(const void* p) { return _mm256_cvtph_ps(load_128(p)); }
KVFOLD_INLINE F load_e5m2(const uint8_t* p) {
  return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(p)));
}
KVFOLD_INLINE F load_e4m3(const uint8_t* p) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(p)), 7);
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
}
KVFOLD_INLINE void store_f16(void* p, F x) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

KVFOLD_INLINE I pair_sums(I u, I s) { return (I)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
KVFOLD_INLINE I add_shorts(I a, I b) { return (I)_mm256_add_epi16((__m256i)a, (__m256i)b); }
KVFOLD_INLINE I short_pair_sums(I a, I b) { return (I)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
