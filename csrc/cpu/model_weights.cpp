#include "cpu/model_weights.h"

#include <numeric>

namespace bigru {

void ModelWeights::load(const Program& program, const Kernels& kernels, Format format) {
  kernels_ = &kernels;
  format_ = format == Format::Bfloat16Dot ? fastest_bfloat16_dot(kernels) : format;
  for (const Buffer& buffer : program.buffers)
    if (buffer.space == Space::Constant) in_buffers_.insert(buffer.size);
  for (const Section& section : program.sections) {
    for (Index i = 0; i < std::ssize(section.instructions); ++i) {
      const Instruction& instruction = section.instructions[i];
      instructions_.push_back(has_weights(instruction.op) ? plan(program, instruction, i == section.screened)
                                                          : Weights{});
    }
  }
  pack(program);
  find_replaced(program);
}

Weights ModelWeights::plan(const Program& program, const Instruction& instruction, bool screened) {
  const std::vector<Index>& constants = instruction.weights;
  const std::vector<Index>& shape = program.constants[constants[0]].shape;
  Weights weights;
  const auto matrices = [&](int which, Index parts, int gates, Format format) {
    return plan_matrices(program, {constants[which], parts, gates, format}, weights);
  };
  if (instruction.op == Op::Linear || instruction.op == Op::TopLinear) {
    screened |= instruction.op == Op::TopLinear && Screen::pays(instruction.argument, shape[0]);
    weights.screen = screened ? screen_of(program, constants[0]) : nullptr;
    weights.main = weights.screen ? std::vector{&weights.screen->dense()} : matrices(0, 1, 1, format_);
    if (weights.screen) weights.bytes = weights.screen->dense_bytes();
  } else if (instruction.op == Op::Convolution) {
    const Index groups = shape[0];
    weights.depthwise = groups > 1 && shape[1] == 1 && shape.back() == 1;
    weights.main = weights.depthwise ? matrices(0, 1, 1, Format::Float32) : matrices(0, groups, 1, format_);
  } else {
    const int gates = gate_count(Cell(instruction.argument));
    const Index directions = instruction.op == Op::RecurrentSequence ? shape[0] : 1;
    weights.main = matrices(0, directions, gates, format_);
    if (is_projected(instruction)) weights.projections = matrices(2, directions, 1, format_);
    if (has_input_product(instruction)) weights.inputs = matrices(2, 1, gates, format_);
    if (has_input_layer(instruction)) {
      weights.inputs = matrices(2 + is_projected(instruction), directions, gates, format_);
      weights.input_bias = program.constants[constants.back()].data;
    }
  }
  if (constants.size() > 1) weights.bias = program.constants[constants[1]].data;
  if (rounds_inputs(format_) || weights.screen || instruction.op == Op::Convolution ||
      instruction.op == Op::RecurrentSequence) {
    const Index depth = weights.main[0]->depth + (weights.inputs.empty() ? 0 : weights.inputs[0]->depth);
    const Index projected = weights.projections.empty() ? 0 : weights.projections[0]->depth;
    deepest_copied_ = std::max({deepest_copied_, depth, projected});
  }
  return weights;
}

std::vector<const Matrix*> ModelWeights::plan_matrices(const Program& program, Packing packing,
                                                       Weights& user) {
  const Constant& source = program.constants[packing.constant];
  // Only filters have more than three axes, and all but the first two of theirs are inputs.
  const auto inputs = source.shape.size() > 3 ? source.shape.begin() + 2 : source.shape.end() - 1;
  const Index rows =
      std::accumulate(source.shape.begin(), inputs, Index{1}, std::multiplies{}) / packing.parts;
  const Index depth = std::accumulate(inputs, source.shape.end(), Index{1}, std::multiplies{});
  // A layer that runs both over a prompt and as a step has two constants, which differ only in rank.
  const auto is_twin = [&](const auto& entry) {
    const auto& [other, parts] = entry;
    const Matrix& m = parts[0].matrix();
    return other.parts == packing.parts && other.gates == packing.gates && other.format == packing.format &&
           m.width * other.gates == rows && m.depth == depth && rows * depth > 0 &&
           std::memcmp(program.constants[other.constant].data, source.data,
                       packing.parts * rows * depth * sizeof(float)) == 0;
  };
  const Index constant = packing.constant;
  if (const auto twin = std::ranges::find_if(packed_, is_twin); twin != packed_.end()) packing = twin->first;
  if (packing.format == Format::Float32) exact_.emplace(constant, packing);
  std::vector<Packed>& parts = packed_[packing];
  for (Index part = std::ssize(parts); part < packing.parts; ++part) {
    const bool finite = all_finite(source.data + part * rows * depth, rows * depth);
    parts.emplace_back(*kernels_, Packed::Shape{rows / packing.gates, depth, packing.gates}, packing.format,
                       finite);
  }
  std::vector<const Matrix*> matrices;
  for (const Packed& part : parts) {
    matrices.push_back(&part.matrix());
    user.bytes += part.bytes();
  }
  return matrices;
}

const Screen* ModelWeights::screen_of(const Program& program, Index constant) {
  const auto [place, is_new] = screens_.try_emplace(constant);
  const auto& [data, shape] = program.constants[constant];
  if (is_new)
    place->second = Screen::of(*kernels_, data, shape[0], shape[1], format_, in_buffers_.contains(constant));
  return place->second.get();
}

void ModelWeights::pack(const Program& program) {
  constexpr Index kWordsInCacheLine = 16;
  const auto room_for = [](const Packed& part) { return round_up(part.word_count(), kWordsInCacheLine); };
  Index total = 0;
  for (const auto& [packing, parts] : packed_)
    for (const Packed& part : parts) total += room_for(part);
  words_.reserve(total, 0, kWorthHugePages);
  std::uint32_t* place = words_.data();
  for (auto& [packing, parts] : packed_) {
    const float* source = program.constants[packing.constant].data;
    for (Packed& part : parts) {
      const Matrix& m = part.matrix();
      part.fill(place, [&](Index row) { return source + row * m.depth; });
      place += room_for(part);
      source += packing.gates * m.width * m.depth;
    }
  }
}

void ModelWeights::find_replaced(const Program& program) {
  for (const auto& [constant, packing] : exact_) replaced_.insert(constant);
  for (const auto& [constant, screen] : screens_) {
    if (screen && !screen->has_copy()) replaced_.erase(constant);
    if (screen && screen->has_copy() && format_ == Format::Float32) replaced_.insert(constant);
  }
  for (Index constant : in_buffers_) replaced_.erase(constant);
  for (const Section& section : program.sections)
    for (const Instruction& instruction : section.instructions)
      if (instruction.weights.size() > 1) replaced_.erase(instruction.weights[1]);  // a bias
}

void ModelWeights::recover(Index constant, float* values) const {
  if (const auto found = exact_.find(constant); found != exact_.end()) {
    for (const Packed& part : packed_.at(found->second)) values += part.unpack(values);
    return;
  }
  const Screen& screen = *screens_.at(constant);
  std::memcpy(values, screen.dense().words, screen.dense_bytes());
}

Index ModelWeights::bytes() const {
  Index total = 0;
  for (const auto& [packing, parts] : packed_)
    for (const Packed& part : parts) total += part.bytes();
  for (const auto& [constant, screen] : screens_)
    if (screen) total += screen->bytes() + screen->dense_bytes();
  return total;
}

}  // namespace bigru
