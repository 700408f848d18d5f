#include "cpu/engine.h"

#include "cpu/float_mode.h"
#include "program/ops.h"

namespace bigru {

void Workspace::trim() {
  constexpr Index kMostBytes = 64 << 20;
  Index bytes = static_cast<Index>(product_rows.capacity() * sizeof(ProductRow));
  for (const Storage<float>& block : scratch) bytes += block.bytes();
  for (const Row& row : rows) bytes += row.state.bytes() + (row.kept ? row.kept->bytes() : 0);
  if (bytes <= kMostBytes) return;
  scratch.clear();
  rows.clear();
  product_rows = std::vector<ProductRow>();
}

std::unique_ptr<Workspace> WorkspaceShelf::take() {
  std::unique_ptr<Workspace> workspace(spare_.exchange(nullptr));
  return workspace ? std::move(workspace) : std::make_unique<Workspace>();
}

Engine::Engine(Program program, const Kernels& kernels, int threads, Format format)
    : program_(std::move(program)), kernels_(kernels), threads_(threads), format_(format) {
  require(threads >= 1, "threads must be at least 1");
  program_.validate();
  const FloatMode mode;
  for (const Section& section : program_.sections)
    for (Index i = 0; i < std::ssize(section.instructions); ++i)
      weights_.push_back(load_weights(section.instructions[i], i == section.screened));
}

const Matrix* Engine::pack(Index constant, Index way, Packed::Kind kind, Weights& user) {
  const auto& [data, shape] = program_.constants[constant];
  const Index depth = shape.back(), rows = shape[shape.size() - 2];
  const Index width = kind == Packed::Kind::Gates ? rows / 3 : rows;
  const Packed& packed = packed_
                             .try_emplace({constant, way, kind}, kernels_, data + way * rows * depth, width,
                                          depth, kind, format_)
                             .first->second;
  if (packed.matrix().format == Format::Int8) deepest_int8_ = std::max(deepest_int8_, depth);
  user.step_bytes += packed.bytes();
  return &packed.matrix();
}

Weights Engine::load_weights(const Instruction& instruction, bool screened) {
  Weights loaded;
  if (!has_weights(instruction.op)) return loaded;
  const std::vector<Index>& constants = instruction.weights;
  const Constant& main = program_.constants[constants[0]];
  if (instruction.op == Op::Linear) {
    loaded.main[0] = pack(constants[0], 0, Packed::Kind::Linear, loaded);
    if (!screened) return loaded;
    if (!screens_.contains(constants[0]))
      screens_[constants[0]] = Screen::of(kernels_, main.data, main.shape[0], main.shape[1], format_);
    loaded.screen = screens_[constants[0]].get();
    if (loaded.screen) deepest_int8_ = std::max(deepest_int8_, main.shape[1]);
    return loaded;
  }
  for (Index way = 0; way < (instruction.op == Op::GruSequence ? main.shape[0] : 1); ++way)
    loaded.main[way] = pack(constants[0], way, Packed::Kind::Gates, loaded);
  loaded.bias = program_.constants[constants[1]].data;
  if (constants.size() == 3) loaded.input = pack(constants[2], 0, Packed::Kind::Gates, loaded);
  return loaded;
}

const Screen* Engine::screen(Phase phase) const {
  const Section& section = program_.section(phase);
  return section.screened < 0 ? nullptr : weights_[section.base + section.screened].screen;
}

Engine::Cost Engine::cost() const {
  Cost cost;
  for (const auto& [key, packed] : packed_) cost.total_bytes += packed.bytes();
  for (const auto& [key, screen] : screens_) cost.total_bytes += screen ? screen->bytes() : 0;
  const Section& step = program_.section(Phase::Step);
  for (Index i = 0; i < std::ssize(step.instructions); ++i) {
    const Weights& used = weights_[step.base + i];
    cost.step_bytes += used.step_bytes;
    if (screen(Phase::Step)) cost.screened_bytes += used.screen ? used.screen->bytes() : used.step_bytes;
  }
  return cost;
}

}  // namespace bigru
