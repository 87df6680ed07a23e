// Integer products without VNNI, at either width.

// Stops the compiler from regrouping a chain of integer sums into a tree, which needs more registers than there are.
KVFOLD_INLINE I pinned(I sum) {
  asm volatile("" : "+v"(sum));
  return sum;
}

constexpr bool kNarrowSums = true;
KVFOLD_INLINE I dot_nibbles(I sum, I unsigned_bytes, I signed_bytes) {
  return pinned(add_shorts(sum, pair_sums(unsigned_bytes, signed_bytes)));
}
KVFOLD_INLINE I widen(I sum) { return short_pair_sums(sum, I{} + 0x10001); }

// Neighbouring products are summed in 16 bits with saturation. Making two operands share the range costs about a
// third of a bit, where the usual remedy, moving signs between operands, costs an instruction for every product.
constexpr int kUnsignedTop = 255;
constexpr bool kPairedRange = true;
KVFOLD_INLINE I dot(I sum, I unsigned_bytes, I signed_bytes) {
  return pinned(sum + widen(pair_sums(unsigned_bytes, signed_bytes)));
}

constexpr int kByteBias = 0;

constexpr bool kShortProducts = true;
KVFOLD_INLINE I dot_shorts(I sum, I a, I b) { return pinned(sum + short_pair_sums(a, b)); }
