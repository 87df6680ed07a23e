// Writing tokens to open pages, and sealing them. Both give the same bytes as formats/pages.py.

// The butterflies within a vector swap lanes `kSpan` apart, and negate the upper one of each pair.
template <int kSpan, int... kLanes>
KVFOLD_INLINE F butterflies(F x, std::integer_sequence<int, kLanes...> lanes) {
  if constexpr (kSpan == kWidth) {
    return x;
  } else {
    const F signs{(kLanes & kSpan ? -1.0f : 1.0f)...};
    return butterflies<2 * kSpan>(fma(x, signs, __builtin_shufflevector(x, x, (kLanes ^ kSpan)...)), lanes);
  }
}

// Rotates each block, of 16 channels or more, by an orthonormal Hadamard matrix. It is its own inverse.
void hadamard(float* x, int count, int block) {
  if (block == 1) return;
  for (int i = 0; i < count; i += kWidth) store(x + i, butterflies<1>(load(x + i), kEveryLane));
  for (int span = kWidth; span < block; span *= 2) {
    for (int i = 0; i < count; i += kWidth) {
      if (i & span) continue;
      const F a = load(x + i), b = load(x + i + span);
      store(x + i, a + b);
      store(x + i + span, a - b);
    }
  }
  const float gain = static_cast<float>(1 / std::sqrt(static_cast<double>(block)));
  for (int i = 0; i < count; i += kWidth) store(x + i, load(x + i) * gain);
}

void append_section(const Section& section, bool per_channel, int rotation, const float* x, int dim, uint8_t* page,
                    int token) {
  const int padded = per_channel ? section.depth : section.lanes;
  uint16_t* codes = reinterpret_cast<uint16_t*>(page + section.start);
  // Each channel is in a cache line of its own. Stores would wait for those lines a few at a time.
  for (int c = 0; per_channel && c < padded; ++c) __builtin_prefetch(codes + c * kPage + token, 1);
  alignas(kLine) float numbers[kMaxHeadDim];
  for (int c = 0; c < padded; c += kWidth) {
    store(numbers + c, clamp(load_some(x + std::min(c, dim), dim - c), -kF16Max, kF16Max));
  }
  hadamard(numbers, padded, rotation);
  for (int c = 0; c < padded; c += kWidth) {
    uint16_t halves[kWidth];
    store_f16(per_channel ? halves : codes + token * padded + c, clamp(load(numbers + c), -kF16Max, kF16Max));
    for (int lane = 0; per_channel && lane < kWidth; ++lane) codes[(c + lane) * kPage + token] = halves[lane];
  }
}

void append(const Append& op, const Batch& batch, int64_t row) {
  const int32_t slot = batch.slots[row];
  for (int64_t head = 0; slot >= 0 && head < batch.kv_heads; ++head) {
    uint8_t* page = batch.open.page(slot / kPage, op.place.layer, head);
    append_section(batch.open.keys, true, 1, op.keys.at(row, head), batch.key_dim, page, slot % kPage);
    append_section(batch.open.values, batch.latent, batch.hadamard_block, op.values.at(row, head), batch.value_dim,
                   page, slot % kPage);
  }
}

void seal_section(const Section& section, bool per_channel, const uint16_t* source, uint8_t* page) {
  const Element element = section.element;
  const float top = top_level(element);
  uint16_t* scales = reinterpret_cast<uint16_t*>(page + section.start);
  uint16_t* offsets = scales + section.depth;
  const int together = is_integer(element) ? 32 / bits(element) : 1;  // depths that share a lane's four bytes

  float inverses[kMaxHeadDim];
  for (int depth = 0; depth < section.depth; ++depth) {
    const uint16_t* row = source + depth * section.lanes;
    F highs = load_f16(row), lows = highs;
    for (int lane = kWidth; lane < section.lanes; lane += kWidth) {
      highs = max(highs, load_f16(row + lane)), lows = min(lows, load_f16(row + lane));
    }
    const float high = max_lanes(highs), low = -max_lanes(-lows);
    const Grid grid = bits(element) < 8 ? fitted_grid(element, row, section.lanes, low, high)
                                        : covering_grid(element, is_integer(element) || per_channel, low, high);
    scales[depth] = to_f16(grid.scale), offsets[depth] = to_f16(grid.offset), inverses[depth] = reciprocal(grid.step);
  }
  for (int depth = 0; depth < section.depth; ++depth) {
    const float offset = from_f16(offsets[depth]), inverse = inverses[depth];
    const int place = depth % together, shift = place % 4 * 8 + place / 4 * bits(element);
    uint8_t* codes = page + section.codes_start() + (depth - place) * section.lanes * bits(element) / 8;
    for (int lane = 0; lane < section.lanes; lane += kWidth) {
      const F levels = clamp((load_f16(source + depth * section.lanes + lane) - offset) * inverse, -top, top);
      if (is_integer(element)) {
        store(codes + 4 * lane, (place ? load<U>(codes + 4 * lane) : U{}) | (U)round_to_int(levels + top) << shift);
      } else {
        store_u8(codes + lane, to_fp8(levels, element));
      }
    }
  }
}

void seal(Context& context, const Seal& op, const Batch& batch) {
  context.pool.run(batch.seal_count * batch.kv_heads, [&](int64_t task, int) {
    const int32_t* slots = batch.seals + task / batch.kv_heads * 2;
    const uint8_t* open = batch.open.page(slots[0], op.place.layer, task % batch.kv_heads);
    uint8_t* packed = batch.packed.page(slots[1], op.place.layer, task % batch.kv_heads);
    seal_section(batch.packed.keys, true, reinterpret_cast<const uint16_t*>(open + batch.open.keys.start), packed);
    seal_section(batch.packed.values, batch.latent, reinterpret_cast<const uint16_t*>(open + batch.open.values.start),
                 packed);
  });
}
