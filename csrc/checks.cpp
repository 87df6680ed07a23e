#include "checks.h"

#include <algorithm>
#include <utility>

namespace kvfold {
namespace {

void check_indices(const int32_t* indices, int64_t count, int64_t stride, int64_t low, int64_t end, const char* name) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i * stride];
    require(index >= low && index < end, name, " holds ", index, ", outside ", low, " to ", end - 1);
  }
}

void check_starts(const int32_t* starts, int64_t sequences, int64_t rows) {
  check_indices(starts, sequences + 1, 1, 0, rows + 1, "starts");
  require(std::is_sorted(starts, starts + sequences + 1), "starts must not decrease");
}

// Two threads would write such a slot at once.
void check_different(std::vector<int32_t> slots, const char* name) {
  std::ranges::sort(slots);
  const auto twice = std::ranges::adjacent_find(slots);
  if (twice != slots.end()) require(false, name, " names slot ", *twice, " twice");
}

void check_tables(const StateBatch& batch, int64_t rows) {
  check_starts(batch.starts, batch.sequences, rows);
  check_indices(batch.slots, batch.sequences, 1, 0, batch.live.rows, "slots");
  check_different({batch.slots, batch.slots + batch.sequences}, "slots");
  for (int64_t s = 0; s < batch.sequences; ++s) {
    require(batch.replays[s] >= 0, "replays holds ", batch.replays[s], ", which is negative");
    check_indices(batch.commits + s, 1, 1, 0, batch.tokens(s) + 1, "commits");
  }
  std::vector<int32_t> saved;
  for (const Save& save : batch.saves) {
    check_indices(&save.sequence, 1, 1, 0, batch.sequences, "a sequence in saves");
    check_indices(&save.count, 1, 1, 1, batch.tokens(save.sequence) + 1, "a count in saves");
    check_indices(&save.slot, 1, 1, 0, batch.snapshots.rows, "a slot in saves");
    saved.push_back(save.slot);
  }
  require(
      std::ranges::is_sorted(batch.saves, {}, [](const Save& save) { return std::pair(save.sequence, save.count); }),
      "saves must be sorted");
  check_different(std::move(saved), "saves");
}

void check_tables(const Batch& batch, int64_t rows) {
  check_starts(batch.starts, batch.sequences, rows);
  check_indices(batch.lengths, batch.sequences, 1, 0, batch.width * kPage + 1, "lengths");
  check_indices(batch.open_table, batch.sequences * batch.width, 1, -1, batch.open.count, "open_table");
  check_indices(batch.packed_table, batch.sequences * batch.width, 1, -1, batch.packed.count, "packed_table");
  check_indices(batch.slots, batch.slot_count, 1, -1, batch.open.count * kPage, "slots");
  if (batch.seal_count == 0) return;
  require(is_scaled(batch.packed.keys.element), "seals must be empty: the f16 format has no packed form");
  check_indices(batch.seals, batch.seal_count, 2, 0, batch.open.count, "seals");
  check_indices(batch.seals + 1, batch.seal_count, 2, 0, batch.packed.count, "seals");
}

struct StageChecker {
  int64_t rows;
  std::span<const AnyBatch> batches;

  template <class Kind>
  const Kind& batch_of(int64_t group, const char* wanted) const {
    require(group >= 0 && group < std::ssize(batches), "group ", group, " has no batch");
    require(std::holds_alternative<Kind>(batches[group]), "group ", group, " needs ", wanted);
    return std::get<Kind>(batches[group]);
  }

  void check_scan(const Place& place, int64_t state, int64_t input) const {
    const StateBatch& batch = batch_of<StateBatch>(place.group, "a StateBatch, not a Batch");
    require(place.layer >= 0 && place.layer < batch.live.heads, "layer ", place.layer, " is not among the states' ",
            batch.live.heads);
    require(batch.snapshots.dim == state && batch.live.dim >= state, "a state is ", state,
            " floats, but snapshots have ", batch.snapshots.dim, " and live slots ", batch.live.dim);
    const int64_t room = (batch.live.dim - state) / input;
    for (int64_t s = 0; s < batch.sequences; ++s) {
      const int64_t held = std::max<int64_t>(batch.replays[s], batch.tokens(s) - batch.commits[s]);
      require(held <= room, "sequence ", s, " holds ", held, " inputs, but a slot has room for ", room);
    }
  }

  const Batch& batch_at(const Place& place) const {
    const Batch& batch = batch_of<Batch>(place.group, "a Batch, not a StateBatch");
    require(place.layer >= 0 && place.layer < batch.layers, "layer ", place.layer, " is not among the pages' ",
            batch.layers);
    return batch;
  }

  static void check_heads(const Floats& x, int64_t heads, int64_t dim, const char* name) {
    require(x.heads == heads && x.dim == dim, name, " has ", x.heads, " heads of ", x.dim, ", but the pages need ",
            heads, " of ", dim);
  }

  void operator()(const RowPass& pass) const {
    for (const RowInstruction& instruction : pass) std::visit(*this, instruction);
  }

  void operator()(const Embed& op) const {
    check_indices(op.ids.data, rows, op.ids.row_stride, 0, op.table.rows, "ids");
  }

  void operator()(const Append& op) const {
    const Batch& batch = batch_at(op.place);
    require(batch.slot_count >= rows, "slots has ", batch.slot_count, " entries for ", rows, " rows");
    check_heads(op.keys, batch.kv_heads, batch.key_dim, "keys");
    check_heads(op.values, batch.kv_heads, batch.value_dim, "values");
  }

  void operator()(const Seal& op) const { batch_at(op.place); }

  void operator()(const Attend& op) const {
    const Batch& batch = batch_at(op.place);
    const int64_t heads = op.queries.heads;
    require(heads % batch.kv_heads == 0, "queries has ", heads, " heads, not a multiple of the ", batch.kv_heads,
            " KV heads");
    check_heads(op.queries, heads, batch.key_dim, "queries");
    check_heads(op.out, heads, batch.value_dim, "out");
    require(batch.latent == (op.latent_queries.dim > 0),
            "latent_queries must be given exactly when the pages are latent");
    if (batch.latent) check_heads(op.latent_queries, heads, batch.value_dim, "latent_queries");
    if (!op.additive_mask && !op.boolean_mask) return;
    const int64_t keys = op.additive_mask ? op.additive_mask.dim : op.boolean_mask.dim;
    for (int64_t s = 0; s < batch.sequences; ++s) {
      require(batch.lengths[s] <= keys, "mask covers ", keys, " keys, but a sequence has ", batch.lengths[s]);
    }
  }

  void operator()(const SpanAttend& op) const {
    for (int64_t row = 0; row < rows; ++row) {
      const int32_t* span = op.spans.at(row);
      require(0 <= span[0] && span[0] < span[1] && span[1] <= rows, "spans holds ", span[0], " to ", span[1],
              ", which is not a run of the ", rows, " rows");
    }
  }

  void operator()(const Convolve& op) const { check_scan(op.place, op.state_floats(), op.input_floats()); }
  void operator()(const DeltaRule& op) const { check_scan(op.place, op.state_floats(), op.input_floats()); }

  void operator()(const auto&) const {}  // fully checked when it was read
};

}  // namespace

void check_format(const WeightFormat& f) {
  const auto rule = [](bool holds, const char* text) { require(holds, "the weight format is not supported: ", text); };
  if (f.floats) {
    rule(!is_integer(*f.floats) && bits(*f.floats) == f.bits, "its floats have other bits");
    rule(!f.table && !f.block && !f.has_offsets() && f.group != 16,
         "floats take no table, block, offset or groups of 16");
  } else {
    rule(f.bits == 4 || f.bits == 5 || f.bits == 6 || f.bits == 8, "integer codes have 4, 5, 6 or 8 bits");
  }
  rule(f.bits > 8 ? f.group == 0 : f.group == 16 || (f.group > 0 && f.group % kGroup == 0),
       "codes of up to 8 bits need a group of 16 or a multiple of 32, and wider ones take none");
  rule(f.block == 0 || (f.block > 0 && f.block % f.group == 0 && f.block % kGroup == 0),
       "a block is a multiple of the group and of 32");
  rule(!is_scaled(f.scales), "scales are f16, bf16 or f32");
  rule(!f.table || (f.bits == 4 && !f.has_offsets()), "a table goes with codes of 4 bits and no offset");
}

void check_run(std::span<const Stage> stages, int64_t rows, std::span<const AnyBatch> batches) {
  for (const AnyBatch& batch : batches) std::visit([&](const auto& kind) { check_tables(kind, rows); }, batch);
  for (const Stage& stage : stages) std::visit(StageChecker{rows, batches}, stage);
}

}  // namespace kvfold
