#include "checks.h"

namespace kvfold {
namespace {

void check_indices(const int32_t* indices, int64_t count, int64_t stride, int64_t low, int64_t end, const char* name) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i * stride];
    require(index >= low && index < end, name, " holds ", index, ", outside ", low, " to ", end - 1);
  }
}

void check_tables(const Batch& batch, int64_t rows) {
  check_indices(batch.starts, batch.sequences + 1, 1, 0, rows + 1, "starts");
  for (int64_t s = 0; s < batch.sequences; ++s)
    require(batch.starts[s] <= batch.starts[s + 1], "starts must not decrease");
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
  std::span<const Batch> batches;

  const Batch& batch_at(const Place& place) const {
    require(place.group >= 0 && place.group < std::ssize(batches), "group ", place.group, " has no batch");
    const Batch& batch = batches[place.group];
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

  void operator()(const auto&) const {}  // fully checked when it was read
};

}  // namespace

void check_run(std::span<const Stage> stages, int64_t rows, std::span<const Batch> batches) {
  for (const Batch& batch : batches) check_tables(batch, rows);
  for (const Stage& stage : stages) std::visit(StageChecker{rows, batches}, stage);
}

}  // namespace kvfold
