// Moving weights between row-major order and panels (types.h), and quantizing them on the way in.

// One row's 32 columns: its elements in order, with int4's widened to a byte each, and integers biased as in a panel.
struct Group {
  alignas(kLine) uint8_t codes[kGroup * sizeof(float)];
  uint16_t scale;
};

// Copies between a group and its scattered place in the weight.
template <Element E, bool kWrite>
KVFOLD_INLINE void transfer(const Weight& weight, int64_t row, int64_t index, Group& group) {
  constexpr int kPiece = is_integer(E) ? 4 : bits(E) / 8, kPieces = kGroup * bits(E) / 8 / kPiece;
  uint8_t* panel = weight.panel(row / kPanel);
  uint8_t* codes = panel + weight.scale_bytes() + (index * kPieces * kPanel + row % kPanel) * kPiece;
  const auto copy = [](void* stored, void* held, size_t bytes) {
    std::memcpy(kWrite ? stored : held, kWrite ? held : stored, bytes);
  };
  if constexpr (is_scaled(E)) copy(panel + (index * kPanel + row % kPanel) * 2, &group.scale, 2);
  for (int piece = 0; piece < kPieces; ++piece, codes += kPanel * kPiece) {
    if constexpr (E != Element::Int4) {
      copy(codes, group.codes + piece * kPiece, kPiece);
    } else if (uint8_t* eight = group.codes + piece * 8; kWrite) {
      store(codes, load<uint32_t>(eight) | load<uint32_t>(eight + 4) << 4);
    } else {
      store(eight, load<uint32_t>(codes) & 0x0F0F0F0F);
      store(eight + 4, load<uint32_t>(codes) >> 4 & 0x0F0F0F0F);
    }
  }
}

template <class Body>
KVFOLD_INLINE void with_weight_element(Element element, const Body& body) {
  using enum Element;
  with_element<Int4, Int8, F32, BF16, E4M3, E5M2>(element, body);
}

// Returns whether the numbers were finite, and small enough for an f16 scale.
template <Element E>
KVFOLD_INLINE bool quantize_group(const F (&x)[kGroup / kWidth], Group& group) {
  constexpr int kVectors = kGroup / kWidth;
  F high = x[0], low = x[0], poison = x[0] * 0;
  for (int v = 1; v < kVectors; ++v) high = max(high, x[v]), low = min(low, x[v]), poison += x[v] * 0;
  const bool finite = sum_lanes(poison) == 0;
  if constexpr (E == Element::F32) {
    std::memcpy(group.codes, x, sizeof x);
  } else if constexpr (E == Element::BF16) {
    for (int i = 0; i < kGroup; ++i) store(group.codes + 2 * i, to_bf16(x[i / kWidth][i % kWidth]));
  } else {
    const float top = max_lanes(high), bottom = max_lanes(-low);
    if constexpr (E == Element::Int4) group.scale = to_f16((top > bottom ? top : -bottom) / -8);
    else group.scale = to_f16(std::fabs(std::max(top, bottom)) / (E == Element::Int8 ? 127 : kFp8Top));
    const float scale = from_f16(group.scale), inverse = reciprocal(scale);
    if (!finite || std::isinf(scale)) return false;
    for (int v = 0; v < kVectors; ++v) {
      uint8_t* codes = group.codes + v * kWidth;
      if constexpr (E == Element::Int4) store_u8(codes, round_to_int(clamp(x[v] * inverse, -8, 7)) + 8);
      else if constexpr (E == Element::Int8) store_u8(codes, round_to_int(clamp(x[v] * inverse, -127, 127)) + 128);
      else store_u8(codes, to_fp8(clamp(x[v] * inverse, -kFp8Top, kFp8Top), E));
    }
  }
  return finite;
}

template <Element E, Element kSource>
bool quantize_row(const Weight& weight, int64_t row, const uint8_t* source) {
  constexpr int kSize = bits(kSource) / 8;
  for (int64_t index = 0; index < weight.groups(); ++index) {
    const uint8_t* numbers = source + index * kGroup * kSize;
    uint8_t padded[kGroup * kSize];
    if (const int64_t left = weight.columns - index * kGroup; left < kGroup) {
      std::memset(padded, 0, sizeof padded);
      numbers = static_cast<uint8_t*>(std::memcpy(padded, numbers, left * kSize));
    }
    F x[kGroup / kWidth];
    for (int v = 0; v < kGroup / kWidth; ++v) x[v] = load_floats<kSource>(numbers + v * kWidth * kSize);
    Group group;
    if (!quantize_group<E>(x, group)) return false;
    transfer<E, true>(weight, row, index, group);
  }
  return true;
}

template <Element E>
void write_codes(const Weight& weight, int64_t row, const uint8_t* codes, const uint16_t* scales) {
  for (int64_t index = 0; index < weight.groups(); ++index, codes += kGroup * bits(E) / 8) {
    Group group;
    group.scale = scales[index];
    for (int i = 0; i < kGroup * bits(E) / 8; ++i) {
      if constexpr (E == Element::Int4) group.codes[2 * i] = codes[i] & 15, group.codes[2 * i + 1] = codes[i] >> 4;
      else group.codes[i] = codes[i] ^ (E == Element::Int8 ? 0x80 : 0);
    }
    transfer<E, true>(weight, row, index, group);
  }
}

template <Element E>
void read_codes(const Weight& weight, int64_t row, const RowBlock& block, int64_t block_row) {
  constexpr int64_t kBytes = kGroup * bits(E) / 8;
  for (int64_t index = 0; index < weight.groups(); ++index) {
    Group group;
    transfer<E, false>(weight, row, index, group);
    if constexpr (is_scaled(E)) block.scales.at(block_row)[index] = group.scale;
    uint8_t* codes = block.codes.at(block_row) + index * kBytes;
    for (int64_t i = 0, count = std::min(kBytes, block.codes.dim - index * kBytes); i < count; ++i) {
      if constexpr (E == Element::Int4) codes[i] = group.codes[2 * i] | group.codes[2 * i + 1] << 4;
      else codes[i] = group.codes[i] ^ (E == Element::Int8 ? 0x80 : 0);
    }
  }
}

void dequantize_row(const Weight& weight, int64_t row, float* out) {
  with_weight_element(weight.element, [&](auto element) {
    constexpr Element E = element.value;
    for (int64_t index = 0; index < weight.groups(); ++index) {
      Group group;
      transfer<E, false>(weight, row, index, group);
      const float scale = is_scaled(E) ? from_f16(group.scale) * load_gain(E) : 1;
      for (int64_t i = 0, column = index * kGroup; i < kGroup && column < weight.columns;
           i += kWidth, column += kWidth) {
        F levels;
        if constexpr (is_integer(E)) levels = to_float(load_u8(group.codes + i) - (1 << (bits(E) - 1)));
        else levels = load_floats<E>(group.codes + i * bits(E) / 8);
        store_some(out + column, levels * scale, weight.columns - column);
      }
    }
  });
}

// Calls body(element, row of the block), a panel to a task.
template <class Body>
void for_block_rows(Context& context, const Weight& weight, const RowBlock& block, const Body& body) {
  context.pool.run(ceil_div(block.codes.rows, kPanel), [&](int64_t task, int) {
    for (int64_t row = task * kPanel; row < std::min((task + 1) * kPanel, block.codes.rows); ++row) {
      with_weight_element(weight.element, [&](auto element) { body(element, row); });
    }
  });
}

void write_rows(Context& context, const Weight& weight, int64_t start, const RowBlock& block) {
  std::atomic<bool> finite = true;
  for_block_rows(context, weight, block, [&](auto element, int64_t row) {
    constexpr Element E = element.value;
    if constexpr (is_scaled(E)) {
      if (block.element == E) return write_codes<E>(weight, start + row, block.codes.at(row), block.scales.at(row));
    }
    with_element<Element::BF16, Element::F16, Element::F32>(block.element, [&](auto source) {
      if (!quantize_row<E, source.value>(weight, start + row, block.codes.at(row))) finite = false;
    });
  });
  if (!finite) throw Invalid("the weights hold NaN, infinity or numbers too large to quantize");
}

void read_rows(Context& context, const Weight& weight, int64_t start, const RowBlock& block) {
  for_block_rows(context, weight, block,
                 [&](auto element, int64_t row) { read_codes<element.value>(weight, start + row, block, row); });
}
