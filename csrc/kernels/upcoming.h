// The stages after the present one. A step's weights push everything else out of the caches, so the little that one
// thread reads between two linears would come from memory, a line at a time, while the other threads wait.

class Upcoming {
 public:
  Upcoming() = default;
  Upcoming(std::span<const Stage> stages, std::span<const AnyBatch> batches) : stages_(stages), batches_(batches) {}

  const Linear* first_linear() const {
    for (const Stage& stage : stages_) {
      if (auto* op = std::get_if<Linear>(&stage)) return op;
    }
    return nullptr;
  }

  // Prefetches the instructions, and what their first row needs, up to the next one that calls this in its turn.
  // It is inlined because GCC drops a call to a function that only prefetches.
  KVFOLD_INLINE void warm() const {
    for (size_t index = 0; index < stages_.size(); ++index) {
      const Stage& stage = stages_[index];
      if (auto* op = std::get_if<RowPass>(&stage)) warm(*op);
      if (auto* op = std::get_if<Attend>(&stage)) fetch(op, 1);
      if (auto* op = std::get_if<Experts>(&stage)) fetch(op, 1);
      if (auto* op = std::get_if<Linear>(&stage)) fetch(op, 1), warm(*op);
      if (!std::holds_alternative<Linear>(stage) && !std::holds_alternative<Experts>(stage)) continue;
      // That one begins by looking for the linear after it.
      return fetch(Upcoming(stages_.subspan(index + 1), batches_).first_linear(), 1);
    }
  }

 private:
  template <class T>
  static KVFOLD_INLINE void fetch(const T* data, int64_t count) {
    for (size_t offset = 0; data && offset < count * sizeof(T) + kLine - 1; offset += kLine) prefetch(data, offset);
  }

  KVFOLD_INLINE void warm(const Linear& op) const { fetch(op.norm_gain, op.x.dim), fetch(op.input_scale, op.x.dim); }

  KVFOLD_INLINE void warm(const RowPass& pass) const {
    fetch(pass.data(), pass.size());
    for (const RowInstruction& instruction : pass) {
      if (auto* op = std::get_if<Norm>(&instruction)) fetch(op->gain, op->x.dim);
      if (auto* op = std::get_if<Route>(&instruction)) fetch(op->bias, op->logits.dim);
      if (auto* op = std::get_if<Append>(&instruction)) warm(*op, std::get<Batch>(batches_[op->place.group]));
    }
  }

  static KVFOLD_INLINE void warm(const Append& op, const Batch& batch) {
    const int32_t slot = batch.slots[0];
    for (int64_t head = 0; slot >= 0 && head < batch.kv_heads; ++head) {
      const uint8_t* page = batch.open.page(slot / kPage, op.place.layer, head);
      const auto section = [&](const Section& section) {
        return reinterpret_cast<const uint16_t*>(page + section.start);
      };
      const uint16_t *keys = section(batch.open.keys), *values = section(batch.open.values);
      const int token = slot % kPage, value_dim = batch.padded_value_dim();
      for (int c = 0; c < batch.padded_key_dim(); ++c) prefetch(keys + c * kPage + token, 0);
      for (int c = 0; batch.latent && c < value_dim; ++c) prefetch(values + c * kPage + token, 0);
      if (!batch.latent) fetch(values + token * value_dim, value_dim);
    }
  }

  std::span<const Stage> stages_;
  std::span<const AnyBatch> batches_;
};
