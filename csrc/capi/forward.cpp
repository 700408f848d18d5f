#include <cmath>

#include "capi/call.h"
#include "capi/parts.h"

struct bigru_outputs {
  struct Output {
    std::vector<float> floats;
    std::vector<int64_t> integers;
    bigru_tensor tensor;
  };

  size_t count_a_row;
  std::vector<Output> outputs;
};

namespace bigru::capi {
namespace {

// The engine holds integers as floats, and guards keep those exact. A forged file has no such guards.
Index to_integer(float value) { return std::abs(value) < 0x1p63f ? static_cast<Index>(value) : 0; }

void copy_output(const Row& row, const View& view, const OutputSpec& spec, bigru_outputs::Output& output) {
  bigru_tensor& tensor = output.tensor = {nullptr, dtype_for(spec.dtype), 0, {}};
  for (int axis = 0; axis < view.rank; ++axis)
    if (axis != spec.batch_axis || view.sizes[axis] != 1) tensor.shape[tensor.rank++] = view.sizes[axis];
  const std::span<const float> values(row.at(view), view.count());
  if (tensor.dtype == BIGRU_FLOAT32) {
    output.floats.assign(values.begin(), values.end());
    tensor.data = output.floats.data();
  } else {
    std::ranges::transform(values, std::back_inserter(output.integers), to_integer);
    tensor.data = output.integers.data();
  }
}

std::unique_ptr<bigru_outputs> forward(const Model& model, Batch batch, Call& call) {
  static_assert(kMaxRank <= BIGRU_MAX_RANK);
  auto result = std::make_unique<bigru_outputs>();
  result->count_a_row = model.outputs().size();
  result->outputs.resize(batch.rows * result->count_a_row);
  auto output = result->outputs.begin();
  for_each_part(model, batch, kChunkRows, call, [&](Executor& executor, Part& part) {
    for (const Sequence& sequence : part.session.sequences()) {
      const auto& views = sequence.row.layout->exposed(executor.program.section(Phase::Start), Role::Outputs);
      for (const OutputSpec& spec : model.outputs())
        copy_output(sequence.row, views[spec.index], spec, *output++);
    }
  });
  return result;
}

}  // namespace
}  // namespace bigru::capi

using namespace bigru::capi;

bigru_status bigru_forward(const bigru_model* handle, const bigru_tensor* inputs, size_t rows,
                           const bigru_call_options* options, bigru_outputs** outputs) {
  return guarded([&] {
    const Model& model = *model_of(handle, BIGRU_FORWARD);
    bigru_outputs*& result = given(outputs, "outputs");
    Call call(options);
    result = forward(model, Inputs(model, inputs, rows, call.seed()).batch(), call).release();
  });
}

const bigru_tensor* bigru_outputs_get(const bigru_outputs* outputs, size_t row, size_t index) {
  if (!outputs || index >= outputs->count_a_row || row >= outputs->outputs.size() / outputs->count_a_row)
    return nullptr;
  return &outputs->outputs[row * outputs->count_a_row + index].tensor;
}

void bigru_outputs_free(bigru_outputs* outputs) { delete outputs; }
