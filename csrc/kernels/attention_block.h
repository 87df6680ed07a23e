// Online softmax for a block of query rows over a run of pages. Scores are kept in powers of two.
//
// A row's arithmetic never depends on the rows beside it, and a page that it cannot see leaves its sums exactly as they
// were. So its result is the same in any block.

constexpr int kSplitPages = 8;      // the KV range is cut at multiples of this, whatever the number of threads
constexpr int kMaxBlockRows = 48;   // enough to pay for loading a page, or for turning a latent one
constexpr float kNoScore = -1e30f;  // the top of an empty softmax: finite, so that merging two needs no special case

// Query rows that share a KV head and lie in one page. Row i is the (first + i)th (token, head in the group) pair.
struct Block {
  int64_t sequence, kv_head;
  int64_t first;
  int rows;
  int64_t first_open;              // from here on, a page that has both forms is read in f16
  int64_t first_page, page_count;  // what any of its rows can see
  int64_t key_end;
};

// Unnormalized results for the rows of a block: [row][padded value_dim sums, top score, total weight].
struct Partials {
  float* data;
  int dim;

  static int64_t floats(int rows, int dim) { return rows * int64_t{dim + 16}; }
  float* sums(int row) const { return data + floats(row, dim); }
  float& top(int row) const { return sums(row)[dim]; }
  float& total(int row) const { return sums(row)[dim + 1]; }

  void clear(int rows) const {
    std::fill_n(data, floats(rows, dim), 0.0f);
    for (int row = 0; row < rows; ++row) top(row) = kNoScore;
  }

  void merge(const Partials other, int rows) const {
    const Partials own = *this;  // a copy, which no store can change
    for (int first = 0; first < rows; first += kWidth) {
      const int count = std::min(kWidth, rows - first);
      float mine[kWidth] = {}, theirs[kWidth] = {};  // a row in each lane, so that the rows share two exponentials
      for (int i = 0; i < count; ++i) {
        const float top = std::max(own.top(first + i), other.top(first + i));
        mine[i] = own.top(first + i) - top, theirs[i] = other.top(first + i) - top;
        own.top(first + i) = top;
      }
      store(mine, exp2(load(mine))), store(theirs, exp2(load(theirs)));
      for (int i = 0; i < count; ++i) {
        const int row = first + i;
        for (int c = 0; c < own.dim; c += kWidth)
          store(own.sums(row) + c, fma(load(other.sums(row) + c), splat(theirs[i]), load(own.sums(row) + c) * mine[i]));
        own.total(row) = other.total(row) * theirs[i] + own.total(row) * mine[i];
      }
    }
  }
};

struct QueryRow {
  int64_t row, head, position;
};

KVFOLD_INLINE QueryRow locate(const Attend& op, const Batch& batch, const Block& block, int index) {
  const int64_t group = op.queries.heads / batch.kv_heads, pair = block.first + index, row = pair / group;
  return {row, block.kv_head * group + pair % group,
          batch.lengths[block.sequence] - batch.starts[block.sequence + 1] + row};
}

// One thread's working memory, and the work that it does there.
class BlockRunner {
 public:
  // Divides `memory` up for blocks of up to `most` rows. With null, it only measures `floats_needed`.
  BlockRunner(const Attend& op, const Batch& batch, int most, float* memory)
      : op_(op),
        batch_(batch),
        key_dim_(batch.padded_key_dim()),
        value_dim_(batch.padded_value_dim()),
        deepest_(std::max({key_dim_, batch.latent ? value_dim_ : 0, kPage})) {
    const auto take = [&](int64_t count) { return used_ += count, memory ? memory + used_ - count : nullptr; };
    queries_ = take(most * key_dim_);
    scores_ = take(most * kPage);
    operands_ = reinterpret_cast<uint8_t*>(take(most * deepest_));
    scales_ = take(2 * deepest_);
    running = {take(Partials::floats(most, value_dim_)), value_dim_};
    merged = {take(Partials::floats(most, value_dim_)), value_dim_};
    if (!batch.latent) return;
    latent_queries_ = take(most * value_dim_);
    page_values_ = take(most * value_dim_);
    turned_ = reinterpret_cast<uint8_t*>(take(value_dim_ * kPage / 2));
  }

  int64_t floats_needed() const { return used_; }

  // `following` is the block that this thread is likely to run next.
  void start(const Block& block, const Block& following) {
    block_ = block;
    after_ = following.page_count ? find(following, following.first_page).data : nullptr;
    for (int r = 0; r < block.rows; ++r) {
      const QueryRow& row = rows_[r] = locate(op_, batch_, block, r);
      for (int c = 0; c < batch_.value_dim; c += 16) __builtin_prefetch(op_.out.at(row.row, row.head) + c, 1);
      copy_query(op_.queries, row, queries_ + r * key_dim_, key_dim_);
      if (batch_.latent) copy_query(op_.latent_queries, row, latent_queries_ + r * value_dim_, value_dim_);
    }
  }

  // The block's partial results over one split, into `running`.
  void run_split(int64_t split) {
    running.clear(block_.rows);
    for (int r = 0; r < block_.rows; ++r) totals_[r] = constants_[r] = F{};
    const int64_t end = block_.first_page + block_.page_count;
    for (int64_t index = std::max(split * kSplitPages, block_.first_page);
         index < std::min((split + 1) * kSplitPages, end); ++index) {
      const Page page = find(block_, index);
      const uint8_t* next = index + 1 < end ? find(block_, index + 1).data : after_ ? after_ : page.data;
      ahead_ = reinterpret_cast<intptr_t>(next) - reinterpret_cast<intptr_t>(page.data);
      run_page(page, index * kPage);
    }
    const Partials state = running;
    for (int r = 0, rows = block_.rows; r < rows; ++r) {
      const float constant = sum_lanes(constants_[r]);
      for (int c = 0; c < state.dim; c += kWidth) store(state.sums(r) + c, load(state.sums(r) + c) + constant);
      state.total(r) = sum_lanes(totals_[r]);
    }
  }

  Partials running, merged;

 private:
  struct Page {
    const Slots* form;
    const uint8_t* data;
  };

  // For keys and latents. Values may also have two bits.
  template <Element... kMore, class Body>
  static KVFOLD_INLINE void with_page_element(Element element, const Body& body) {
    using enum Element;
    with_element<Int8, Int4, kMore..., F16, E4M3, E5M2>(element, body);
  }

  void copy_query(const Floats& source, const QueryRow& row, float* target, int padded) const {
    const float* x = source.at(row.row, row.head);
    for (int64_t c = 0; c < padded; c += kWidth) {
      store(target + c, load_some(x + std::min(c, source.dim), source.dim - c) * (op_.scale * kLog2e));
    }
  }

  Page find(const Block& block, int64_t index) const {
    const int64_t entry = block.sequence * batch_.width + index;
    const int32_t open = batch_.open_table[entry], packed = batch_.packed_table[entry];
    const bool use_open = open >= 0 && (packed < 0 || index >= block.first_open);
    const Slots& form = use_open ? batch_.open : batch_.packed;
    return {&form, form.page(use_open ? open : packed, op_.place.layer, block.kv_head)};
  }

  void run_page(const Page& page, int64_t first_key) {
    const Section &keys = page.form->keys, &values = page.form->values;
    // Slots past the last visible key may hold anything, so the products stop short of them.
    const int tokens = static_cast<int>(std::min<int64_t>(kPage, block_.key_end - first_key));
    with_page_element(keys.element, [&](auto e) { score<e.value>(keys, page.data, queries_, tokens, false); });
    if (batch_.latent)
      with_page_element(values.element,
                        [&](auto e) { score<e.value>(values, page.data, latent_queries_, tokens, true); });
    adjust_scores(first_key);
    raise_tops();
    with_page_element<Element::Int2>(values.element, [&](auto e) {
      if (!batch_.latent) weigh_values<e.value>(values, page.data, tokens);
      else if constexpr (e.value != Element::Int2) weigh_latents<e.value>(values, page.data, tokens);
    });
  }

  // Fills scales_ with the section's scales, then its offsets.
  KVFOLD_INLINE void load_scales(const Section& section, const uint8_t* page) {
    const uint8_t* halves = page + section.start;
    float* scales = scales_;  // a local, which no store can change
    const int count = 2 * section.depth;
    for (int line = 0; line < 2 * count; line += kLine) prefetch(halves, ahead_ + line);
    for (int i = 0; i < count; i += kWidth) store(scales + i, load_f16(halves + 2 * i));
  }

  // Calls body(first row, integral_constant<rows>) for the block's rows, four at a time.
  template <class Body>
  KVFOLD_INLINE void for_fours(const Body& body) const {
    for (int r = 0, rows = block_.rows; r < rows; r += 4)
      with_constant<4>(rows - r, [&](auto count) __attribute__((always_inline)) { body(r, count); });
  }

  // Folds [row][depth] floats with the scales in scales_, adding to `constants` if kPositive and else setting them.
  // With a kDegree, the floats are scores, which become softmax weights on the way. Every row has its first pass before
  // any has its second, which waits for a reduction and a division.
  template <Element E, bool kPositive, int kDegree = 0>
  KVFOLD_INLINE Product fold_rows(float* x, F* constants, const uint8_t* codes, int depth, int lanes, int64_t ahead) {
    Product p{
        .codes = codes, .depth = depth, .lanes = lanes, .needed_lanes = lanes, .operands = operands_, .steps = steps_};
    p.ahead = ahead + 2 * fold_pace(E) * depth;
    p.pace = kLine - kLine * 2 * fold_pace(E) / (lanes * bits(E) / 8);  // less folding's share of the codes
    p.operand_stride = depth * (is_integer(E) ? 1 : sizeof(float));
    if constexpr (!is_scaled(E)) p.operands = reinterpret_cast<const uint8_t*>(x);
    const float* const scales = scales_;
    uint8_t* const operands = operands_;
    const Partials state = running;
    float inverses[kMaxBlockRows];
    for_fours([&](int first, auto count) __attribute__((always_inline)) {
      float* const rows = x + first * depth;
      F tops[count.value], totals[count.value];
      KVFOLD_UNROLL
      for (int r = 0; kDegree && r < count.value; ++r)
        tops[r] = splat(state.top(first + r)), totals[r] = totals_[first + r];
      const auto number = [&](int r, int d) __attribute__((always_inline)) {
        F value = load(rows + r * depth + d);
        if constexpr (kDegree > 0)
          store(rows + r * depth + d, value = exp2<kDegree>(value - tops[r])), totals[r] += value;
        return value;
      };
      F steps = splat(is_scaled(E) ? load_gain(E) : 1);
      if constexpr (is_scaled(E)) {
        const F peaks =
            scale_rows<E, kPositive, count.value>(number, scales, depth, operands + first * p.operand_stride,
                                                  constants + first, first ? nullptr : codes, ahead);
        if constexpr (is_integer(E))
          store_four(inverses + first, kRoundedTop<kPositive> / peaks), steps = peaks * (1 / kRoundedTop<kPositive>);
      } else {
        for (int r = 0; r < count.value; ++r) {
          for (int d = 0; kDegree && d < depth; d += kWidth) number(r, d);
          if (!kPositive) constants[first + r] = F{};
        }
      }
      store_four(steps_ + first, steps);
      KVFOLD_UNROLL
      for (int r = 0; kDegree && r < count.value; ++r) totals_[first + r] = totals[r];
    });
    if constexpr (is_integer(E)) {
      for_fours([&](int first, auto count) __attribute__((always_inline)) {
        round_rows<E, kPositive, count.value>(x + first * depth, scales, depth, steps_ + first, inverses + first,
                                              operands + first * depth, constants + first, first ? nullptr : codes,
                                              ahead + fold_pace(E) * depth);
      });
    }
    return p;
  }

  // Sums each row's constants across their lanes, into starts_.
  KVFOLD_INLINE void sum_starts(const F* constants) {
    for_fours([&](int first, auto count) __attribute__((always_inline)) {
      F four[4] = {};
      std::copy_n(constants + first, count.value, four);
      store_four(starts_ + first, sum_four(four));
    });
  }

  template <Element E>
  void score(const Section& section, const uint8_t* page, float* queries, int tokens, bool add) {
    if constexpr (is_scaled(E)) load_scales(section, page);
    F constants[kMaxBlockRows];
    Product p = fold_rows<E, false>(queries, constants, page + section.codes_start(), section.depth, kPage, ahead_);
    sum_starts(constants);
    p.needed_lanes = tokens;
    p.constants = add ? nullptr : starts_, p.out = scores_, p.out_stride = kPage;
    multiply<E, false>(p, block_.rows);
    for (int r = 0; add && is_scaled(E) && r < block_.rows; ++r) {
      for (int t = 0; t < kPage; t += kWidth)
        store(scores_ + r * kPage + t, load(scores_ + r * kPage + t) + starts_[r]);
    }
  }

  // The keys that a row can see in the page that starts at `first_key`, as offsets from that.
  std::pair<int, int> visible(int64_t position, int64_t first_key, int64_t ahead = 0) const {
    int64_t begin = 0,
            end = op_.causal ? std::min(position + 1 + ahead, block_.key_end) : batch_.lengths[block_.sequence];
    if (op_.window) begin = position - op_.window + 1, end = std::min(end, position + op_.window);
    return {std::clamp<int64_t>(begin - first_key, 0, kPage), std::clamp<int64_t>(end - first_key, 0, kPage)};
  }

  void adjust_scores(int64_t first_key) {
    const bool plain = !op_.softcap && !op_.slopes && !op_.additive_mask && !op_.boolean_mask;
    if (plain && visible(rows_[0].position, first_key).second == kPage &&
        visible(rows_[block_.rows - 1].position, first_key).first == 0)
      return;

    for (int r = 0; r < block_.rows; ++r) {
      const QueryRow& row = rows_[r];
      const auto [begin, end] = visible(row.position, first_key, op_.keys_ahead(row.row));
      alignas(kLine) uint8_t allowed[kPage];
      if (op_.boolean_mask) {
        std::memset(allowed, 0, kPage);
        std::memcpy(allowed, op_.boolean_mask.at(row.row, row.head) + first_key, end);
      }
      for (int t = 0; t < kPage; t += kWidth) {
        F x = load(scores_ + r * kPage + t);
        const I keys = lane_indices() + t;
        if (op_.softcap) x = tanh(x * (1 / (op_.softcap * kLog2e))) * (op_.softcap * kLog2e);
        if (op_.slopes)
          x = fma(to_float(keys + static_cast<int32_t>(first_key - row.position)), splat(op_.slopes[row.head] * kLog2e),
                  x);
        if (op_.additive_mask && t < end)
          x += load_some(op_.additive_mask.at(row.row, row.head) + first_key + t, end - t) * kLog2e;
        if (op_.boolean_mask) x = load_u8(allowed + t) != 0 ? x : splat(-kInfinity);
        x = keys >= begin ? x : splat(-kInfinity);
        store(scores_ + r * kPage + t, keys < end ? x : splat(-kInfinity));
      }
    }
  }

  KVFOLD_INLINE void raise_top(int r, float top) {
    if (running.top(r) != kNoScore) {
      const F shrink = exp2(splat(running.top(r) - top));
      float* sums = running.sums(r);
      for (int c = 0; c < value_dim_; c += kWidth) store(sums + c, load(sums + c) * shrink);
      totals_[r] *= shrink, constants_[r] *= shrink;
    }
    running.top(r) = top;
  }

  // A row's top score is raised only when a new one is far above it, so that most pages need neither a maximum across
  // lanes nor a rescaling of the sums.
  __attribute__((noinline)) void raise_tops() {
    constexpr float kHeadroom = 8;
    const Partials state = running;
    const float* scores = scores_;
    for (int r = 0, rows = block_.rows; r < rows; ++r) {
      F peak = load(scores + r * kPage);
      for (int t = kWidth; t < kPage; t += kWidth) peak = max(peak, load(scores + r * kPage + t));
      if (any_greater(peak, splat(state.top(r) + kHeadroom))) [[unlikely]]
        raise_top(r, max_lanes(peak));
    }
  }

  // Of the exponential's series. Weights that are about to be rounded to 8 bits can do with a shorter one.
  static constexpr int degree(Element values) { return is_integer(values) ? 4 : 6; }

  template <Element E>
  __attribute__((noinline)) void weigh_values(const Section& section, const uint8_t* page, int tokens) {
    if constexpr (is_scaled(E)) load_scales(section, page);
    Product p =
        fold_rows<E, true, degree(E)>(scores_, constants_, page + section.codes_start(), kPage, value_dim_, ahead_);
    p.depth = tokens;
    p.out = running.data, p.out_stride = Partials::floats(1, value_dim_);
    multiply<E, true>(p, block_.rows);
  }

  // A latent's scales run along the output, so they apply after the product and not before it.
  template <Element E>
  void weigh_latents(const Section& section, const uint8_t* page, int tokens) {
    constexpr Element kTurned = is_integer(E) ? Element::Int8 : Element::F16;
    if constexpr (is_integer(E)) transpose_integers<E>(page + section.codes_start(), value_dim_, turned_);
    else transpose_floats<E>(page + section.codes_start(), value_dim_, tokens, turned_);
    std::fill_n(scales_, kPage, 1.0f);
    std::fill_n(scales_ + kPage, kPage, 0.0f);
    F constants[kMaxBlockRows];
    std::fill_n(constants, block_.rows, F{});
    Product p = fold_rows<kTurned, true, degree(E)>(scores_, constants, turned_, kPage, value_dim_, 0);
    sum_starts(constants);
    p.depth = tokens;
    if constexpr (is_scaled(E)) p.constants = starts_, p.out = page_values_, p.out_stride = value_dim_;
    else p.out = running.data, p.out_stride = Partials::floats(1, value_dim_);
    multiply<kTurned, true>(p, block_.rows);
    if constexpr (!is_scaled(E)) return;

    load_scales(section, page);
    for (int r = 0; r < block_.rows; ++r) {
      F weights{};
      for (int t = 0; t < kPage; t += kWidth) weights += load(scores_ + r * kPage + t);
      const F total = splat(sum_lanes(weights));
      float* sums = running.sums(r);
      for (int c = 0; c < value_dim_; c += kWidth) {
        const F levels = load(page_values_ + r * value_dim_ + c) * load_gain(E);
        store(sums + c, fma(levels, load(scales_ + c), fma(total, load(scales_ + value_dim_ + c), load(sums + c))));
      }
    }
  }

  const Attend& op_;
  const Batch& batch_;
  const int key_dim_, value_dim_, deepest_;
  int64_t used_ = 0, ahead_ = 0;
  float *queries_, *scores_, *scales_, *latent_queries_ = nullptr, *page_values_ = nullptr;
  uint8_t *operands_, *turned_ = nullptr;

  Block block_;
  const uint8_t* after_ = nullptr;
  QueryRow rows_[kMaxBlockRows];
  float steps_[kMaxBlockRows], starts_[kMaxBlockRows];
  F totals_[kMaxBlockRows], constants_[kMaxBlockRows];  // summed across lanes only when the split ends
};
