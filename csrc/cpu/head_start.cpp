#include "cpu/head_start.h"

#include "cpu/sharing.h"

namespace bigru {

void HeadStart::run_step(const Kernels& kernels, ThreadPool& pool, const RecurrentLayer& layer,
                         const ProductRow& row, bool backwards, const Storage<char>* scratch) {
  const Matrix& m = *layer.recurrent;
  was_foreseen_ =
      layer_.recurrent == &m && std::memcmp(hidden_.data(), row.hidden, m.depth * sizeof(float)) == 0;
  if (!was_foreseen_) {
    layer_ = {};  // in case memory runs out
    hidden_.reserve(m.depth);
    sums_.reserve(3 * m.panels * kernels.lanes);
    is_done_.reserve(m.panels);
    std::fill_n(is_done_.data(), m.panels, false);
    layer_ = layer;
  }
  const Index work = weight_count(m, kernels) + (layer.input ? weight_count(*layer.input, kernels) : 0);
  const Index blocks = ceil_div(m.width, kernels.lanes);
  const int slices = pool.slices(work, blocks);
  pool.run(slices, work, [=, this, step = kernels.step](int slice) {
    const auto [first, last] = share_of(slice, slices, blocks, layer);
    if (first < last)
      step(layer, {&row, 1, first, last, backwards, scratch[slice].data(), nullptr, 0, sums_.data(),
                   is_done_.data()});
  });
  std::copy_n(row.out, m.depth, hidden_.data());
  std::fill_n(is_done_.data(), m.panels, false);
  has_state_ = true;
}

// Each helper goes backwards through its own panels, since the step gives the first ones to the caller.
void HeadStart::multiply_until(const std::atomic<bool>& is_over, const Kernels& kernels, Index helper,
                               Index helpers, void* scratch) {
  const Index panels = layer_.recurrent->panels, first = panels * helper / helpers;
  const ProductRow row{nullptr, hidden_.data(), nullptr, nullptr};
  for (Index panel = panels * (helper + 1) / helpers - 1;
       panel >= first && !is_over.load(std::memory_order_relaxed); --panel) {
    float* sums = &sums_[3 * panel * kernels.lanes];
    kernels.multiply_state(layer_, {&row, 1, panel, panel + 1, false, scratch, sums});
    is_done_[panel] = true;
  }
}

// The blocks of units that make up one of equal shares of what is left to do.
Span HeadStart::share_of(int slice, int slices, Index blocks, const RecurrentLayer& layer) const {
  constexpr Index kGates = 16;  // in groups of weights
  const Index gates = gate_count(layer.cell), own = layer.recurrent->groups;
  const Index always = kGates + (layer.input ? layer.input->groups : 0);
  const auto cost = [&](Index block) { return always + (is_done_[block * gates / 3] ? 0 : own); };
  Index total = 0;
  for (Index block = 0; block < blocks; ++block) total += cost(block);
  Span share{0, 0};
  for (Index block = 0, before = 0; block < blocks; before += cost(block++)) {
    const Index middle = (before + cost(block) / 2) * slices;
    share.first += middle < slice * total;
    share.last += middle < (slice + 1) * total;
  }
  return share;
}

}  // namespace bigru
