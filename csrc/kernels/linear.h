// Linears: norm and quantize a chunk of tokens, multiply it by each pair of panels, and finish the outputs in place.

// What one task multiplies: two neighbouring panels of one weight or, when gated, the same panel of gate and up.
struct LinearTask {
  const Weight* weight;
  const uint8_t* panels[2];
  int64_t column, width;  // in the output

  static int64_t count(const Linear& op) {
    if (op.mode == Linear::Mode::Gated) return op.weights[0].panels();
    int64_t tasks = 0;
    for (int w = 0; w < op.weight_count; ++w) tasks += ceil_div(op.weights[w].panels(), 2);
    return tasks;
  }

  static LinearTask find(const Linear& op, int64_t task) {
    const Weight* weight = op.weights;
    if (op.mode == Linear::Mode::Gated) {
      return {weight,
              {weight[0].panel(task), weight[1].panel(task)},
              task * kPanel,
              std::min<int64_t>(kPanel, weight->rows - task * kPanel)};
    }
    int64_t base = 0;
    for (; task >= ceil_div(weight->panels(), 2); base += weight->rows, ++weight) task -= ceil_div(weight->panels(), 2);
    const int64_t row = task * kTileColumns, width = std::min<int64_t>(kTileColumns, weight->rows - row);
    return {weight, {weight->panel(2 * task), weight->panel(2 * task + (width > kPanel))}, base + row, width};
  }
};

// A linear over one chunk of tokens, whose activations stay in cache while all the weights pass by.
class LinearJob {
 public:
  explicit LinearJob(const Linear& op) : op_(op), groups_(op.weights[0].groups()), bias_(op.bias) {
    for (int w = 0; w < op.weight_count; ++w) {
      const WeightFormat& format = op.weights[w].format;
      (format.floats ? floats_ : integers_) = true;
      with_code(format, [&]<class Code>(Code) { routines_[w] = routines_for<Code>(format); });
      coarse_ |= routines_[w].coarse;
    }
  }

  const Linear& op() const { return op_; }
  int64_t tokens() const { return count_; }

  // Tokens whose activations fill about a third of L2, or else 128. A tile reads only three bytes of them a cycle,
  // which L3 keeps up with, and with fewer tokens the unpacking of the weights would cost more than that.
  int64_t chunk_tokens() const {
    constexpr int64_t kChunkBytes = 320 << 10;
    return kLinearTokens *
           std::max<int64_t>(ceil_div(128, kLinearTokens), kChunkBytes / (kLinearTokens * bytes_per_token()));
  }
  int64_t bytes_per_token() const {
    return groups_ * (integers_ * sizeof(ActivationGroup) + floats_ * kGroup * sizeof(float));
  }
  // For each thread.
  int64_t unpacked_bytes() const {
    return std::ranges::any_of(routines_, &Routines::unpack) ? groups_ * kUnpackedGroupBytes : 0;
  }

  // Rows of the output. Those of the input are the same, or else `sources[row]`.
  void take_rows(int64_t first, int64_t count, const int32_t* sources = nullptr) {
    first_ = first, count_ = count, sources_ = sources;
  }
  void take_bias(const float* bias) { bias_ = bias; }
  void take_scratch(uint8_t* scratch) {
    numbers_ = reinterpret_cast<float*>(scratch);
    codes_ = reinterpret_cast<ActivationGroup*>(numbers_ + floats_ * count_ * groups_ * kGroup);
  }

  void prepare(int64_t token, int64_t piece = 0, int64_t pieces = 1) const {
    const int64_t begin = token - token % kLinearTokens, place = begin * groups_ + token - begin;
    prepare_row(op_, sources_ ? sources_[first_ + token] : first_ + token, integers_ ? codes_ + place : nullptr,
                floats_ ? numbers_ + place * kGroup : nullptr, tile_tokens(begin), coarse_, piece, pieces);
  }

  void multiply(const LinearTask& task, const LinearTask& next, uint8_t* unpacked) const {
    const Routines& routines = routines_[task.weight - op_.weights];
    const int64_t column = task.column, width = task.width;
    const int64_t tiles = ceil_div(count_, kLinearTokens);
    const bool unpacks = routines.unpack && tiles >= routines.tiles_to_unpack;
    const int64_t prefetches =
        unpacks ? routines.unpack_prefetches + tiles * kRunPrefetches : tiles * routines.prefetches;
    const int64_t pace = std::min<int64_t>(kLine, ceil_div(next.weight->panel_bytes, groups_ * prefetches));
    PanelPair pair{task.weight, {task.panels[0], task.panels[1]}, unpacked, {next.panels[0], next.panels[1]}, 0, pace};
    if (unpacks) {
      for (int first = 0; first < kTileColumns; first += kTileWidth) routines.unpack(pair, first);
      pair.fetched += pace * groups_ * routines.unpack_prefetches;
    }
    for (int64_t begin = 0; begin < count_; begin += kLinearTokens) {
      const int64_t height = tile_tokens(begin);
      for (int64_t t = 0; t < height; ++t) {
        for (int64_t i = 0; i < width; i += kPanel) __builtin_prefetch(op_.out.at(first_ + begin + t) + column + i, 1);
      }
      const Routines::Tile tile =
          unpacks && height == kLinearTokens ? routines.unpacked_tile : routines.tiles[height - 1];
      // The next pair is shared out by the time that each tile takes, or a short last tile would wait for memory.
      if (!unpacks && tiles > 1)
        pair.pace = std::min<int64_t>(kLine, ceil_div(pace * tiles * (height + 1), count_ + tiles));
      const Tokens tokens{codes_ + integers_ * begin * groups_, numbers_ + floats_ * begin * groups_ * kGroup};
      alignas(kLine) TileSums sums;
      for (int first = 0; first < kTileColumns; first += kTileWidth) tile(pair, first, tokens, sums);
      finish(sums, begin, column, width);
      if (op_.function != Function::Identity) activate(begin, column, width);
      pair.fetched += pair.pace * groups_ * (unpacks ? kRunPrefetches : routines.prefetches);
    }
  }

 private:
  bool gated() const { return op_.mode == Linear::Mode::Gated; }
  int64_t tile_tokens(int64_t begin) const { return std::min<int64_t>(kLinearTokens, count_ - begin); }

  void finish(const TileSums& sums, int64_t begin, int64_t column, int64_t width) const {
    const Linear::Mode mode = op_.mode;
    const Activation activation = op_.activation;
    const int64_t tokens = tile_tokens(begin), stride = op_.out.row_stride;
    for (int64_t i = 0; i < width; i += kWidth) {
      const auto one_vector = [&](int64_t count) __attribute__((always_inline)) {
        const F bias = bias_ ? load_some(bias_ + column + i, count) : F{};
        const F up_bias = bias_ && gated() ? load_some(bias_ + op_.out.dim + column + i, count) : F{};
        float* out = op_.out.at(first_ + begin) + column + i;
        for (int64_t t = 0; t < tokens; ++t) {
          F y = load(&sums[t][i]) + bias;
          if (mode == Linear::Mode::Gated) y = apply(activation, y, load(&sums[t][kPanel + i]) + up_bias);
          if (mode == Linear::Mode::Up) y = apply(activation, load_some(out + t * stride, count), y);
          if (mode == Linear::Mode::Add) y += load_some(out + t * stride, count);
          store_some(out + t * stride, y, count);
        }
      };
      width - i >= kWidth ? one_vector(kWidth) : one_vector(width - i);
    }
  }

  // While the tile's outputs are still in L1.
  __attribute__((noinline)) void activate(int64_t begin, int64_t column, int64_t width) const {
    const Function function = op_.function;
    for (int64_t t = 0; t < tile_tokens(begin); ++t) {
      float* out = op_.out.at(first_ + begin + t) + column;
      for_each_vector(0, width, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
        store_some(out + i, apply(function, load_some(out + i, count)), count);
      });
    }
  }

  const Linear& op_;
  int64_t groups_;
  const float* bias_;
  bool integers_ = false, floats_ = false, coarse_ = false;
  int64_t first_ = 0, count_ = 0;
  const int32_t* sources_ = nullptr;
  float* numbers_ = nullptr;
  ActivationGroup* codes_ = nullptr;
  Routines routines_[Linear::kMaxWeights];
};
