// Paged attention over a ragged batch: cutting it into tasks, and merging their results.
//
// Decode reads every page once for all the query heads that share it: 2 * dim * 8.5 bits a token and KV head in int8,
// against 2 * dim * group multiply-adds, so it runs at the speed of memory. Prefill reads each page once for a block
// of rows, from cache, and is bound by the products and the exponential.
//
// A block's result is always its splits' partial results merged in order. One thread may do them all or many threads
// one each, and the bits are the same.

void add_blocks(const Attend& op, const Batch& batch, int64_t sequence, int most_rows, std::vector<Block>& blocks) {
  const int64_t group = op.queries.heads / batch.kv_heads, length = batch.lengths[sequence];
  const int64_t begin = batch.starts[sequence], end = batch.starts[sequence + 1], shift = length - end;
  for (int64_t kv_head = 0; kv_head < batch.kv_heads; ++kv_head) {
    for (int64_t pair = begin * group; pair < end * group;) {
      const int64_t position = pair / group + shift, page_end = (position | (kPage - 1)) + 1;
      const int64_t rows = std::min<int64_t>(most_rows, std::min(end, page_end - shift) * group - pair);
      const int64_t last = (pair + rows - 1) / group + shift;
      const int64_t key_begin = op.window ? std::max<int64_t>(0, position - op.window + 1) : 0;
      int64_t key_end = op.causal ? last + 1 : length;
      for (int64_t row = pair / group; op.ahead && row + shift <= last; ++row)
        key_end = std::max(key_end, row + shift + 1 + op.keys_ahead(row));
      key_end = std::clamp<int64_t>(op.window ? std::min(key_end, last + op.window) : key_end, 0, length);
      const int64_t first_page = key_begin / kPage,
                    pages = key_end > key_begin ? ceil_div(key_end, kPage) - first_page : 0;
      for (int64_t page = first_page; kv_head == 0 && page < first_page + pages; ++page) {
        if (batch.open_table[sequence * batch.width + page] >= 0 ||
            batch.packed_table[sequence * batch.width + page] >= 0)
          continue;
        throw Invalid("sequence " + std::to_string(sequence) + " attends to its page " + std::to_string(page) +
                      ", which is in neither page table");
      }
      const int64_t first_open = op.causal ? position / kPage / batch.span * batch.span : INT64_MAX;
      blocks.push_back({sequence, kv_head, pair, static_cast<int>(rows), first_open, first_page, pages, key_end});
      pair += rows;
    }
  }
}

void write_results(const Attend& op, const Batch& batch, const Block& block, const Partials& merged) {
  for (int r = 0; r < block.rows; ++r) {
    const QueryRow row = locate(op, batch, block, r);
    float top = merged.top(r), total = merged.total(r), shrink = 1;
    if (op.sinks) {
      const float sink = op.sinks[row.head] * kLog2e, raised = std::max(top, sink);
      shrink = exp2(splat(top - raised))[0];
      total = total * shrink + exp2(splat(sink - raised))[0];
      top = raised;
    }
    hadamard(merged.sums(r), merged.dim, batch.hadamard_block);
    const float factor = shrink * reciprocal(total);
    for (int c = 0; c < batch.value_dim; c += kWidth) {
      store_some(op.out.at(row.row, row.head) + c, load(merged.sums(r) + c) * factor, batch.value_dim - c);
    }
    if (op.lse) op.lse.at(row.row)[row.head] = top / kLog2e + std::log(total);
  }
}

int64_t first_split(const Block& block) { return block.first_page / kSplitPages; }
int64_t end_split(const Block& block) { return ceil_div(block.first_page + block.page_count, kSplitPages); }
int64_t cost(const Block& block) { return block.page_count * (block.rows + 4); }

// Runs blocks that are each one thread's task, a fraction of a second's worth at a time.
void attend_whole(Context& context, const Attend& op, const Batch& batch, std::span<const Block> blocks,
                  const Floats& memory) {
  constexpr int64_t kCostPerThread = 1 << 20;
  while (!blocks.empty()) {
    size_t count = 0;
    for (int64_t spent = 0; count < blocks.size() && spent < kCostPerThread * context.pool.size(); ++count)
      spent += cost(blocks[count]);
    context.pool.run(count, [&](int64_t task, int thread) {
      const Block& block = blocks[task];
      BlockRunner runner(op, batch, block.rows, memory.at(thread));
      runner.start(block, blocks[std::min<size_t>(task + 1, count - 1)]);
      runner.merged.clear(block.rows);
      for (int64_t split = first_split(block); split < end_split(block); ++split) {
        runner.run_split(split);
        runner.merged.merge(runner.running, block.rows);
      }
      write_results(op, batch, block, runner.merged);
    });
    blocks = blocks.subspan(count);
    context.checkpoint();
  }
}

// Runs a few long blocks with a task for each split. Their partial results wait in an area of fixed size, so very
// long contexts take several waves.
void attend_split(Context& context, const Attend& op, const Batch& batch, std::span<const Block> blocks,
                  const Floats& memory) {
  constexpr int64_t kAreaFloats = 1 << 19;
  const int dim = batch.padded_value_dim();
  const int64_t count = blocks.size();
  int64_t size = 0, longest = 0;
  for (const Block& block : blocks) {
    size = std::max(size, Partials::floats(block.rows, dim));
    longest = std::max(longest, end_split(block) - first_split(block));
  }
  const int64_t wave = std::clamp<int64_t>(kAreaFloats / (size * count), 1, longest);
  float* area = context.shared.get<float>(size * count * (wave + 1));
  const auto partials = [&](int64_t block, int64_t slot) {
    return Partials{area + (block * (wave + 1) + slot) * size, dim};
  };

  for (int64_t done = 0; done < longest; done += wave) {
    context.pool.run(count * wave, [&](int64_t task, int thread) {
      const Block& block = blocks[task / wave];
      const int64_t split = first_split(block) + done + task % wave;
      if (split >= end_split(block)) return;
      BlockRunner runner(op, batch, block.rows, memory.at(thread));
      runner.running = partials(task / wave, task % wave);
      runner.start(block, blocks[std::min(task / wave + 1, count - 1)]);
      runner.run_split(split);
    });
    context.pool.run(count, [&](int64_t index, int) {
      const Block& block = blocks[index];
      const Partials merged = partials(index, wave);
      if (done == 0) merged.clear(block.rows);
      const int64_t left = end_split(block) - first_split(block) - done;
      for (int64_t slot = 0; slot < std::min(wave, left); ++slot) merged.merge(partials(index, slot), block.rows);
      if (left > 0 && left <= wave) write_results(op, batch, block, merged);
    });
    context.checkpoint();
  }
}

// With few KV heads and a short context, the splits are too few to share out evenly. The heads that share a page are
// then parted too: several threads read it, and none waits.
std::vector<Block> cut_blocks(const Attend& op, const Batch& batch, int threads) {
  std::vector<Block> blocks;
  for (int most_rows = kMaxBlockRows;; blocks.clear()) {
    for (int64_t sequence = 0; sequence < batch.sequences; ++sequence)
      add_blocks(op, batch, sequence, most_rows, blocks);
    int64_t splits = 0, tallest = 0;
    for (const Block& block : blocks) {
      splits += end_split(block) - first_split(block), tallest = std::max<int64_t>(tallest, block.rows);
    }
    if (4 * splits >= 3 * round_up(splits, threads) || tallest <= 1) return blocks;
    most_rows = ceil_div(tallest, 2);
  }
}

// The blocks of a step, which all the layers that attend alike share.
struct AttendPlan {
  const Attend* op;
  std::vector<Block> blocks, long_blocks;

  bool suits(const Attend& other) const {
    return op->place.group == other.place.group && op->queries.heads == other.queries.heads &&
           op->window == other.window && op->causal == other.causal && op->ahead.data == other.ahead.data;
  }
};

AttendPlan plan_attention(const Attend& op, const Batch& batch, int threads) {
  std::vector<Block> blocks = cut_blocks(op, batch, threads);
  int64_t total = 0;
  for (const Block& block : blocks) total += cost(block);

  // A block is split if it is so large a share of the work that other threads would wait for it.
  std::vector<Block> long_blocks;
  std::erase_if(blocks, [&](const Block& block) {
    const bool split = threads > 1 && end_split(block) - first_split(block) > 1 && cost(block) * 8 * threads > total;
    if (split) long_blocks.push_back(block);
    return split;
  });
  return {&op, std::move(blocks), std::move(long_blocks)};
}

void attend(Context& context, const Attend& op, const Batch& batch, std::vector<AttendPlan>& plans) {
  auto plan = std::ranges::find_if(plans, [&](const AttendPlan& made) { return made.suits(op); });
  if (plan == plans.end()) plan = plans.insert(plan, plan_attention(op, batch, context.pool.size()));
  const Floats memory = context.per_thread<float>(BlockRunner(op, batch, kMaxBlockRows, nullptr).floats_needed());
  attend_whole(context, op, batch, plan->blocks, memory);
  if (!plan->long_blocks.empty()) attend_split(context, op, batch, plan->long_blocks, memory);
}
