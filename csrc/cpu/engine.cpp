#include "cpu/engine.h"

#include "cpu/float_mode.h"
#include "program/ops.h"

namespace bigru {

Index Workspace::bytes() const {
  Index bytes = product_rows.bytes();
  for (const Storage<float>& block : scratch) bytes += block.bytes();
  for (const Row& row : spare_rows) bytes += row.state.bytes() + (row.kept ? row.kept->bytes() : 0);
  for (const Storage<char>& block : patch_scratch) bytes += block.bytes();
  for (const Storage<float>& block : input_sums) bytes += block.bytes();
  for (const auto& other : of_threads) bytes += other ? other->bytes() : 0;
  return bytes;
}

void Workspace::trim() {
  constexpr Index kMostBytes = 64 << 20;
  if (bytes() <= kMostBytes) return;
  of_threads.clear();
  input_sums.clear();
  patch_scratch.clear();
  scratch.clear();
  spare_rows.clear();
  product_rows = ProductRows();
}

std::unique_ptr<Workspace> WorkspaceShelf::take() {
  std::unique_ptr<Workspace> workspace = take_if_any();
  return workspace ? std::move(workspace) : std::make_unique<Workspace>();
}

Engine::Engine(Program program, const Kernels& kernels, int threads, Format format)
    : program_(std::move(program)), kernels_(kernels), threads_(threads) {
  require(threads >= 1, "threads must be at least 1");
  program_.validate();
  const FloatMode mode;
  weights_.load(program_, kernels, format);
}

const Screen* Engine::screen(Phase phase) const {
  const Section& section = program_.section(phase);
  return section.screened < 0 ? nullptr : weights_[section.base + section.screened].screen;
}

Engine::Cost Engine::cost() const {
  Cost cost;
  cost.total_bytes = weights_.bytes();
  const Section& step = program_.section(Phase::Step);
  for (Index i = 0; i < std::ssize(step.instructions); ++i) {
    const Weights& used = weights_[step.base + i];
    cost.step_bytes += used.bytes;
    if (screen(Phase::Step)) cost.screened_bytes += used.screen ? used.screen->bytes() : used.bytes;
  }
  return cost;
}

}  // namespace bigru
