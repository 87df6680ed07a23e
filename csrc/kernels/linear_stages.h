// Sharing a linear among threads. Its rows are cut into lots, and each lot may have a matrix of its own from a stack.

struct Lot {
  int64_t first, count;
  int64_t matrix = 0;
  int64_t offset = 0, first_run = 0;  // in the shared scratch memory, and among the tasks that fill it
};

// Cuts rows into equal lots, and returns their end. Where each of `threads` can have lots of its own, it does, and its
// tokens then stay in its cache from one stage to the next. A short run is one lot, so that the weights are read once.
Lot* cut_lots(const LinearJob& job, const Lot& whole, int threads, Lot* out) {
  int64_t lots = ceil_div(whole.count, job.lot_tokens());
  if (whole.count >= round_up(lots, threads) * 8 * kLinearTokens) lots = round_up(lots, threads);
  const int64_t tiles = ceil_div(whole.count, kLinearTokens);
  for (int64_t lot = 0; lot < lots; ++lot) {
    const int64_t begin = tiles * lot / lots * kLinearTokens, end = tiles * (lot + 1) / lots * kLinearTokens;
    *out++ = {whole.first + begin, std::min(end, whole.count) - begin, whole.matrix};
  }
  return out;
}

// The tasks that multiply: for each lot, each pair of panels.
class LotTasks {
 public:
  LotTasks(const Linear& op, std::span<const Lot> lots, int threads) : op_(op), lots_(lots) {
    per_lot_ = LinearTask::count(op);
    // A narrow linear, such as a router, would leave most threads idle while a few wait for memory.
    halved_ = op.mode != Linear::Mode::Gated && lots.size() == 1 && lots[0].count <= 2 && 2 * per_lot_ <= threads;
    per_lot_ <<= halved_;
  }

  int64_t size() const { return per_lot_ * lots_.size(); }
  const Lot& lot(int64_t index) const { return lots_[lot_of(index)]; }

  LinearTask operator[](int64_t index) const {
    const int64_t lot = lot_of(index);
    LinearTask task = LinearTask::find(op_, (index - lot * per_lot_) >> halved_);
    for (const uint8_t*& panel : task.panels) panel += lots_[lot].matrix * task.weight->matrix_bytes();
    if (!halved_) return task;
    const int64_t half = index % 2, width = std::clamp<int64_t>(task.width - half * kPanel, 0, kPanel);
    return {task.weight, {task.panels[half], task.panels[half]}, task.column + half * kPanel, width};
  }

 private:
  int64_t lot_of(int64_t index) const { return index < per_lot_ ? 0 : index / per_lot_; }

  const Linear& op_;
  std::span<const Lot> lots_;
  int64_t per_lot_;
  bool halved_;
};

constexpr Lot kOneRow[] = {{0, 1}};

// What a linear prefetches as it runs, so that memory stays busy between it and the next.
struct Following {
  const Linear* op = nullptr;  // each thread ends by asking for its first panels of this
  std::span<const Lot> lots = kOneRow;
  Upcoming upcoming;

  static Following from(const Upcoming& upcoming) { return {.op = upcoming.first_linear(), .upcoming = upcoming}; }
};

// One job serves all the lots of a linear: each thread has a copy, which it moves from lot to lot.
class LotRunner {
 public:
  // `sources` is as in `LinearJob::take_rows`. The biases of a stack's matrices are `bias_stride` apart.
  explicit LotRunner(const Linear& op, const int32_t* sources = nullptr, int64_t bias_stride = 0)
      : job(op), sources_(sources), bias_stride_(bias_stride) {}

  void run(Context& context, std::span<Lot> lots, const Following& following) const {
    // A thread meets only a few of a decode step's experts, and rounds their tokens in less time than a stage takes.
    const int64_t tallest = std::ranges::max(lots, {}, &Lot::count).count;
    uint8_t* const shared = lots.size() > 1 && tallest <= 4 ? nullptr : prepare_all(context, lots);
    const int64_t job_bytes = round_up(sizeof job, kLine), unpacked_bytes = round_up(job.unpacked_bytes(), kLine);
    const auto rooms = context.per_thread<uint8_t>(job_bytes + unpacked_bytes + (shared ? 0 : scratch_bytes(tallest)));

    ThreadPool& pool = context.pool;
    const LotTasks tasks(job.op(), lots, pool.size());
    // The caller warms its own cache: late in its range, but before the tasks that others may steal.
    const int64_t warming = pool.first_task(tasks.size(), 1) * 3 / 4;
    // By value: a worker must fetch whatever a reference leads to from the caller's cache, one line after another.
    pool.run_chained(tasks.size(), [=, this, &pool](int64_t index, int thread, int64_t previous) {
      if (index == warming) following.upcoming.warm();
      auto* const own = reinterpret_cast<LinearJob*>(rooms.at(thread));
      uint8_t* const unpacked = rooms.at(thread) + job_bytes;
      if (previous < 0) std::construct_at(own, job);
      if (const Lot& lot = tasks.lot(index); previous < 0 || &lot != &tasks.lot(previous)) {
        move_to(*own, lot, shared ? shared + lot.offset : unpacked + unpacked_bytes);
        for (int64_t token = 0; !shared && token < lot.count; ++token) own->prepare(token);
      }
      const auto next = [&] {
        if (!following.op || index + 1 != pool.first_task(tasks.size(), thread + 1))
          return tasks[std::min(index + 1, tasks.size() - 1)];
        const LotTasks later(*following.op, following.lots, pool.size());
        return later[pool.first_task(later.size(), thread) % later.size()];
      };
      own->multiply(tasks[index], next(), unpacked);
    });
  }

  const LinearJob job;

 private:
  int64_t scratch_bytes(int64_t tokens) const { return round_up(tokens * job.bytes_per_token(), kLine); }

  void move_to(LinearJob& copy, const Lot& lot, uint8_t* scratch) const {
    copy.take_rows(lot.first, lot.count, sources_);
    copy.take_scratch(scratch);
    if (job.op().bias) copy.take_bias(job.op().bias + lot.matrix * bias_stride_);
  }

  // Rounds every token in a stage of its own, and returns where they are.
  uint8_t* prepare_all(Context& context, std::span<Lot> lots) const {
    const int64_t threads = context.pool.size(), tokens = lots.back().first + lots.back().count - lots[0].first;
    const int64_t run = tokens > 2 * kLinearTokens * threads ? kLinearTokens : 2;
    // A few long rows are cut too, into pieces that take longer than a barrier does.
    const int64_t pieces = std::max<int64_t>(1, std::min(job.op().x.dim / 1536, threads / tokens));
    int64_t bytes = 0, runs = 0;
    for (Lot& lot : lots) {
      lot.offset = bytes, lot.first_run = runs;
      bytes += scratch_bytes(lot.count), runs += ceil_div(lot.count, run);
    }
    uint8_t* const scratch = context.shared.get<uint8_t>(bytes);
    context.pool.run(runs * pieces, [=, this](int64_t task, int) {
      const Lot& lot = std::ranges::upper_bound(lots, task / pieces, {}, &Lot::first_run)[-1];
      LinearJob copy = job;
      move_to(copy, lot, scratch + lot.offset);
      const int64_t first = (task / pieces - lot.first_run) * run;
      for (int64_t token = first; token < std::min(lot.count, first + run); ++token)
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
  const LotRunner runner(op);
  for (int64_t first = 0; first < rows; first += wave_rows(context)) {
    if (first > 0) context.checkpoint();
    const Lot wave{first, std::min(wave_rows(context), rows - first)};
    Lot* const lots = context.lots.get<Lot>(wave.count);
    runner.run(context, {lots, cut_lots(runner.job, wave, context.pool.size(), lots)}, Following::from(upcoming));
  }
}

// The matrices are many and small, so each is one thread's task.
void head_linear(Context& context, const HeadLinear& op, int64_t rows) {
  const auto of_head = [&](int64_t head) {
    return Linear{.x = op.x.head(head), .out = op.out.head(head), .weights = {op.weight.matrix(head)}};
  };
  const Linear shape = of_head(0);
  const int64_t lot = std::min(rows, LinearJob(shape).lot_tokens());
  const int64_t unpacked_bytes = LinearJob(shape).unpacked_bytes();
  const auto scratch = context.per_thread<uint8_t>(unpacked_bytes + lot * LinearJob(shape).bytes_per_token());
  context.pool.run(op.weight.stack, [&](int64_t head, int thread) {
    const Linear one = of_head(head);
    LinearJob job(one);
    for (int64_t first = 0, tasks = LinearTask::count(one); first < rows; first += lot) {
      job.take_rows(first, std::min(lot, rows - first));
      job.take_scratch(scratch.at(thread) + unpacked_bytes);
      for (int64_t token = 0; token < job.tokens(); ++token) job.prepare(token);
      for (int64_t task = 0; task < tasks; ++task) {
        job.multiply(LinearTask::find(one, task), LinearTask::find(one, std::min(task + 1, tasks - 1)),
                     scratch.at(thread));
      }
    }
  });
}
