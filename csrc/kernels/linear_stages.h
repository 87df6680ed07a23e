// Sharing a linear among threads. Its rows are cut into chunks, and each may have a matrix of its own from a stack.

struct Chunk {
  int64_t first, count;
  int64_t matrix = 0;
  int64_t offset = 0, first_run = 0;  // in the shared scratch memory, and among the tasks that fill it
};

// Cuts rows into equal chunks, and returns their end. Where each of `threads` can have chunks of its own, it does, and
// its tokens then stay in its cache from one stage to the next. A short run is one chunk, so that the weights are read
// once.
Chunk* cut_chunks(const LinearJob& job, const Chunk& whole, int threads, Chunk* out) {
  int64_t chunks = ceil_div(whole.count, job.chunk_tokens());
  if (whole.count >= round_up(chunks, threads) * 8 * kLinearTokens) chunks = round_up(chunks, threads);
  const int64_t tiles = ceil_div(whole.count, kLinearTokens);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t begin = tiles * chunk / chunks * kLinearTokens, end = tiles * (chunk + 1) / chunks * kLinearTokens;
    *out++ = {whole.first + begin, std::min(end, whole.count) - begin, whole.matrix};
  }
  return out;
}

// The tasks that multiply: for each chunk, each pair of panels.
class ChunkTasks {
 public:
  ChunkTasks(const Linear& op, std::span<const Chunk> chunks, int threads) : op_(op), chunks_(chunks) {
    per_chunk_ = LinearTask::count(op);
    // A narrow linear, such as a router, would leave most threads idle while a few wait for memory.
    halved_ = op.mode != Linear::Mode::Gated && chunks.size() == 1 && chunks[0].count <= 2 && 2 * per_chunk_ <= threads;
    per_chunk_ <<= halved_;
  }

  int64_t size() const { return per_chunk_ * chunks_.size(); }
  const Chunk& chunk(int64_t index) const { return chunks_[chunk_of(index)]; }

  LinearTask operator[](int64_t index) const {
    const int64_t chunk = chunk_of(index);
    LinearTask task = LinearTask::find(op_, (index - chunk * per_chunk_) >> halved_);
    for (const uint8_t*& panel : task.panels) panel += chunks_[chunk].matrix * task.weight->matrix_bytes();
    if (!halved_) return task;
    const int64_t half = index % 2, width = std::clamp<int64_t>(task.width - half * kPanel, 0, kPanel);
    return {task.weight, {task.panels[half], task.panels[half]}, task.column + half * kPanel, width};
  }

 private:
  int64_t chunk_of(int64_t index) const { return index < per_chunk_ ? 0 : index / per_chunk_; }

  const Linear& op_;
  std::span<const Chunk> chunks_;
  int64_t per_chunk_;
  bool halved_;
};

constexpr Chunk kOneRow[] = {{0, 1}};

// What a linear prefetches as it runs, so that memory stays busy between it and the next.
struct Following {
  const Linear* op = nullptr;  // each thread ends by asking for its first panels of this
  std::span<const Chunk> chunks = kOneRow;
  Upcoming upcoming;

  static Following from(const Upcoming& upcoming) { return {.op = upcoming.first_linear(), .upcoming = upcoming}; }
};

// One job serves all the chunks of a linear: each thread has a copy, which it moves from chunk to chunk.
class ChunkRunner {
 public:
  // `sources` is as in `LinearJob::take_rows`. The biases of a stack's matrices are `bias_stride` apart.
  explicit ChunkRunner(const Linear& op, const int32_t* sources = nullptr, int64_t bias_stride = 0)
      : job(op), sources_(sources), bias_stride_(bias_stride) {}

  void run(Context& context, std::span<Chunk> chunks, const Following& following) const {
    // A thread meets only a few of a decode step's experts, and rounds their tokens in less time than a stage takes.
    const int64_t tallest = std::ranges::max(chunks, {}, &Chunk::count).count;
    uint8_t* const shared = chunks.size() > 1 && tallest <= 4 ? nullptr : prepare_all(context, chunks);
    const int64_t job_bytes = round_up(sizeof job, kLine), unpacked_bytes = round_up(job.unpacked_bytes(), kLine);
    const auto rooms = context.per_thread<uint8_t>(job_bytes + unpacked_bytes + (shared ? 0 : scratch_bytes(tallest)));

    ThreadPool& pool = context.pool;
    const ChunkTasks tasks(job.op(), chunks, pool.size());
    // The caller warms its own cache: late in its range, but before the tasks that others may steal.
    const int64_t warming = pool.first_task(tasks.size(), 1) * 3 / 4;
    // By value: a worker must fetch whatever a reference leads to from the caller's cache, one line after another.
    pool.run_chained(tasks.size(), [=, this, &pool](int64_t index, int thread, int64_t previous) {
      if (index == warming) following.upcoming.warm();
      auto* const own = reinterpret_cast<LinearJob*>(rooms.at(thread));
      uint8_t* const unpacked = rooms.at(thread) + job_bytes;
      if (previous < 0) std::construct_at(own, job);
      if (const Chunk& chunk = tasks.chunk(index); previous < 0 || &chunk != &tasks.chunk(previous)) {
        move_to(*own, chunk, shared ? shared + chunk.offset : unpacked + unpacked_bytes);
        for (int64_t token = 0; !shared && token < chunk.count; ++token) own->prepare(token);
      }
      const auto next = [&] {
        if (!following.op || index + 1 != pool.first_task(tasks.size(), thread + 1))
          return tasks[std::min(index + 1, tasks.size() - 1)];
        const ChunkTasks later(*following.op, following.chunks, pool.size());
        return later[pool.first_task(later.size(), thread) % later.size()];
      };
      own->multiply(tasks[index], next(), unpacked);
    });
  }

  const LinearJob job;

 private:
  int64_t scratch_bytes(int64_t tokens) const { return round_up(tokens * job.bytes_per_token(), kLine); }

  void move_to(LinearJob& copy, const Chunk& chunk, uint8_t* scratch) const {
    copy.take_rows(chunk.first, chunk.count, sources_);
    copy.take_scratch(scratch);
    if (job.op().bias) copy.take_bias(job.op().bias + chunk.matrix * bias_stride_);
  }

  // Rounds every token in a stage of its own, and returns where they are.
  uint8_t* prepare_all(Context& context, std::span<Chunk> chunks) const {
    const int64_t threads = context.pool.size(), tokens = chunks.back().first + chunks.back().count - chunks[0].first;
    const int64_t run = tokens > 2 * kLinearTokens * threads ? kLinearTokens : 2;
    // A few long rows are cut too, into pieces that take longer than a barrier does.
    const int64_t pieces = std::max<int64_t>(1, std::min(job.op().x.dim / 1536, threads / tokens));
    int64_t bytes = 0, runs = 0;
    for (Chunk& chunk : chunks) {
      chunk.offset = bytes, chunk.first_run = runs;
      bytes += scratch_bytes(chunk.count), runs += ceil_div(chunk.count, run);
    }
    uint8_t* const scratch = context.shared.get<uint8_t>(bytes);
    context.pool.run(runs * pieces, [=, this](int64_t task, int) {
      const Chunk& chunk = std::ranges::upper_bound(chunks, task / pieces, {}, &Chunk::first_run)[-1];
      LinearJob copy = job;
      move_to(copy, chunk, scratch + chunk.offset);
      const int64_t first = (task / pieces - chunk.first_run) * run;
      for (int64_t token = first; token < std::min(chunk.count, first + run); ++token)
        copy.prepare(token, task % pieces, pieces);
    });
    return scratch;
  }

  const int32_t* sources_;
  int64_t bias_stride_;
};

// Rows that go through the stages together. This bounds the scratch memory, and the wait for a checkpoint.
int64_t wave_rows(const Context& context) { return 256 * std::max(context.pool.size(), 2); }

void linear(Context& context, const Linear& op, int64_t rows, const Upcoming& upcoming) {
  const ChunkRunner runner(op);
  for (int64_t first = 0; first < rows; first += wave_rows(context)) {
    if (first > 0) context.checkpoint();
    const Chunk wave{first, std::min(wave_rows(context), rows - first)};
    Chunk* const chunks = context.chunks.get<Chunk>(wave.count);
    runner.run(context, {chunks, cut_chunks(runner.job, wave, context.pool.size(), chunks)}, Following::from(upcoming));
  }
}

// The matrices are many and small, so each is one thread's task.
void head_linear(Context& context, const HeadLinear& op, int64_t rows) {
  const auto of_head = [&](int64_t head) {
    return Linear{.x = op.x.head(head), .out = op.out.head(head), .weights = {op.weight.matrix(head)}};
  };
  const Linear shape = of_head(0);
  const int64_t chunk = std::min(rows, LinearJob(shape).chunk_tokens());
  const int64_t unpacked_bytes = LinearJob(shape).unpacked_bytes();
  const auto scratch = context.per_thread<uint8_t>(unpacked_bytes + chunk * LinearJob(shape).bytes_per_token());
  context.pool.run(op.weight.stack, [&](int64_t head, int thread) {
    const Linear one = of_head(head);
    LinearJob job(one);
    for (int64_t first = 0, tasks = LinearTask::count(one); first < rows; first += chunk) {
      job.take_rows(first, std::min(chunk, rows - first));
      job.take_scratch(scratch.at(thread) + unpacked_bytes);
      for (int64_t token = 0; token < job.tokens(); ++token) job.prepare(token);
      for (int64_t task = 0; task < tasks; ++task) {
        job.multiply(LinearTask::find(one, task), LinearTask::find(one, std::min(task + 1, tasks - 1)),
                     scratch.at(thread));
      }
    }
  });
}
