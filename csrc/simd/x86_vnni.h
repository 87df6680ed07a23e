// Integer products with VNNI, at either width. KVFOLD_ENCODING tells the assembler which form of the instruction.

constexpr int kUnsignedTop = 255;
constexpr bool kPairedRange = false;
KVFOLD_INLINE I dot(I sum, I unsigned_bytes, I signed_bytes) {
  // With the intrinsic, GCC copies every accumulator to another register and back on each pass of a loop.
  // `volatile` keeps the source's order, in which neighbouring products are independent.
  asm volatile(KVFOLD_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}

constexpr int kByteBias = 0;

constexpr bool kNarrowSums = false;
KVFOLD_INLINE I dot_nibbles(I sum, I unsigned_bytes, I signed_bytes) { return dot(sum, unsigned_bytes, signed_bytes); }
KVFOLD_INLINE I widen(I sum) { return sum; }

constexpr bool kShortProducts = true;
KVFOLD_INLINE I dot_shorts(I sum, I a, I b) {
  asm volatile(KVFOLD_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
