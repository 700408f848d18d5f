// Linear layers and recurrent steps: the vectors of all live rows form one product, split over its outputs.
#include "cpu/executor.h"
#include "cpu/sharing.h"

namespace bigru {
namespace {

// What the threads can divide a product's outputs into.
struct Outputs {
  Index parts;         // panels, or blocks of units
  Index grain;         // this many parts are best kept together
  Index weights;       // how many there are, in all
  bool rounds_inputs;  // again in every call of the kernel
};

// Split by outputs, a core reads only its share of the weights, the same share on every step. Split by rows,
// it keeps its results for the next operation.
bool splits_by_rows(const Outputs& outputs, Index count, int slices) {
  constexpr Index kCachedWeights = 1 << 19;
  const Index each = count / slices;
  if (outputs.parts < 4 * slices) return each >= 8 || outputs.parts < slices;
  return each >= (outputs.weights <= kCachedWeights ? 16 : 2 * kMaxPatchRows);
}

// Runs kernel(patch) over all the outputs and all of the workspace's product rows.
template <class Kernel>
void multiply(Executor& executor, const Outputs& outputs, bool backwards, const Kernel& kernel) {
  ThreadPool& pool = executor.pool;
  const ProductRows& all = executor.workspace->product_rows;
  const Storage<char>* scratch = executor.workspace->patch_scratch.data();
  const Index parts = outputs.parts, total = all.count();
  if (total == 1 && parts) {
    // The row travels with the task, which saves its thread a wait for this core's cache.
    const int slices = pool.slices(outputs.weights, parts);
    return pool.run(slices, outputs.weights, [=, row = all[0]](int slice) {
      kernel(
          {&row, 1, parts * slice / slices, parts * (slice + 1) / slices, backwards, scratch[slice].data()});
    });
  }
  // Covers the rows [begin, end) with patches of whole tiles, which sweep the weights to and fro.
  const auto run = [=, &all](Index begin, Index end, Index first, Index last, int slice) {
    ProductRow rows[kMaxPatchRows];
    Patch patch{rows, 0, first, last, backwards, scratch[slice].data()};
    for (; begin < end; begin += patch.count, patch.backwards = !patch.backwards) {
      const Index left = end - begin;
      patch.count = left <= kMaxPatchRows ? left : round_up(ceil_div(left, ceil_div(left, kMaxPatchRows)), 8);
      all.list(begin, begin + patch.count, rows);
      kernel(patch);
    }
  };
  const Index round = std::max<Index>(
      kMaxPatchRows, 3 * ThreadPool::kRound * pool.threads() / std::max<Index>(outputs.weights, 1));
  for (Index start = 0, count; start < total && parts; start += count) {
    count = ceil_div(total - start, ceil_div(total - start, round));
    const Index work = work_of(count, outputs.weights);
    const int slices = pool.slices(work, std::max(parts, count));
    const bool by_rows = splits_by_rows(outputs, count, slices), is_long = slices > 1 && work >= kLongProduct;
    if (by_rows && is_long && count >= 2 * kMaxPatchRows * slices) {
      constexpr Index kRows = kMaxPatchRows / 2;
      share_evenly(pool, slices, work, ceil_div(count, kRows), [&](int slice, Index begin, Index end) {
        run(start + begin * kRows, start + std::min(end * kRows, count), 0, parts, slice);
      });
    } else if (by_rows) {
      pool.run(slices, work, [=](int slice) {
        run(start + count * slice / slices, start + count * (slice + 1) / slices, 0, parts, slice);
      });
    } else if (is_long && count >= 16 && !outputs.rounds_inputs) {
      const Index grain = outputs.grain;
      share_evenly(pool, slices, work, ceil_div(parts, grain), [&](int slice, Index begin, Index end) {
        run(start, start + count, begin * grain, std::min(end * grain, parts), slice);
      });
    } else {
      pool.run(slices, work, [=](int slice) {
        run(start, start + count, parts * slice / slices, parts * (slice + 1) / slices, slice);
      });
    }
  }
}

// Puts upper bounds in the place of the results of the workspace's product rows.
void bound(Executor& executor, const Bounds& bounds, int planes, bool backwards) {
  const Outputs outputs{bounds.centred.panels, 1, weight_count(bounds.centred, executor.kernels) / 4, true};
  multiply(executor, outputs, backwards,
           [kernel = executor.kernels.upper_bounds, &bounds, planes](const Patch& patch) {
             kernel(bounds, planes, patch);
           });
}

// Computes the k largest results of each of the workspace's product rows, unless screening has not paid
// lately.
bool screen_best(Executor& executor, const Screen& screen, Index k) {
  Workspace& workspace = *executor.workspace;
  const Index count = workspace.product_rows.count(), width = screen.dense().width;
  const int planes = count ? workspace.top_screening.next_planes() : 0;
  if (!planes) return false;
  bound(executor, screen.bounds(), planes, workspace.top_sweeps++ % 2);
  const std::span<Sampler> samplers = executor.samplers();
  for (Sampler& sampler : samplers) sampler.reserve(executor.kernels, width);
  std::atomic<Index> rescored = 0;
  executor.pool.split(count, Sampler::kWorkPerLogit * width, [&](int slice, Index begin, Index end) {
    for (Index i = begin; i < end; ++i)
      rescored += screen.settle_best(samplers[slice], workspace.product_rows[i], k);
  });
  workspace.top_screening.observe(static_cast<double>(rescored) / static_cast<double>(count * width));
  return true;
}

// Vectors that lie evenly spaced in each operand of an instruction.
struct VectorRun {
  const Row& row;
  const std::vector<View>& views;
  Index first, count;
  GateTable table;

  float* start(int operand) const { return row.at(views[operand]) + views[operand].vector(first); }
  Index stride(int operand) const { return count > 1 ? views[operand].strides[views[0].rank - 2] : 0; }
};

// Empties the workspace's product rows, and calls add(run) for the vectors of each live row.
template <class Add>
void gather_rows(Workspace& workspace, const Instruction& instruction, Index place,
                 std::span<Row* const> rows, Add add) {
  workspace.product_rows.clear();
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved) continue;
    const GateTable table = gate_table(instruction, *resolved, *row);
    const View& out = resolved->views[0];
    if (!row->alive() || out.count() == 0) continue;
    const Index count = out.rank < 2 ? 1 : out.sizes[out.rank - 2];
    for (Index first = 0; first < out.vectors; first += count)
      add(VectorRun{*row, resolved->views, first, count, table});
  }
}

}  // namespace

void Executor::run_product(const Instruction& instruction, Index place, Rows rows) {
  const Weights& weights = engine.weights()[place];
  const Matrix& main = *weights.main[0];
  if (instruction.op == Op::Linear || instruction.op == Op::TopLinear) {
    const bool is_top = instruction.op == Op::TopLinear;
    const Function activation = is_top ? Function::Copy : Function(instruction.argument);
    const Outputs outputs{main.panels, 1, weight_count(main, kernels), rounds_inputs(main.format)};
    gather_rows(*workspace, instruction, place, rows, [&](const VectorRun& run) {
      workspace->product_rows.add({run.start(1), nullptr, run.start(2), run.start(0)}, run.count,
                                  {run.stride(1), run.stride(2), run.stride(0)});
    });
    if (is_top && weights.screen && screen_best(*this, *weights.screen, instruction.argument)) return;
    return multiply(*this, outputs, odd_step_,
                    [linear = kernels.linear, &main, activation](const Patch& patch) {
                      linear(main, activation, patch);
                    });
  }
  const Matrix* input = weights.inputs.empty() ? nullptr : weights.inputs[0];
  const RecurrentLayer layer{Cell(instruction.argument), &main, input, weights.bias};
  const Outputs outputs{ceil_div(main.width, kernels.lanes), layer.cell == Cell::Gru ? 1 : 3,
                        weight_count(main, kernels) + (layer.input ? weight_count(*layer.input, kernels) : 0),
                        rounds_inputs(main.format) || (layer.input && rounds_inputs(layer.input->format))};
  gather_rows(*workspace, instruction, place, rows, [&](const VectorRun& run) {
    for (Index i = 0; i < run.count; ++i) {
      const auto operand = [&](int k) { return run.start(k) + i * run.stride(k); };
      float *state = operand(2), *out = operand(0);
      workspace->product_rows.add({input ? operand(3) : nullptr, state, run.table.gates(operand(1)), out,
                                   state + main.depth, out + main.width});
    }
  });
  HeadStart& head_start = workspace->head_start;
  if (workspace->product_rows.count() == 1 && !head_start.is_taken() &&
      HeadStart::pays(pool, program.vocabulary, weight_count(main, kernels))) {
    return head_start.run_step(kernels, pool, layer, workspace->product_rows[0], odd_step_,
                               workspace->patch_scratch.data());
  }
  multiply(*this, outputs, odd_step_,
           [step = kernels.step, layer](const Patch& patch) { step(layer, patch); });
}

ProductRow Executor::screened_row(const Row& row) const {
  const Section& section = program.section(phase_of(row));
  const std::vector<View>& views = row.layout->instructions[section.base + section.screened].views;
  return {row.at(views[1]), nullptr, row.at(views[2]), row.at(views[0])};
}

void Executor::bound_logits(Rows rows, int planes) {
  for (Phase phase : {Phase::First, Phase::Step}) {
    const Section& section = program.section(phase);
    workspace->product_rows.clear();
    for (Row* row : rows)
      if (phase_of(*row) == phase && reach(*row, section.base + section.screened))
        workspace->product_rows.add(screened_row(*row));
    if (workspace->product_rows.count() == 0) continue;
    bound(*this, engine.screen(phase)->bounds(), planes, odd_step_);
  }
}

}  // namespace bigru
