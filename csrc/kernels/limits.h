// Loops that do nothing but read memory, or multiply bytes, to measure the machine's limits.

KVFOLD_INLINE void keep(I x) {
  volatile I sink = x;
  (void)sink;
}

double read_memory(Context& context, std::span<const uint8_t> memory) {
  constexpr int64_t kStreams = 4, kStreamBytes = 256 << 10;  // several streams keep more reads in flight than one
  const int64_t tasks = memory.size() / (kStreams * kStreamBytes);
  context.pool.run(tasks, [&](int64_t task, int) {
    const uint8_t* bytes = memory.data() + task * kStreams * kStreamBytes;
    I seen{};
    for (int64_t at = 0; at < kStreamBytes; at += kLine) {
      for (int stream = 0; stream < kStreams; ++stream) {
        prefetch(bytes + stream * kStreamBytes + at, 2048);
        seen |= load<I>(bytes + stream * kStreamBytes + at);
      }
    }
    keep(seen);
  });
  return static_cast<double>(tasks * kStreams * kStreamBytes);
}

double multiply_int8(Context& context) {
  constexpr int kChains = 10, kSteps = 1 << 15;
  const int64_t tasks = 64 * context.pool.size();
  context.pool.run(tasks, [&](int64_t task, int) {
    I sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = I{} + chain;
    const I factor = I{} + static_cast<int32_t>(task % 2);
    for (int step = 0; step < kSteps; ++step) {
      KVFOLD_UNROLL
      for (int chain = 0; chain < kChains; ++chain) sums[chain] = dot(sums[chain], factor, sums[(chain + 1) % kChains]);
    }
    for (I sum : sums) keep(sum);
  });
  return 2.0 * tasks * kSteps * kChains * sizeof(I);
}
