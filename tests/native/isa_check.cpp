// Checks one instruction set's kernels where Python cannot run them: `isa_check neon`, under an emulator.
//
// Results are held to float64 arithmetic done here, stored bytes to the portable path's (which tests/kernels holds to
// the formats), and a row's bits to the same row computed alone.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "checks.h"
#include "kernels.h"

using namespace kvfold;
using enum Element;
using enum WeightFormat::Offset;

namespace {

int passed = 0, failed = 0;

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED %s\n", what.c_str());
}

struct Array {
  Array(int64_t rows, int64_t heads, int64_t dim) : numbers(rows * heads * dim) {
    static std::mt19937 generator(0);
    for (float& x : numbers) x = std::normal_distribution<float>()(generator);
    view = {numbers.data(), rows, heads, dim, heads * dim, dim};
  }
  Floats from(int64_t row) const {
    return {view.at(row), view.rows - row, view.heads, view.dim, view.row_stride, view.dim};
  }

  std::vector<float> numbers;
  Floats view;
};

double relative_error(const std::vector<float>& found, const std::vector<double>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < found.size(); ++i)
    error += std::pow(found[i] - expected[i], 2), size += std::pow(expected[i], 2);
  return std::sqrt(error / size);
}

struct Path {
  void run(std::vector<Stage> stages, int64_t rows, std::vector<AnyBatch> batches = {}) {
    check_run(stages, rows, batches);
    kernels->run(context, stages, rows, batches);
  }

  const Kernels* kernels;
  Context context{2};
};

// Random codes under random scales of about 0.01, which every type of float can hold.
struct RandomRows {
  RandomRows(const WeightFormat& format, int rows, int columns) {
    const int64_t width = format.padded(columns), groups = width / format.group, size = format.scale_size();
    const auto bytes = [&](int64_t count, int mask) {
      static std::mt19937 generator(0);
      std::vector<uint8_t>& field = fields.emplace_back(rows * count);
      for (uint8_t& byte : field) byte = generator() & mask;
      return Buffer<uint8_t>{field.data(), rows, 1, count, count};
    };
    const auto floats = [&] {
      const Buffer<uint8_t> field = bytes(width / format.sharing_floats() * size, 255);
      for (int64_t i = size - 1; i < rows * field.dim; i += size) field.data[i] = format.scales == F16 ? 0x21 : 0x3C;
      return field;
    };
    const int codes = format.floats ? 0xBF : (1 << format.bits) - 1;  // FP8's are kept clear of NaN
    view = {.codes = bytes(width, codes), .scales = floats()};
    if (format.offset == Float) view.offsets = floats();
    if (format.offset == Code) view.zeros = bytes(groups, codes);
    if (format.block) view.scale_factors = bytes(groups, 255);
    if (format.block && format.offset == Float) view.offset_factors = bytes(groups, 255);
  }

  std::vector<std::vector<uint8_t>> fields;
  QuantizedRows view;
};

void check_linear(Path& path, Path& portable, const std::string& label, const WeightFormat& format, int rows,
                  int columns) {
  const std::string name = "linear, " + label + ", " + std::to_string(columns) + " columns: ";
  constexpr int kTokens = 11;
  Array source(rows, 1, columns), stored(rows, 1, columns), x(kTokens, 1, columns), out(kTokens, 1, rows),
      alone(kTokens, 1, rows);
  check_format(format);
  Weight weight(format, rows, columns), other = weight;
  std::vector<uint8_t> bytes(weight.matrix_bytes()), other_bytes(bytes);
  weight.data = bytes.data(), other.data = other_bytes.data();
  if (format.plain()) {
    const FloatRows block{F32, {reinterpret_cast<uint8_t*>(source.view.data), rows, 1, 4 * columns, 4 * columns}};
    path.kernels->quantize_rows(path.context, weight, 0, block);
    portable.kernels->quantize_rows(portable.context, other, 0, block);
  } else {
    const RandomRows block(format, rows, columns);
    path.kernels->write_rows(path.context, weight, 0, block.view);
    portable.kernels->write_rows(portable.context, other, 0, block.view);
  }
  expect(bytes == other_bytes, name + "quantized bytes");

  std::vector<int32_t> ids(rows);
  std::iota(ids.begin(), ids.end(), 0);
  const Buffer<int32_t> every_row{ids.data(), rows, 1, 1, 1};
  path.run({RowPass{Embed{weight, every_row, stored.view}}}, rows);
  portable.run({RowPass{Embed{weight, every_row, source.view}}}, rows);
  expect(stored.numbers == source.numbers, name + "dequantized rows");

  for (const auto mode : {Linear::Mode::Store, Linear::Mode::Gated}) {
    std::vector<double> expected;
    for (int t = 0; t < kTokens; ++t) {
      for (int r = 0; r < rows; ++r) {
        const double y = std::inner_product(x.view.at(t), x.view.at(t) + columns, stored.view.at(r), 0.0);
        expected.push_back(mode == Linear::Mode::Gated ? y * y / (1 + std::exp(-y)) : y);
      }
    }
    Linear op{.x = x.view,
              .out = out.view,
              .weights = {weight, weight},
              .weight_count = 1 + (mode == Linear::Mode::Gated),
              .mode = mode};
    path.run({op}, kTokens);
    expect(relative_error(out.numbers, expected) < (format.floats ? 1e-5 : 0.015), name + "product");
    for (int t = 0; t < kTokens; ++t) op.x = x.from(t), op.out = alone.from(t), path.run({op}, 1);
    expect(out.numbers == alone.numbers, name + "tokens one at a time");
  }
}

constexpr int kTokens = 600, kPages = 10, kQueries = 30, kHeads = 5;

// One sequence with one KV head. Every page has an f16 form, and the full ones a packed form too.
struct Cache {
  Cache(Element key, Element value, int dim, bool latent) : numbers(kTokens) {
    const int padded = round_up(dim, 16), sealed = is_scaled(key) ? kTokens / kPage : 0;
    const auto slots = [&](Element k, Element v, std::vector<uint8_t>& bytes) {
      const Section keys{k, padded, kPage, 0}, values{v, latent ? padded : kPage, latent ? kPage : padded, keys.end()};
      bytes.assign(kPages * values.end(), 0xFF);  // NaN
      return Slots{keys, values, bytes.data(), kPages, values.end()};
    };
    std::iota(numbers.begin(), numbers.end(), 0);
    for (int page = 0; page < kPages; ++page)
      packed_table[page] = page < sealed ? page : -1, seals[2 * page] = seals[2 * page + 1] = page;
    batch = {slots(F16, F16, open),
             slots(key, value, packed),
             1,
             1,
             dim,
             dim,
             latent,
             bits(value) < 8 && !latent ? 16 : 1,
             1,
             kPages,
             kTokens,
             sealed,
             starts,
             &length,
             numbers.data(),
             packed_table,
             numbers.data(),
             seals};
  }

  std::vector<uint8_t> open, packed;
  std::vector<int32_t> numbers;
  int32_t starts[2] = {0, kQueries}, length = kTokens, packed_table[kPages], seals[2 * kPages];
  Batch batch;
};

std::vector<double> dense_attention(const Attend& op, const Floats& keys, const Floats& values) {
  const auto dot = [&](const float* a, const float* b) { return std::inner_product(a, a + keys.dim, b, 0.0); };
  std::vector<double> out;
  for (int row = 0; row < kQueries; ++row) {
    for (int head = 0; head < kHeads; ++head) {
      const int position = kTokens - kQueries + row;
      std::vector<double> sums(values.dim);
      double total = 0;
      for (int key = op.window ? position - op.window + 1 : 0; key <= position; ++key) {
        double score = dot(op.queries.at(row, head), keys.at(key));
        if (op.latent_queries) score += dot(op.latent_queries.at(row, head), values.at(key));
        score = op.softcap ? op.softcap * std::tanh(score * op.scale / op.softcap) : score * op.scale;
        const double weight = std::exp(score + (op.slopes ? op.slopes[head] * (key - position) : 0));
        total += weight;
        for (int c = 0; c < values.dim; ++c) sums[c] += weight * values.at(key)[c];
      }
      for (double sum : sums) out.push_back(sum / total);
    }
  }
  return out;
}

void check_attention(Path& path, Path& portable, Element key, Element value, double limit, int dim, bool latent) {
  const std::string name = "attention, elements " + std::to_string(int(key)) + std::to_string(int(value)) + ", size " +
                           std::to_string(dim) + (latent ? ", latent: " : ": ");
  Array keys(kTokens, 1, dim), values(kTokens, 1, dim), queries(kQueries, kHeads, dim),
      latent_queries(kQueries, kHeads, dim);
  Array out(kQueries, kHeads, dim), other_out(kQueries, kHeads, dim);
  Cache cache(key, value, dim, latent), other(key, value, dim, latent);
  const std::vector<Stage> write{RowPass{Append{{}, keys.view, values.view}}, Seal{}};
  path.run(write, kTokens, {cache.batch});
  portable.run(write, kTokens, {other.batch});
  expect(cache.open == other.open && cache.packed == other.packed, name + "page bytes");

  const float slopes[kHeads] = {0.03f, 0.01f, 0.003f, 0.001f, 0};
  for (const bool plain : {true, false}) {
    Attend op{.queries = queries.view, .out = out.view, .scale = 1 / std::sqrt(dim * (1.0f + latent)), .causal = true};
    if (latent) op.latent_queries = latent_queries.view;
    if (!plain) op.window = 200, op.softcap = 3, op.slopes = slopes;
    path.run({op}, kQueries, {cache.batch});
    expect(relative_error(out.numbers, dense_attention(op, keys.view, values.view)) < limit, name + "against float64");
    op.out = other_out.view;
    portable.run({op}, kQueries, {other.batch});
    const double gap = relative_error(out.numbers, {other_out.numbers.begin(), other_out.numbers.end()});
    expect(gap < (is_integer(value) ? 0.02 : 1e-5), name + "against the portable path");
    for (int row = 0; row < kQueries; ++row) {
      other.starts[1] = 1, other.length = kTokens - kQueries + row + 1;
      op.queries = queries.from(row), op.out = other_out.from(row);
      if (latent) op.latent_queries = latent_queries.from(row);
      path.run({op}, 1, {other.batch});
    }
    other.starts[1] = kQueries;
    expect(out.numbers == other_out.numbers, name + "tokens one at a time");
  }
}

constexpr int kScanned = 12;

// One sequence's slot for a scan. `from(row)` gives the instruction whose buffers start at that row.
template <class From>
void check_scan(Path& path, const std::string& name, const From& from, Array& out,
                const std::vector<double>& expected) {
  const int64_t state = from(0).state_floats(), size = state + 2 * from(0).input_floats();
  std::vector<float> live(size), snapshot(state);
  const auto step = [&](int32_t row, int32_t rows, int32_t replays, int32_t commits, std::vector<Save> saves = {}) {
    const int32_t starts[] = {0, rows}, slot = 0;
    const StateBatch batch{
        {live.data(), 1, 1, size}, {snapshot.data(), 1, 1, state}, 1, starts, &slot, &replays, &commits, saves};
    path.run({from(row)}, rows, {batch});
  };
  step(0, kScanned, 0, kScanned, {{0, kScanned - 1, 0}});
  expect(relative_error(out.numbers, expected) < 1e-5, name + "against float64");

  const std::vector<float> whole = out.numbers;
  std::ranges::fill(live, 0), std::ranges::fill(out.numbers, 0);
  for (int row = 0; row < kScanned; ++row) step(row, 1, row > 0, row > 0);  // each token is held, and then replayed
  expect(out.numbers == whole, name + "tokens one at a time");
  expect(std::equal(snapshot.begin(), snapshot.end(), live.begin()), name + "the snapshot");
}

void check_convolve(Path& path, int channels) {
  constexpr int kTaps = 4;
  Array x(kScanned, 1, channels), taps(kTaps, 1, channels), bias(1, 1, channels), out(kScanned, 1, channels);
  std::vector<double> expected;
  for (int t = 0; t < kScanned; ++t) {
    for (int c = 0; c < channels; ++c) {
      double y = bias.numbers[c];
      for (int back = 0; back < kTaps && back <= t; ++back)
        y += double{taps.view.at(kTaps - 1 - back)[c]} * x.view.at(t - back)[c];
      expected.push_back(y / (1 + std::exp(-y)));
    }
  }
  const auto from = [&](int row) { return Convolve{{}, x.from(row), taps.view, out.from(row), bias.view.data, true}; };
  check_scan(path, "convolve, " + std::to_string(channels) + " channels: ", from, out, expected);
}

void check_delta_rule(Path& path, int dim) {
  Array queries(kScanned, 1, dim), keys(kScanned, 1, dim), values(kScanned, kHeads, dim), out(kScanned, kHeads, dim);
  Array decays(kScanned, 1, kHeads), strengths(kScanned, 1, kHeads);
  const float log_rate[kHeads] = {-4, -3, -2, -1, 0}, decay_bias[kHeads] = {1, -1, 0, 2, -2};
  const auto direction = [&](const float* x) {
    std::vector<double> unit(x, x + dim);
    const double length = std::sqrt(std::inner_product(unit.begin(), unit.end(), x, 1e-6));
    for (double& each : unit) each /= length;
    return unit;
  };
  std::vector<double> expected, states(kHeads * dim * dim);  // [head][value][key]
  for (int t = 0; t < kScanned; ++t) {
    const std::vector<double> query = direction(queries.view.at(t)), key = direction(keys.view.at(t));
    for (int head = 0; head < kHeads; ++head) {
      const double kept =
          std::pow(1 + std::exp(double{decays.view.at(t)[head]} + decay_bias[head]), -std::exp(log_rate[head]));
      const double strength = 1 / (1 + std::exp(-strengths.view.at(t)[head]));
      for (int c = 0; c < dim; ++c) {
        double* state = &states[(head * dim + c) * dim];
        const double error = values.view.at(t, head)[c] - kept * std::inner_product(key.begin(), key.end(), state, 0.0);
        for (int i = 0; i < dim; ++i) state[i] = kept * state[i] + strength * error * key[i];
        expected.push_back(std::inner_product(query.begin(), query.end(), state, 0.0) / std::sqrt(dim));
      }
    }
  }
  const auto from = [&](int row) {
    return DeltaRule{{},
                     queries.from(row),
                     keys.from(row),
                     values.from(row),
                     decays.from(row),
                     strengths.from(row),
                     out.from(row),
                     log_rate,
                     decay_bias};
  };
  check_scan(path, "delta rule, size " + std::to_string(dim) + ": ", from, out, expected);
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<Isa> isas = supported_isas();
  const auto isa =
      std::find_if(isas.begin(), isas.end(), [&](const Isa& each) { return count == 2 && each.name == arguments[1]; });
  if (isa == isas.end()) return std::puts("name an instruction set that this CPU has"), 2;
  Path path{isa->kernels}, portable{isas.back().kernels};

  constexpr std::array<int8_t, 16> kTable{-128, -90, -61, -40, -22, -9, -1, 3, 12, 25, 41, 60, 80, 101, 120, 127};
  const std::pair<const char*, WeightFormat> weights[] = {
      {"f32", {.bits = 32, .floats = F32}},
      {"bf16", {.bits = 16, .floats = BF16}},
      {"f16", {.bits = 16, .floats = F16}},
      {"fp8_e4m3", {.bits = 8, .floats = E4M3, .group = 32}},
      {"fp8_e5m2", {.bits = 8, .floats = E5M2, .group = 32}},
      {"fp8 under f32 scales", {.bits = 8, .floats = E4M3, .group = 128, .scales = F32}},
      {"int4", {.bits = 4, .group = 32}},
      {"int5", {.bits = 5, .group = 32}},
      {"int6", {.bits = 6, .group = 32}},
      {"int8", {.bits = 8, .group = 32}},
      {"Q2_K", {.bits = 4, .group = 16, .block = 256, .offset = Float}},
      {"Q5_K", {.bits = 5, .group = 32, .block = 256, .offset = Float}},
      {"Q6_K", {.bits = 6, .group = 16, .block = 256}},
      {"a table", {.bits = 4, .group = 32, .scales = BF16, .table = kTable}},
      {"8 bits in long groups", {.bits = 8, .group = 96, .scales = F32}},
      {"8 bits with zero codes", {.bits = 8, .group = 16, .offset = Code}},
  };
  for (const auto& [label, format] : weights) {
    for (const int columns : {17, 64, 300}) check_linear(path, portable, label, format, 53, columns);
  }
  // The limits are the formats' own errors on normal numbers, with a margin.
  const std::tuple<Element, Element, double> formats[] = {{F16, F16, 0.001},  {Int8, Int8, 0.025}, {Int8, Int4, 0.15},
                                                          {Int4, Int4, 0.17}, {Int4, Int2, 0.42},  {E4M3, E4M3, 0.05},
                                                          {E5M2, E5M2, 0.1}};
  for (const auto& [key, value, limit] : formats) {
    for (const int dim : {17, 64, 80}) {
      for (const bool latent : {false, true}) {
        if (!latent || value != Int2) check_attention(path, portable, key, value, limit, dim, latent);
      }
    }
  }
  for (const int size : {17, 128, 300}) check_convolve(path, size), check_delta_rule(path, size);
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
