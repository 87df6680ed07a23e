// From rows as a file packs them to panels (weight.h), in one pass. The packing is data, so no file format is known
// here.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"

namespace kvfold {

// `Packing` and `BitMap`, of formats/packing.py.
struct Packing {
  struct BitMap {
    std::span<const int32_t> sources;
    std::span<const uint8_t> inverted;
  };

  int64_t columns = 0;
  std::vector<int64_t> sizes;
  BitMap codes, scales, offsets, zeros, scale_factors, offset_factors;
  std::span<const uint16_t> scale_table;
};

// Fills the weight's rows from `start`, the first of a panel, with the planes' rows that `rows` names. The weight must
// have room for them. All else is checked here, and so is that the scales and offsets are finite.
void repack_rows(Context& context, const Weight& weight, int64_t start, const Packing& packing,
                 std::span<const Buffer<const uint8_t>> planes, std::span<const int64_t> rows);

}  // namespace kvfold
