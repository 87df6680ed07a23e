// The data that kernels work on. Each struct mirrors a Python one, which documents it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <variant>

namespace kvfold {

constexpr int kPage = 64;   // tokens in a page
constexpr int kGroup = 32;  // activations that share a scale, and so the columns that kernels take at a time
constexpr int kPanel = 16;  // weight rows that are interleaved
constexpr int kLine = 64;   // bytes in a cache line
constexpr int kMaxHeadDim = 4096;

enum class Element { F32, BF16, F16, Int8, Int4, E4M3, E5M2, Int2 };

constexpr int kElementBits[] = {32, 16, 16, 8, 4, 8, 8, 2};

constexpr int bits(Element e) { return kElementBits[static_cast<int>(e)]; }
constexpr bool is_scaled(Element e) { return bits(e) <= 8; }
constexpr bool is_integer(Element e) { return e == Element::Int8 || bits(e) < 8; }
constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// Bad input. Python sees it as KvfoldError.
struct Invalid : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// [rows, heads, dim] with a contiguous last axis. A buffer of two axes has one head, and a vector has one row too.
template <class T>
struct Buffer {
  T* data = nullptr;
  int64_t rows = 0, heads = 0, dim = 0;
  int64_t row_stride = 0, head_stride = 0;

  T* at(int64_t row, int64_t head = 0) const { return data + row * row_stride + head * head_stride; }
  explicit operator bool() const { return data != nullptr; }
  Buffer head(int64_t index) const { return {at(0, index), rows, 1, dim, row_stride, 0}; }
};
using Floats = Buffer<float>;

// The keys or the values of one head's page, as formats/layout.py lays them out.
struct Section {
  Element element = Element::F16;
  int depth = 0, lanes = 0;
  int start = 0;

  int codes_start() const { return start + (is_scaled(element) ? 4 * depth : 0); }
  int end() const { return codes_start() + depth * lanes * bits(element) / 8; }
};

// The slots of one form, open or packed.
struct Slots {
  Section keys, values;
  uint8_t* data = nullptr;
  int64_t count = 0;
  int64_t slot_stride = 0, layer_stride = 0, head_stride = 0;

  uint8_t* page(int64_t slot, int64_t layer, int64_t head) const {
    return data + slot * slot_stride + layer * layer_stride + head * head_stride;
  }
};

struct Batch {
  Slots open, packed;
  int64_t layers = 0, kv_heads = 0;
  int key_dim = 0, value_dim = 0;
  bool latent = false;
  int hadamard_block = 1;

  int64_t sequences = 0, width = 0, slot_count = 0, seal_count = 0;
  const int32_t *starts = nullptr, *lengths = nullptr, *open_table = nullptr, *packed_table = nullptr;
  const int32_t *slots = nullptr, *seals = nullptr;
  int64_t span = 1;

  int padded_key_dim() const { return open.keys.depth; }
  int padded_value_dim() const { return latent ? open.values.depth : open.values.lanes; }
};

struct Save {
  int32_t sequence, count, slot;
};

struct StateBatch {
  Floats live, snapshots;  // [slot][layer]
  int64_t sequences = 0;
  const int32_t *starts = nullptr, *slots = nullptr, *replays = nullptr, *commits = nullptr;
  std::span<const Save> saves;

  int64_t tokens(int64_t s) const { return int64_t{replays[s]} + starts[s + 1] - starts[s]; }
};

using AnyBatch = std::variant<Batch, StateBatch>;

}  // namespace kvfold
