// What the layers with vectors of 512 bits share.

constexpr int kWidth = 16;
using F = float __attribute__((vector_size(64)));
using I = int32_t __attribute__((vector_size(64)));

KVFOLD_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
KVFOLD_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
KVFOLD_INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
KVFOLD_INLINE float sum_lanes(F x) { return _mm512_reduce_add_ps(x); }
KVFOLD_INLINE float max_lanes(F x) { return _mm512_reduce_max_ps(x); }
KVFOLD_INLINE bool any_greater(F a, F b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }
KVFOLD_INLINE I round_to_int(F x) { return (I)_mm512_cvtps_epi32(x); }

KVFOLD_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
KVFOLD_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
KVFOLD_INLINE I load_u8(const uint8_t* p) { return (I)_mm512_cvtepu8_epi32(load_128(p)); }
KVFOLD_INLINE I load_i8(const uint8_t* p) { return (I)_mm512_cvtepi8_epi32(load_128(p)); }
KVFOLD_INLINE I load_u16(const void* p) { return (I)_mm512_cvtepu16_epi32(load_256(p)); }
KVFOLD_INLINE void store_u8(void* p, I x) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8((__m512i)x));
}

KVFOLD_INLINE F in_register(F x) {
  asm("" : "+v"(x));
  return x;
}
KVFOLD_INLINE F max_magnitude(F peak, F x) { return _mm512_range_ps(peak, x, 0b1011); }
KVFOLD_INLINE void store_bytes(uint8_t* p, const I (&x)[4], bool is_unsigned) {
  const __m512i low = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
                high = _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]);
  const __m512i bytes = is_unsigned ? _mm512_packus_epi16(low, high) : _mm512_packs_epi16(low, high);
  constexpr I kOrder = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};  // packing works within quarters
  _mm512_storeu_si512(p, _mm512_permutexvar_epi32((__m512i)kOrder, bytes));
}

KVFOLD_INLINE I look_up(const uint8_t* table, I nibbles) {
  return (I)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), (__m512i)nibbles);
}

KVFOLD_INLINE F load_f16(const void* p) { return _mm512_cvtph_ps(load_256(p)); }
KVFOLD_INLINE F load_e5m2(const uint8_t* p) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(p)), 8));
}
KVFOLD_INLINE F load_e4m3(const uint8_t* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(p)), 7);
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
}
KVFOLD_INLINE void store_f16(void* p, F x) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

KVFOLD_INLINE I pair_sums(I u, I s) { return (I)_mm512_maddubs_epi16((__m512i)u, (__m512i)s); }
KVFOLD_INLINE I add_shorts(I a, I b) { return (I)_mm512_add_epi16((__m512i)a, (__m512i)b); }
KVFOLD_INLINE I short_pair_sums(I a, I b) { return (I)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
