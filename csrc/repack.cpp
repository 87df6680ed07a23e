// A panel holds each piece of its 16 rows side by side, and every row is packed alike. So a block of each row is
// transposed, which leaves a row in each lane, and each piece is then made for all 16 by a few shifts and masks.
// Memory is the limit, so vectors of 16 bytes are enough, and this is compiled once for every CPU.
#include "repack.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checks.h"

namespace kvfold {
namespace {

using Words = uint32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));
constexpr int kChunk = sizeof(Words), kVectors = kPanel / 4;
using Lanes = Words[kVectors];  // a word of each row

#define EACH_VECTOR(v) _Pragma("GCC unroll 4") for (int v = 0; v < kVectors; ++v)

// The bits of a piece that come from one word of the block, and all move the same distance.
struct Move {
  int32_t word, right, left;
  uint32_t mask;
};

// Up to four bytes of each row that lie together in a panel.
struct Piece {
  int bytes = 0, moves = 0;
  uint32_t inverted = 0;
  uint32_t exponent = 0;  // the bits that are all set if it is a float that is not finite
  bool through_table = false;
};

// The pieces that one block adds to a panel's header, or to its codes.
struct Recipe {
  std::vector<Piece> pieces;
  std::vector<Move> moves;  // of each piece in turn
};

class Planner {
 public:
  Planner(const WeightFormat& format, const Packing& packing) : format_(format), packing_(packing) {}

  Recipe header() {
    if (!format_.group) return {};
    const bool offsets = format_.offset == WeightFormat::Offset::Float;
    const int64_t groups = format_.sharing_floats() / format_.group;
    for (int64_t block = 0; block < packing_.columns / format_.sharing_floats(); ++block) {
      add_float(packing_.scales, block, !packing_.scale_table.empty());
      if (offsets) add_float(packing_.offsets, block, false);
      for (int64_t group = block * groups; group < (block + 1) * groups; ++group) {
        if (format_.block) add_whole(packing_.scale_factors, group, 1);
        if (format_.block && offsets) add_whole(packing_.offset_factors, group, 1);
        if (format_.offset == WeightFormat::Offset::Code) add_whole(packing_.zeros, group, 1);
      }
    }
    return std::exchange(recipe_, {});
  }

  Recipe codes() {
    const int bits = format_.bits, bytes = format_.floats ? bits / 8 : 4, high = bits - 4;
    if (bits >= 8) {
      for (int64_t i = 0; i < packing_.columns * bits / 8 / bytes; ++i) add_whole(packing_.codes, i, bytes);
      return std::exchange(recipe_, {});
    }
    for (int64_t first = 0; first < packing_.columns; first += kGroup) {
      for (int word = 0; word < bits; ++word) {
        recipe_.pieces.push_back({.bytes = 4});
        // Each byte of a word holds the same `width` bits of the codes of several steps.
        const int width = word < 4 ? 4 : high, lowest = word < 4 ? 0 : 4, step = word % 4 * 8 / width;
        for (int to = 0; to < 32; ++to) {
          const int64_t column = first + 4 * (step + to % 8 / width) + to / 8;
          add_bit(packing_.codes, 8 * column + lowest + to % width, to);
        }
      }
    }
    return std::exchange(recipe_, {});
  }

 private:
  void add_float(const Packing::BitMap& field, int64_t index, bool through_table) {
    add_whole(field, index, through_table ? 1 : format_.scale_size());
    Piece& piece = recipe_.pieces.back();
    piece.bytes = format_.scale_size(), piece.through_table = through_table;
    piece.exponent = format_.scales == Element::F16 ? 0x7C00 : format_.scales == Element::BF16 ? 0x7F80 : 0x7F800000;
  }

  void add_whole(const Packing::BitMap& field, int64_t index, int bytes) {
    recipe_.pieces.push_back({.bytes = bytes});
    for (int to = 0; to < 8 * bytes; ++to) add_bit(field, 8 * bytes * index + to, to);
  }

  // Makes bit `to` of the latest piece the field's bit `index`.
  void add_bit(const Packing::BitMap& field, size_t index, int to) {
    require(index < field.sources.size() && index < field.inverted.size(), "the packing lacks part of a field");
    Piece& piece = recipe_.pieces.back();
    piece.inverted |= uint32_t{field.inverted[index] != 0} << to;
    if (field.sources[index] < 0) return;
    const int64_t from = transposed(field.sources[index]);
    const int distance = from % 32 - to;
    const Move move{int32_t(from / 32), std::max(distance, 0), std::max(-distance, 0), 1u << to};
    for (Move& known : std::span(recipe_.moves).last(piece.moves)) {
      if (known.word != move.word || known.right != move.right || known.left != move.left) continue;
      known.mask |= move.mask;
      return;
    }
    recipe_.moves.push_back(move), ++piece.moves;
  }

  // Where a bit of the block is once each plane's share has been padded to whole chunks.
  int64_t transposed(int64_t bit) const {
    for (int64_t before = 0; const int64_t size : packing_.sizes) {
      if (bit < 8 * size) return before + bit;
      bit -= 8 * size, before += 8 * round_up(size, kChunk);
    }
    throw Invalid("the packing names a bit beyond its block");
  }

  const WeightFormat& format_;
  const Packing& packing_;
  Recipe recipe_;
};

// A chunk of each of 16 rows -> its four words.
inline void transpose(const uint8_t* rows, int64_t stride, Lanes* words) {
  EACH_VECTOR(v) {
    Words a, b, c, d;
    const uint8_t* at = rows + 4 * v * stride;
    std::memcpy(&a, at, kChunk), std::memcpy(&b, at + stride, kChunk);
    std::memcpy(&c, at + 2 * stride, kChunk), std::memcpy(&d, at + 3 * stride, kChunk);
    const Words ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5), ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
    const Words cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5), cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
    words[0][v] = __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5);
    words[1][v] = __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7);
    words[2][v] = __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5);
    words[3][v] = __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7);
  }
}

inline Words even_halves(Words a, Words b) {
  return (Words)__builtin_shufflevector((Halves)a, (Halves)b, 0, 2, 4, 6, 8, 10, 12, 14);
}

inline Words even_bytes(Words a, Words b) {
  return (Words)__builtin_shufflevector((Bytes)a, (Bytes)b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

// Writes a block's pieces from `out` on, and returns their end. `live` is zero in the lanes that hold no row.
uint8_t* follow(const Recipe& recipe, const Lanes* words, const Lanes& live, const uint16_t* table, uint8_t* out,
                Words& not_finite) {
  const auto put = [&](Words x) { std::memcpy(out, &x, kChunk), out += kChunk; };
  const Move* move = recipe.moves.data();
  for (const Piece piece : recipe.pieces) {
    Lanes x;
    EACH_VECTOR(v) x[v] = Words{} + piece.inverted;
    for (const Move* end = move + piece.moves; move < end; ++move) {
      EACH_VECTOR(v) x[v] ^= words[move->word][v] >> move->right << move->left & move->mask;
    }
    if (piece.through_table) {
      EACH_VECTOR(v) x[v] = Words{table[x[v][0]], table[x[v][1]], table[x[v][2]], table[x[v][3]]};
    }
    EACH_VECTOR(v) x[v] &= live[v];
    if (piece.exponent) {
      EACH_VECTOR(v) not_finite |= (Words)((x[v] & piece.exponent) == piece.exponent);
    }
    if (piece.bytes == 4) put(x[0]), put(x[1]), put(x[2]), put(x[3]);
    else if (piece.bytes == 2) put(even_halves(x[0], x[1])), put(even_halves(x[2], x[3]));
    else put(even_bytes(even_bytes(x[0], x[1]), even_bytes(x[2], x[3])));
  }
  return out;
}

// Asks for share `index`, of `count`, of the rows that will be copied next, so that they arrive during the arithmetic.
__attribute__((always_inline)) inline void prefetch_share(std::span<const Buffer<const uint8_t>> planes,
                                                          std::span<const int64_t> rows, int64_t index, int64_t count) {
  for (size_t lane = index * rows.size() / count; lane < (index + 1) * rows.size() / count; ++lane) {
    for (const auto& plane : planes) {
      for (int64_t at = 0; at < plane.dim; at += kLine) __builtin_prefetch(plane.at(rows[lane]) + at, 0, 2);
    }
  }
}

// Returns the number of blocks in a row.
int64_t check(const Weight& weight, const Packing& packing, std::span<const Buffer<const uint8_t>> planes,
              std::span<const int64_t> rows) {
  const int64_t columns = packing.columns, width = weight.format.padded(weight.columns);
  require(columns > 0 && columns <= width && weight.format.padded(columns) == columns && width % columns == 0,
          "rows of ", width, " codes cannot be packed in blocks of ", columns);
  require(packing.scale_table.empty() || (packing.scale_table.size() == 256 && weight.format.scale_size() == 2),
          "a table of scales is 256 floats of 16 bits");
  require(planes.size() == packing.sizes.size(), "the packing has ", packing.sizes.size(), " planes, not ",
          planes.size());
  const int64_t blocks = width / columns;
  for (size_t p = 0; p < planes.size(); ++p) {
    const int64_t size = packing.sizes[p];
    require(size > 0 && size < 1 << 28 && planes[p].dim == blocks * size, "a plane has rows of ", planes[p].dim,
            " bytes, which is not ", blocks, " blocks of ", size);
    for (const int64_t row : rows)
      require(row >= 0 && row < planes[p].rows, "row ", row, " is not among a plane's ", planes[p].rows);
  }
  return blocks;
}

}  // namespace

void repack_rows(Context& context, const Weight& weight, int64_t start, const Packing& packing,
                 std::span<const Buffer<const uint8_t>> planes, std::span<const int64_t> rows) {
  const int64_t blocks = check(weight, packing, planes, rows);
  Planner planner(weight.format, packing);
  const Recipe header = planner.header(), codes = planner.codes();

  // A panel's rows are first copied whole: memory is then read in order, and a chunk can run past the end of a row.
  int64_t row_bytes = kChunk, word_bytes = 0;
  for (const int64_t size : packing.sizes) row_bytes += blocks * size, word_bytes += round_up(size, kChunk) * kPanel;
  const int64_t stride = round_up(row_bytes, kLine) | kLine;  // an odd number of lines, to spread over the cache's sets
  const Buffer<uint8_t> scratch = context.per_thread<uint8_t>(word_bytes + kPanel * stride);

  std::atomic<bool> finite = true;
  context.pool.run(ceil_div(rows.size(), kPanel), [&](int64_t task, int thread) {
    Lanes* const words = reinterpret_cast<Lanes*>(scratch.at(thread));
    uint8_t* const copied = scratch.at(thread) + word_bytes;
    Lanes live = {};
    for (size_t lane = 0; lane < kPanel && task * kPanel + lane < rows.size(); ++lane) {
      live[lane / 4][lane % 4] = ~0u;
      for (uint8_t* to = copied + lane * stride; const auto& plane : planes)
        to = std::copy_n(plane.at(rows[task * kPanel + lane]), plane.dim, to);
    }
    uint8_t* header_at = weight.panel(start / kPanel + task);
    uint8_t* codes_at = header_at + weight.header_bytes;
    const auto later = rows.subspan(std::min<size_t>((task + 1) * kPanel, rows.size()));
    const auto following = later.first(std::min<size_t>(kPanel, later.size()));
    Words not_finite = {};
    for (int64_t block = 0; block < blocks; ++block) {
      prefetch_share(planes, following, block, blocks);
      Lanes* next = words;
      for (const uint8_t* plane = copied; const int64_t size : packing.sizes) {
        for (int64_t at = 0; at < size; at += kChunk, next += 4) transpose(plane + block * size + at, stride, next);
        plane += blocks * size;
      }
      header_at = follow(header, words, live, packing.scale_table.data(), header_at, not_finite);
      codes_at = follow(codes, words, live, nullptr, codes_at, not_finite);
    }
    if (not_finite[0] | not_finite[1] | not_finite[2] | not_finite[3]) finite = false;
  });
  if (!finite) throw Invalid("the weights hold NaN, infinity or numbers too large to quantize");
}

}  // namespace kvfold
