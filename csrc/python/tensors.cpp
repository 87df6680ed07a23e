#include "tensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <bit>

namespace kvfold {
namespace {

int64_t integer(nb::handle owner, const char* name) { return nb::cast<int64_t>(owner.attr(name)); }

std::string text(nb::handle object) { return nb::str(object).c_str(); }

// Points `data` at a contiguous int32 array, and returns its first size.
int64_t read_indices(nb::handle batch, const char* name, std::initializer_list<int64_t> sizes, const int32_t*& data,
                     int64_t* last_size = nullptr) {
  nb::ndarray<const int32_t, nb::c_contig, nb::device::cpu> array;
  require(nb::try_cast(batch.attr(name), array, false) && array.ndim() == sizes.size(), name,
          " must be a contiguous int32 array with ", sizes.size(), " axes");
  for (size_t axis = 0; int64_t size : sizes) {
    const int64_t found = array.shape(axis++);
    require(size == kAny || size == found, name, " has size ", found, " where ", size, " is needed");
    if (last_size) *last_size = found;
  }
  data = array.data();
  return array.shape(0);
}

Slots read_slots(nb::handle pages, const char* name, Element key, Element value, Batch& batch) {
  const int key_dim = round_up(batch.key_dim, 16), value_dim = round_up(batch.value_dim, 16);
  Slots slots;
  slots.keys = {key, key_dim, kPage, 0};
  slots.values = {value, batch.latent ? value_dim : kPage, batch.latent ? kPage : value_dim, slots.keys.end()};
  const Tensor tensor(pages.attr(name), name, "uint8", {kAny, batch.layers, batch.kv_heads, slots.values.end()});
  slots.data = static_cast<uint8_t*>(tensor.data), slots.count = tensor.shape[0];
  slots.slot_stride = tensor.strides[0], slots.layer_stride = tensor.strides[1], slots.head_stride = tensor.strides[2];
  const int64_t addresses =
      reinterpret_cast<intptr_t>(slots.data) | slots.slot_stride | slots.layer_stride | slots.head_stride;
  require(slots.count == 0 || addresses % 2 == 0, name, " pages must lie at even addresses");
  batch.layers = tensor.shape[1], batch.kv_heads = tensor.shape[2];
  return slots;
}

Batch read_page_batch(nb::handle source) {
  const nb::object pages = source.attr("pages"), layout = pages.attr("layout"), format = layout.attr("format");
  const int64_t key_dim = integer(layout, "key_dim"), value_dim = integer(layout, "value_dim");
  require(std::min(key_dim, value_dim) > 0 && std::max(key_dim, value_dim) <= kMaxHeadDim,
          "head sizes must be from 1 to ", kMaxHeadDim, ", not ", key_dim, " and ", value_dim);
  Batch batch{.layers = kAny, .kv_heads = kAny, .key_dim = int(key_dim), .value_dim = int(value_dim)};
  batch.latent = nb::cast<bool>(layout.attr("latent"));
  const int64_t block = integer(layout, "hadamard_block");
  require(block == 1 || (block >= 16 && std::has_single_bit(uint64_t(block)) && round_up(value_dim, 16) % block == 0),
          "values cannot be rotated in blocks of ", block);
  batch.hadamard_block = int(block);

  batch.span = integer(format, "span");
  require(batch.span > 0, "a span cannot have ", batch.span, " pages");

  const nb::object sections = layout.attr("packed_sections");
  const Element key = read_element(sections[0].attr("element")), value = read_element(sections[1].attr("element"));
  require(key != Element::Int2 && !(batch.latent && value == Element::Int2), "keys cannot have two bits");
  require(key >= Element::F16 && value >= Element::F16 && is_scaled(key) == is_scaled(value), "unknown page format");
  batch.open = read_slots(pages, "open", Element::F16, Element::F16, batch);
  batch.packed = read_slots(pages, "packed", key, value, batch);
  require(batch.kv_heads > 0, "the pages have no heads");

  batch.sequences = read_indices(source, "lengths", {kAny}, batch.lengths);
  read_indices(source, "starts", {batch.sequences + 1}, batch.starts);
  read_indices(source, "open_table", {batch.sequences, kAny}, batch.open_table, &batch.width);
  read_indices(source, "packed_table", {batch.sequences, batch.width}, batch.packed_table);
  batch.slot_count = read_indices(source, "slots", {kAny}, batch.slots);
  batch.seal_count = read_indices(source, "seals", {kAny, 2}, batch.seals);
  return batch;
}

StateBatch read_state_batch(nb::handle source) {
  const nb::object states = source.attr("states");
  StateBatch batch{.live = Tensor(states.attr("live"), "live", "float32", {kAny, kAny, kAny}).buffer<float>()};
  batch.snapshots =
      Tensor(states.attr("snapshots"), "snapshots", "float32", {kAny, batch.live.heads, kAny}).buffer<float>();
  batch.sequences = read_indices(source, "slots", {kAny}, batch.slots);
  read_indices(source, "starts", {batch.sequences + 1}, batch.starts);
  read_indices(source, "replays", {batch.sequences}, batch.replays);
  read_indices(source, "commits", {batch.sequences}, batch.commits);
  const int32_t* saves;
  const size_t count = read_indices(source, "saves", {kAny, 3}, saves);
  batch.saves = {reinterpret_cast<const Save*>(saves), count};
  return batch;
}

}  // namespace

bool has_dtype(nb::handle tensor, const char* dtype) {
  static const nb::handle torch = nb::module_::import_("torch").release();
  return nb::getattr(tensor, "dtype", nb::none()).is(torch.attr(dtype));
}

Tensor::Tensor(nb::handle tensor, const char* name, const char* dtype, std::initializer_list<int64_t> sizes)
    : rank(sizes.size()) {
  require(has_dtype(tensor, dtype) && nb::cast<bool>(tensor.attr("is_cpu")), name, " must be a ", dtype,
          " tensor on the CPU");
  const nb::object found_shape = tensor.attr("shape"), found_strides = tensor.attr("stride")();
  require(nb::len(found_shape) == rank, name, " must have ", rank, " axes, not ", nb::len(found_shape));
  bool empty = false;
  for (size_t axis = 0; int64_t size : sizes) {
    shape[axis] = nb::cast<int64_t>(found_shape[axis]), strides[axis] = nb::cast<int64_t>(found_strides[axis]);
    if (size != kAny && size != shape[axis]) {
      require(false, name, " has shape ", text(nb::tuple(found_shape)), ", but axis ", axis, " must be ", size);
    }
    empty |= shape[axis++] == 0;
  }
  require(empty || shape[rank - 1] == 1 || strides[rank - 1] == 1, name, "'s last axis must be contiguous");
  data = reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
  require(empty || data, name, " has no storage");
}

Element read_element(nb::handle element) {
  const int value = nb::cast<int>(nb::int_(element));
  require(value >= 0 && value <= static_cast<int>(Element::Int2), "unknown element ", value);
  return static_cast<Element>(value);
}

WeightFormat read_format(nb::handle source) {
  const auto count = [&](const char* name) {
    int value = 0;
    require(source.attr(name).is_none() || nb::try_cast(source.attr(name), value), "a format's ", name,
            " must be an int");
    return value;
  };
  WeightFormat format{.bits = count("bits"),
                      .group = count("group"),
                      .block = count("block"),
                      .scales = read_element(source.attr("scales"))};
  if (!source.attr("floats").is_none()) format.floats = read_element(source.attr("floats"));
  if (!source.attr("offset").is_none()) {
    const std::string offset = text(source.attr("offset"));
    require(offset == "float" || offset == "code", "unknown offset ", offset);
    format.offset = offset == "float" ? WeightFormat::Offset::Float : WeightFormat::Offset::Code;
  }
  if (!source.attr("table").is_none()) {
    require(nb::try_cast(source.attr("table"), format.table.emplace()), "a table is 16 int8 levels");
  }
  check_format(format);
  return format;
}

Weight read_weight(nb::handle source) {
  const int64_t rows = integer(source, "rows"), columns = integer(source, "columns");
  require(rows > 0 && columns > 0 && rows < 1 << 28 && columns < 1 << 28, "a weight cannot have ", rows, " rows and ",
          columns, " columns");
  Weight weight(read_format(source.attr("format")), rows, columns);
  const Tensor data(source.attr("data"), "a weight's data", "uint8", {kAny, weight.matrix_bytes()});
  weight.stack = data.shape[0], weight.data = static_cast<uint8_t*>(data.data);
  require(weight.stack == 1 || (weight.stack > 1 && data.strides[0] == data.shape[1]),
          "a weight's data must be contiguous");
  return weight;
}

AnyBatch read_batch(nb::handle source) {
  if (nb::hasattr(source, "pages")) return read_page_batch(source);
  require(nb::hasattr(source, "states"), "a batch must be a Batch or a StateBatch, not ", text(source.type()));
  return read_state_batch(source);
}

}  // namespace kvfold
