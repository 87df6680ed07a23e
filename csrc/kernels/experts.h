// Mixtures of experts: choosing them, and running each on the tokens that chose it.

// Puts the `count` best of `candidates` at its front, in order, over what was there. Ties go to the lowest index.
void select_best(std::span<int32_t> candidates, int64_t count, const float* ranks) {
  const auto beats = [&](int32_t a, int32_t b) { return ranks[a] > ranks[b] || (ranks[a] == ranks[b] && a < b); };
  for (int64_t next = 1; next < std::ssize(candidates); ++next) {
    const int32_t candidate = candidates[next];
    int64_t place = std::min(next, count);
    for (; place > 0 && beats(candidate, candidates[place - 1]); --place) candidates[place] = candidates[place - 1];
    candidates[place] = candidate;
  }
}

void route(const Route& op, int64_t row) {
  const int64_t experts = op.logits.dim, per_group = experts / op.groups, k = op.chosen.dim;
  const float* logits = op.logits.at(row);
  float scores[Route::kMaxExperts], ranks[Route::kMaxExperts], group_ranks[Route::kMaxExperts];
  int32_t candidates[Route::kMaxExperts], groups[Route::kMaxExperts];

  const float top = *std::max_element(logits, logits + experts);
  for (int64_t e = 0; e < experts; e += kWidth) {
    const F x = load_some(logits + e, experts - e);
    store_some(scores + e, op.sigmoid ? sigmoid(x) : exp2((x - top) * kLog2e), experts - e);
  }
  const float total = op.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.0f);
  for (int64_t e = 0; e < experts; ++e) {
    scores[e] /= total;
    ranks[e] = scores[e] + (op.bias ? op.bias[e] : 0);
  }

  std::iota(groups, groups + op.groups, 0);
  if (op.top_groups < op.groups) {
    for (int32_t group = 0; group < op.groups; ++group) {
      std::iota(candidates, candidates + per_group, group * per_group);
      select_best({candidates, size_t(per_group)}, op.group_experts, ranks);
      group_ranks[group] = 0;
      for (int64_t i = 0; i < op.group_experts; ++i) group_ranks[group] += ranks[candidates[i]];
    }
    select_best({groups, size_t(op.groups)}, op.top_groups, group_ranks);
  }
  for (int64_t i = 0; i < op.top_groups; ++i) {
    std::iota(candidates + i * per_group, candidates + (i + 1) * per_group, groups[i] * per_group);
  }
  select_best({candidates, size_t(op.top_groups * per_group)}, k, ranks);
  std::sort(candidates, candidates + k);

  float chosen_total = 0;
  for (int64_t i = 0; i < k; ++i) chosen_total += scores[candidates[i]];
  for (int64_t i = 0; i < k; ++i) {
    op.chosen.at(row)[i] = candidates[i];
    op.shares.at(row)[i] = scores[candidates[i]] / (op.normalize ? chosen_total + 1e-20f : 1) * op.scale;
    if (op.expert_scales) op.shares.at(row)[i] *= op.expert_scales[candidates[i]];
  }
}

// A step's choices, in the order of their experts. A choice's *place* is its number in that order.
struct Choices {
  struct Share {
    int32_t place;
    float share;
  };

  Choices(const Experts& op, int64_t rows, Scratch& scratch) {
    const int64_t k = op.chosen.dim, experts = op.gate.stack;
    starts = scratch.get<int32_t>(experts + 2 + 3 * rows * k), sources = starts + experts + 2;
    of_rows = reinterpret_cast<Share*>(sources + rows * k);
    // Each count is kept two entries up. Handing out the places then leaves the starts where they belong.
    std::fill_n(starts, experts + 2, 0);
    for (int64_t i = 0; i < rows * k; ++i) {
      const int32_t expert = op.chosen.at(i / k)[i % k];
      if (expert < 0 || expert >= experts)
        throw Invalid("chosen names expert " + std::to_string(expert) + ", which does not exist");
      ++starts[expert + 2];
    }
    std::partial_sum(starts, starts + experts + 2, starts);
    for (int32_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < k; ++i) {
        const int32_t place = starts[op.chosen.at(row)[i] + 1]++;
        sources[place] = row, of_rows[row * k + i] = {place, op.shares.at(row)[i]};
      }
      std::ranges::sort(std::span(of_rows + row * k, k), {}, &Share::place);
    }
  }

  int32_t* starts;   // each expert's first place, and then the end
  int32_t* sources;  // each place's row
  Share* of_rows;    // [row][k], in order
};

// Runs the places from `begin` to `end`, all experts at once, and adds their results to their rows in order.
void run_experts(Context& context, const Experts& op, int64_t rows, const Choices& choices, int64_t begin, int64_t end,
                 const Upcoming& upcoming) {
  const int64_t hidden = op.x.dim, inner = op.gate.rows, count = end - begin;
  float* scratch = context.experts.get<float>(count * (hidden + inner));
  const Floats results{scratch, count, 1, hidden, hidden}, middle{scratch + count * hidden, count, 1, inner, inner};

  const auto chunks_of = [&](const ChunkRunner& runner, Chunk* chunks) {
    Chunk* chunks_end = chunks;
    for (int64_t e = 0; e < op.gate.stack; ++e) {
      const int64_t first = std::max<int64_t>(choices.starts[e], begin);
      const int64_t last = std::min<int64_t>(choices.starts[e + 1], end);
      if (first < last) chunks_end = cut_chunks(runner.job, {first - begin, last - first, e}, 1, chunks_end);
    }
    return std::span(chunks, chunks_end);
  };
  Chunk* const chunks = context.chunks.get<Chunk>(2 * count);
  const Linear down{.x = middle, .out = results, .weights = {op.down}, .bias = op.down_bias.data};
  const ChunkRunner narrower(down, nullptr, op.down_bias.row_stride);
  const std::span<Chunk> down_chunks = chunks_of(narrower, chunks);

  const auto widen = [&](Linear::Mode mode, const Following& following) {
    const bool up = mode == Linear::Mode::Up;
    const Linear linear{.x = op.x,
                        .out = middle,
                        .weights = {up ? op.up : op.gate, op.up},
                        .weight_count = mode == Linear::Mode::Gated ? 2 : 1,
                        .mode = mode,
                        .activation = op.activation,
                        .bias = op.gate_up_bias ? op.gate_up_bias.data + up * inner : nullptr};
    const ChunkRunner widener(linear, choices.sources + begin, op.gate_up_bias.row_stride);
    widener.run(context, chunks_of(widener, chunks + down_chunks.size()), following);
  };
  // A tile takes its two panels in one format, so a gate and an up that differ take a product each.
  if (op.gate.format == op.up.format) widen(Linear::Mode::Gated, {&down, down_chunks});
  else widen(Linear::Mode::Store, {}), widen(Linear::Mode::Up, {&down, down_chunks});
  narrower.run(context, down_chunks, Following::from(upcoming));

  const int64_t k = op.chosen.dim, spans = std::min(ceil_div(context.pool.size(), rows), ceil_div(hidden, 256));
  const int64_t span = round_up(ceil_div(hidden, spans), kLine / sizeof(float));
  context.pool.run(rows * spans, [&](int64_t task, int) {
    const int64_t row = task / spans, first = task % spans * span, last = std::min(hidden, first + span);
    float* __restrict out = op.out.at(row);
    for (const auto& [place, share] : std::span(&choices.of_rows[row * k], k)) {
      if (place < begin || place >= end) continue;
      const float* result = results.at(place - begin);
      for (int64_t c = first; c < last; ++c) out[c] += share * result[c];
    }
  });
}

void experts(Context& context, const Experts& op, int64_t rows, const Upcoming& upcoming) {
  const int64_t total = rows * op.chosen.dim;
  if (total > INT32_MAX) throw Invalid("a step cannot make " + std::to_string(total) + " choices of experts");
  const Choices choices(op, rows, context.choices);
  for (int64_t begin = 0; begin < total; begin += wave_rows(context)) {
    if (begin > 0) context.checkpoint();
    run_experts(context, op, rows, choices, begin, std::min(total, begin + wave_rows(context)), upcoming);
  }
}
