#include "recording.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <tuple>

namespace kvfold {
namespace {

// The fields of one instruction.
class Fields {
 public:
  Fields(nb::handle instruction, int64_t& capacity) : instruction_(instruction), capacity_(capacity) {}

  bool has(const char* name) const { return !instruction_.attr(name).is_none(); }
  nb::object operator[](const char* name) const { return instruction_.attr(name); }

  template <class T>
  T get(const char* name) const {
    T value{};
    require(!has(name) || nb::try_cast(instruction_.attr(name), value), name,
            " has the wrong type, or is out of range");
    return value;
  }

  template <class T = float>
  Buffer<T> rows(const char* name, std::initializer_list<int64_t> sizes) const {
    const char* dtype = std::is_same_v<T, float> ? "float32" : std::is_same_v<T, int32_t> ? "int32" : "bool";
    const Tensor tensor(instruction_.attr(name), name, dtype, sizes);
    capacity_ = std::min(capacity_, tensor.shape[0]);
    require(tensor.rank == 1 || (tensor.shape[1] > 0 && tensor.shape[tensor.rank - 1] > 0), name, " has an empty axis");
    return tensor.buffer<T>();
  }

  const float* vector(const char* name, int64_t size) const {
    return static_cast<float*>(Tensor(instruction_.attr(name), name, "float32", {size}).data);
  }
  const float* optional(const char* name, int64_t size) const { return has(name) ? vector(name, size) : nullptr; }
  // A constant of two axes, whose first is no capacity.
  Floats matrix(const char* name, int64_t rows, int64_t columns) const {
    return Tensor(instruction_.attr(name), name, "float32", {rows, columns}).buffer<float>();
  }

  // The enumerator that a string names. `names` are in the enumeration's order.
  template <class Enum>
  Enum choice(const char* name, std::initializer_list<std::string_view> names) const {
    const std::string value = get<std::string>(name);
    const auto found = std::ranges::find(names, value);
    require(found != names.end(), "unknown ", name, " ", value);
    return static_cast<Enum>(found - names.begin());
  }

  Function function() const {
    return choice<Function>("function", {"identity", "sigmoid", "silu", "gelu", "tanh", "gelu_erf"});
  }
  Place place() const { return {get<int64_t>("layer"), get<int64_t>("group")}; }

 private:
  nb::handle instruction_;
  int64_t& capacity_;
};

bool same_shape(const Weight& a, const Weight& b) {
  return a.rows == b.rows && a.columns == b.columns && a.stack == b.stack;
}

Embed read_embed(const Fields& f) {
  const Weight table = read_weight(f["table"]);
  return {table, f.rows<int32_t>("ids", {kAny}), f.rows("out", {kAny, table.columns})};
}

Norm read_norm(const Fields& f) {
  const Floats x = f.rows("x", {kAny, kAny, kAny});
  return {x, f.rows("out", {kAny, x.heads, x.dim}), f.vector("gain", x.dim), f.get<float>("eps"),
          f.optional("bias", x.dim)};
}

Elementwise read_elementwise(const Fields& f) {
  const Floats out = f.rows("out", {kAny, kAny, kAny});
  Elementwise op{.x = f.rows("x", {kAny, out.heads, kAny}), .out = out};
  require(op.x.dim == out.dim || op.x.dim == 1, "x has heads of ", op.x.dim, ", where out needs ", out.dim, " or 1");
  if (f.has("factor")) op.factor = f.rows("factor", {kAny, out.heads, out.dim});
  if (f.has("term")) op.term = f.rows("term", {kAny, out.heads, out.dim});
  op.function = f.function();
  op.x_scale = f.get<float>("x_scale"), op.scale = f.get<float>("scale");
  if ((op.bounded = f.has("bounds"))) std::tie(op.low, op.high) = f.get<std::pair<float, float>>("bounds");
  return op;
}

Linear read_linear(const Fields& f) {
  Linear op{.x = f.rows("x", {kAny, kAny}), .weight_count = 0};
  int64_t outputs = 0;
  for (nb::handle source : f["weights"]) {
    require(op.weight_count < Linear::kMaxWeights, "a linear takes at most ", Linear::kMaxWeights, " weights");
    const Weight& weight = op.weights[op.weight_count++] = read_weight(source);
    require(weight.columns == op.x.dim, "x has ", op.x.dim, " columns, but a weight has ", weight.columns);
    outputs += weight.rows;
  }
  op.mode = f.choice<Linear::Mode>("mode", {"store", "add", "gated"});
  op.activation.kind = f.choice<Activation::Kind>("activation", {"silu", "gelu"});
  op.function = f.function();
  const bool gated = op.mode == Linear::Mode::Gated;
  require(!gated || (op.weight_count == 2 && same_shape(op.weights[0], op.weights[1]) &&
                     op.weights[0].format == op.weights[1].format),
          "gated weights must be two of one shape and format");
  op.out = f.rows("out", {kAny, gated ? outputs / 2 : outputs});
  op.bias = f.optional("bias", outputs);
  op.norm_gain = f.optional("norm_gain", op.x.dim);
  op.norm_eps = f.get<float>("norm_eps");
  op.input_scale = f.optional("input_scale", op.x.dim);
  if (f.has("input_order")) {
    op.input_order = static_cast<int32_t*>(Tensor(f["input_order"], "input_order", "int32", {op.x.dim}).data);
    for (int32_t channel : std::span(op.input_order, op.x.dim)) {
      require(channel >= 0 && channel < op.x.dim, "input_order holds ", channel, ", but x has ", op.x.dim, " columns");
    }
  }
  return op;
}

HeadLinear read_head_linear(const Fields& f) {
  const Weight weight = read_weight(f["weight"]);
  return {f.rows("x", {kAny, weight.stack, weight.columns}), f.rows("out", {kAny, weight.stack, weight.rows}), weight};
}

Angles read_angles(const Fields& f) {
  const Floats cos = f.rows("cos", {kAny, kAny});
  Angles op{f.rows<int32_t>("positions", {kAny}), cos, f.rows("sin", {kAny, cos.dim}),
            f.vector("frequencies", cos.dim)};
  op.gain = f.get<float>("gain"), op.growth = f.get<float>("growth"), op.period = f.get<int64_t>("period");
  require(op.period > 0, "period must be positive, not ", op.period);
  return op;
}

ApplyRope read_rope(const Fields& f) {
  const Floats cos = f.rows("cos", {kAny, kAny});
  return {f.rows("x", {kAny, kAny, 2 * cos.dim}), cos, f.rows("sin", {kAny, cos.dim}), f.get<bool>("interleaved")};
}

Attend read_attend(const Fields& f) {
  Attend op{.place = f.place(), .queries = f.rows("queries", {kAny, kAny, kAny})};
  const int64_t heads = op.queries.heads;
  op.out = f.rows("out", {kAny, heads, kAny});
  if (f.has("latent_queries")) op.latent_queries = f.rows("latent_queries", {kAny, heads, kAny});
  if (f.has("ahead")) op.ahead = f.rows<int32_t>("ahead", {kAny});
  if (f.has("lse")) op.lse = f.rows("lse", {kAny, heads});
  if (has_dtype(f["mask"], "bool")) op.boolean_mask = f.rows<uint8_t>("mask", {kAny, heads, kAny});
  else if (f.has("mask")) op.additive_mask = f.rows("mask", {kAny, heads, kAny});
  op.scale = f.get<float>("scale"), op.softcap = f.get<float>("softcap"), op.causal = f.get<bool>("causal");
  op.window = std::min<int64_t>(f.get<int64_t>("window"), INT32_MAX);
  require(!f.has("window") || op.window > 0, "window must be positive, not ", op.window);
  require(!f.has("softcap") || op.softcap > 0, "softcap must be positive");
  op.slopes = f.optional("slopes", heads), op.sinks = f.optional("sinks", heads);
  return op;
}

SpanAttend read_span_attend(const Fields& f) {
  const Floats queries = f.rows("queries", {kAny, kAny, kAny});
  const auto alike = [&](const char* name) { return f.rows(name, {kAny, queries.heads, queries.dim}); };
  return {queries,
          alike("keys"),
          alike("values"),
          alike("out"),
          f.rows<int32_t>("spans", {kAny, 2}),
          f.get<float>("scale"),
          f.get<bool>("exact")};
}

Route read_route(const Fields& f) {
  Route op{.logits = f.rows("logits", {kAny, kAny}), .shares = f.rows("shares", {kAny, kAny})};
  const int64_t experts = op.logits.dim;
  op.chosen = f.rows<int32_t>("chosen", {kAny, op.shares.dim});
  op.bias = f.optional("bias", experts), op.expert_scales = f.optional("expert_scales", experts);
  const std::string scoring = f.get<std::string>("scoring");
  require(scoring == "softmax" || scoring == "sigmoid", "unknown scoring ", scoring);
  op.sigmoid = scoring == "sigmoid", op.normalize = f.get<bool>("normalize"), op.scale = f.get<float>("scale");
  op.groups = f.get<int64_t>("groups"), op.top_groups = f.get<int64_t>("top_groups"),
  op.group_experts = f.get<int64_t>("group_experts");
  require(experts <= Route::kMaxExperts, "logits has ", experts, " experts, over the limit of ", Route::kMaxExperts);
  require(op.groups > 0 && experts % op.groups == 0, experts, " experts do not divide into ", op.groups, " groups");
  require(op.top_groups > 0 && op.top_groups <= op.groups, "top_groups must be from 1 to ", op.groups);
  require(op.group_experts > 0 && op.group_experts <= experts / op.groups, "group_experts must be from 1 to ",
          experts / op.groups);
  require(op.chosen.dim <= experts / op.groups * op.top_groups, "chosen asks for more experts than are eligible");
  return op;
}

Experts read_experts(const Fields& f) {
  const Weight gate = read_weight(f["gate"]), up = read_weight(f["up"]), down = read_weight(f["down"]);
  require(same_shape(gate, up), "gate and up must have one shape");
  require(down.stack == gate.stack && down.rows == gate.columns && down.columns == gate.rows,
          "down must have gate's shape, transposed");
  Experts op{.shares = f.rows("shares", {kAny, kAny}), .gate = gate, .up = up, .down = down};
  op.x = f.rows("x", {kAny, gate.columns}), op.out = f.rows("out", {kAny, gate.columns});
  op.chosen = f.rows<int32_t>("chosen", {kAny, op.shares.dim});
  op.activation = {f.choice<Activation::Kind>("activation", {"silu", "gelu", "clamped"}), f.get<float>("limit")};
  require(op.activation.kind != Activation::Clamped || op.activation.limit > 0, "limit must be positive");
  if (f.has("gate_up_bias")) op.gate_up_bias = f.matrix("gate_up_bias", gate.stack, 2 * gate.rows);
  if (f.has("down_bias")) op.down_bias = f.matrix("down_bias", gate.stack, down.rows);
  return op;
}

Convolve read_convolve(const Fields& f) {
  const Floats x = f.rows("x", {kAny, kAny}), taps = f.matrix("taps", kAny, x.dim);
  require(taps.rows > 0, "taps has an empty axis");
  return {f.place(), x, taps, f.rows("out", {kAny, x.dim}), f.optional("bias", x.dim), f.get<bool>("silu")};
}

DeltaRule read_delta_rule(const Fields& f) {
  const Floats keys = f.rows("keys", {kAny, kAny, kAny}), values = f.rows("values", {kAny, kAny, kAny});
  const int64_t heads = values.heads;
  require(heads % keys.heads == 0, "values has ", heads, " heads, not a multiple of the ", keys.heads, " key heads");
  DeltaRule op{f.place(), f.rows("queries", {kAny, keys.heads, keys.dim}), keys, values};
  op.decays = f.rows("decays", {kAny, heads}), op.strengths = f.rows("strengths", {kAny, heads});
  op.log_rate = f.vector("log_rate", heads), op.decay_bias = f.vector("decay_bias", heads);
  op.out = f.rows("out", {kAny, heads, values.dim});
  return op;
}

}  // namespace

Recording::Recording(const nb::tuple& instructions) {
  const auto fuse = [&](RowInstruction instruction) {
    if (stages.empty() || !std::holds_alternative<RowPass>(stages.back())) stages.emplace_back(RowPass{});
    std::get<RowPass>(stages.back()).push_back(instruction);
  };
  const auto fuse_unless_wide = [&](const Elementwise& op) {
    if (op.out.dim > Elementwise::kSpan) stages.emplace_back(op);
    else fuse(op);
  };
  for (nb::handle instruction : instructions) {
    const Fields f(instruction, capacity);
    const std::string kind = nb::cast<std::string>(instruction.type().attr("__name__"));
    if (kind == "Embed") fuse(read_embed(f));
    else if (kind == "Norm") fuse(read_norm(f));
    else if (kind == "Elementwise") fuse_unless_wide(read_elementwise(f));
    else if (kind == "Angles") fuse(read_angles(f));
    else if (kind == "ApplyRope") fuse(read_rope(f));
    else if (kind == "Append")
      fuse(Append{f.place(), f.rows("keys", {kAny, kAny, kAny}), f.rows("values", {kAny, kAny, kAny})});
    else if (kind == "Route") fuse(read_route(f));
    else if (kind == "Linear") stages.emplace_back(read_linear(f));
    else if (kind == "HeadLinear") stages.emplace_back(read_head_linear(f));
    else if (kind == "Seal") stages.emplace_back(Seal{f.place()});
    else if (kind == "Attend") stages.emplace_back(read_attend(f));
    else if (kind == "SpanAttend") stages.emplace_back(read_span_attend(f));
    else if (kind == "Experts") stages.emplace_back(read_experts(f));
    else if (kind == "Convolve") stages.emplace_back(read_convolve(f));
    else if (kind == "DeltaRule") stages.emplace_back(read_delta_rule(f));
    else require(false, kind, " is not an instruction");
  }
}

}  // namespace kvfold
