#include "capi/inputs.h"

#include <cmath>

namespace bigru::capi {
namespace {

constexpr std::size_t kMostRows = std::size_t{1} << 31;
constexpr Index kMostInputValues = Index{1} << 36;

std::string shape_in_words(std::span<const Index> shape) {
  std::string words;
  for (Index size : shape)
    words += (words.empty() ? "" : ", ") + (size < 0 ? "length" : std::to_string(size));
  return "[" + words + "]";
}

Index checked_rows(std::size_t rows) {
  require(rows < kMostRows, "there are too many rows");
  return static_cast<Index>(rows);
}

// The last input of a model that draws random numbers, as in `bigru_rt/_plan/ops/noise.py`.
std::vector<float> noise_keys(std::uint64_t seed, Index rows) {
  constexpr int kBits = 21;
  constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15;
  std::vector<float> keys;
  for (Index row = 0; row < rows; ++row) {
    const std::uint64_t key = seed + row * kStep;
    for (int piece = 0; piece < 3; ++piece) keys.push_back(key >> piece * kBits & ((1 << kBits) - 1));
    keys.push_back(0);
  }
  return keys;
}

}  // namespace

Inputs::Inputs(const Model& model, const bigru_tensor* tensors, std::size_t rows, std::uint64_t seed)
    : rows_(checked_rows(rows)),
      symbols_a_row_(model.engines()[0].program().input_symbols),
      symbols_(rows_ * symbols_a_row_),
      columns_(model.inputs().size()) {
  const std::size_t count = columns_.size();
  const std::span all = given(tensors, rows * count, "inputs");
  for (std::size_t i = 0; i < all.size(); ++i)
    add(model.inputs()[i % count], all[i], static_cast<Index>(i / count), columns_[i % count]);
  if (model.draws_noise()) columns_.push_back(noise_keys(seed, rows_));
}

void Inputs::add(const InputSpec& spec, const bigru_tensor& tensor, Index row, std::vector<float>& column) {
  const auto fail = [&](const std::string& problem) {
    refuse("row " + std::to_string(row) + " of " + spec.name + " " + problem);
  };
  const auto must_have_shape = [&] { return "must have shape " + shape_in_words(spec.shape); };
  const bool is_float = dtype_for(spec.dtype) == BIGRU_FLOAT32;
  if (tensor.dtype != dtype_for(spec.dtype)) fail(is_float ? "must be BIGRU_FLOAT32" : "must be BIGRU_INT64");
  if (tensor.rank != std::ssize(spec.shape))
    fail(must_have_shape() + ", without a batch axis, but has rank " + std::to_string(tensor.rank));
  const std::span<const Index> shape(tensor.shape, tensor.rank);
  Index count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const Index size = shape[axis], wanted = spec.shape[axis];
    if (size < 1) fail("is empty");
    if (size > kMostInputValues / count) fail("is too large");
    count *= size;
    if (wanted >= 0 && size != wanted) fail(must_have_shape() + ", not " + shape_in_words(shape));
    if (wanted >= 0) continue;
    Index& symbol = symbols_[row * symbols_a_row_ - 1 - wanted];
    if (symbol && symbol != size)
      fail("must be as long as the input before it, " + std::to_string(symbol) + ", not " +
           std::to_string(size));
    symbol = size;
  }
  if (!tensor.data) fail("has no data");
  if (is_float) {
    const std::span values(static_cast<const float*>(tensor.data), count);
    if (std::ranges::any_of(values, [](float x) { return std::isnan(x); })) fail("holds NaN");
    column.insert(column.end(), values.begin(), values.end());
  } else {
    const std::span values(static_cast<const Index*>(tensor.data), count);
    if (spec.dtype == "bool" && std::ranges::any_of(values, [](Index x) { return x != 0 && x != 1; }))
      fail("must hold only 0 and 1");
    column.insert(column.end(), values.begin(), values.end());
  }
}

Batch Inputs::batch() const { return {rows_, symbols_.data(), {columns_.begin(), columns_.end()}}; }

Index checked_token(Index id, Index vocabulary, const char* name) {
  if (id < 0 || id >= vocabulary)
    refuse(std::string(name) + ": token " + std::to_string(id) + " is outside the vocabulary");
  return id;
}

Ragged<Index> read_tokens(const bigru_tokens* lists, std::size_t count, const char* name, Index vocabulary) {
  Ragged<Index> tokens{{}, {0}};
  for (const bigru_tokens& list : given(lists, count, name)) {
    for (Index id : given(list.ids, list.length, name))
      tokens.data.push_back(checked_token(id, vocabulary, name));
    tokens.offsets.push_back(std::ssize(tokens.data));
  }
  return tokens;
}

void throw_fault(const Fault& fault, const std::string& where) {
  if (fault.cause == Cause::BadIndex)
    refuse(where + ": index " + in_words(fault.index) + " is outside [0, " + std::to_string(fault.size) +
           ")");
  if (fault.cause == Cause::Nan) refuse("the logits of " + where + " hold NaN");
  if (fault.cause == Cause::AllBanned)
    refuse("the logits of " + where + " are all -inf, so no token can be chosen");
  const char* reason = fault.cause == Cause::Guard ? fault.label : "sizes that the recording does not fit";
  throw Error(BIGRU_UNSUPPORTED, where + " needs the model's own code, because of " + reason);
}

void check_faults(Session& session, Index first, Index sequences_a_row) {
  const std::span<const Sequence> sequences = session.sequences();
  for (Index i = 0; i < std::ssize(sequences); ++i)
    if (!sequences[i].row.alive())
      throw_fault(sequences[i].row.fault, "row " + std::to_string((first + i) / sequences_a_row));
}

}  // namespace bigru::capi
