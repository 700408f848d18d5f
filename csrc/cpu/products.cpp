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

// Runs kernel(patch) over all the outputs and all of the workspace's product rows.
template <class Kernel>
void multiply(Executor& executor, const Outputs& outputs, bool backwards, const Kernel& kernel) {
  ThreadPool& pool = executor.pool;
  const std::vector<ProductRow>& all = executor.workspace->product_rows;
  const Storage<char>* scratch = executor.workspace->patch_scratch.data();
  const Index parts = outputs.parts, total = std::ssize(all);
  const Index round = std::max<Index>(
      kMaxPatchRows, 3 * ThreadPool::kRound * pool.threads() / std::max<Index>(outputs.weights, 1));
  for (Index start = 0, count; start < total && parts; start += count) {
    count = ceil_div(total - start, ceil_div(total - start, round));
    const ProductRow* rows = all.data() + start;
    const Index work = work_of(count, outputs.weights);
    const int slices = pool.slices(work, std::max(parts, count));
    // Covers the rows [begin, end) with patches of whole tiles, which sweep the weights to and fro.
    const auto run = [=](const ProductRow* begin, const ProductRow* end, Index first, Index last, int slice) {
      Patch patch{begin, 0, first, last, backwards, scratch[slice].data()};
      for (; patch.rows < end; patch.rows += patch.count, patch.backwards = !patch.backwards) {
        const Index left = end - patch.rows;
        patch.count =
            left <= kMaxPatchRows ? left : round_up(ceil_div(left, ceil_div(left, kMaxPatchRows)), 8);
        kernel(patch);
      }
    };
    // Split by outputs, a core reads only its share of the weights, the same share on every step.
    const bool by_rows =
        count >= 2 * kMaxPatchRows * slices || (parts < 4 * slices && count >= 8 * slices) || parts < slices;
    const bool is_long = slices > 1 && work >= kLongProduct;
    if (by_rows && is_long && count >= 2 * kMaxPatchRows * slices) {
      constexpr Index kRows = kMaxPatchRows / 2;
      share_evenly(pool, slices, work, ceil_div(count, kRows), [&](int slice, Index begin, Index end) {
        run(rows + begin * kRows, rows + std::min(end * kRows, count), 0, parts, slice);
      });
    } else if (by_rows) {
      pool.run(slices, work, [=](int slice) {
        run(rows + count * slice / slices, rows + count * (slice + 1) / slices, 0, parts, slice);
      });
    } else if (is_long && count >= 16 && !outputs.rounds_inputs) {
      const Index grain = outputs.grain;
      share_evenly(pool, slices, work, ceil_div(parts, grain), [&](int slice, Index begin, Index end) {
        run(rows, rows + count, begin * grain, std::min(end * grain, parts), slice);
      });
    } else {
      // A lone row travels with the task, which saves its thread a wait for this core's cache.
      pool.run(slices, work, [=, only = *rows](int slice) {
        const ProductRow* begin = count == 1 ? &only : rows;
        run(begin, begin + count, parts * slice / slices, parts * (slice + 1) / slices, slice);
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
  const Index count = std::ssize(workspace.product_rows), width = screen.dense().width;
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

// Adds make_row(each operand's vector, table) for each vector of each live row, and calls flush() whenever
// enough have gathered. The instruction has at least kOperands operands.
template <int kOperands, class MakeRow, class Flush>
void gather_rows(Workspace& workspace, const Instruction& instruction, Index place,
                 std::span<Row* const> rows, MakeRow make_row, Flush flush) {
  constexpr std::size_t kMostRows = 1 << 12;
  std::vector<ProductRow>& gathered = workspace.product_rows;
  gathered.clear();
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved) continue;
    const GateTable table = gate_table(instruction, *resolved, *row);
    const std::vector<View>& views = resolved->views;
    if (!row->alive() || views[0].count() == 0) continue;
    // Locating a vector takes divisions, so it is done once for each run along the innermost leading axis.
    const int axis = views[0].rank - 2;
    const Index run = axis < 0 ? 1 : views[0].sizes[axis];
    for (Index first = 0; first < views[0].vectors; first += run) {
      float* operands[kOperands];
      Index strides[kOperands];
      for (int k = 0; k < kOperands; ++k) {
        operands[k] = row->at(views[k]) + views[k].vector(first);
        strides[k] = axis < 0 ? 0 : views[k].strides[axis];
      }
      for (Index i = 0; i < run; ++i) {
        gathered.push_back(make_row([&](int k) { return operands[k] + i * strides[k]; }, table));
        if (gathered.size() < kMostRows) continue;
        flush();
        gathered.clear();
      }
    }
  }
  flush();
}

}  // namespace

void Executor::run_product(const Instruction& instruction, Index place, Rows rows) {
  const Weights& weights = engine.weights()[place];
  const Matrix& main = *weights.main[0];
  if (instruction.op == Op::Linear || instruction.op == Op::TopLinear) {
    const bool is_top = instruction.op == Op::TopLinear;
    const Function activation = is_top ? Function::Copy : Function(instruction.argument);
    const Outputs outputs{main.panels, 1, weight_count(main, kernels), rounds_inputs(main.format)};
    const auto make_row = [](auto operand, const GateTable&) {
      return ProductRow{operand(1), nullptr, operand(2), operand(0)};
    };
    return gather_rows<3>(*workspace, instruction, place, rows, make_row, [&] {
      if (is_top && weights.screen && screen_best(*this, *weights.screen, instruction.argument)) return;
      multiply(*this, outputs, odd_step_, [linear = kernels.linear, &main, activation](const Patch& patch) {
        linear(main, activation, patch);
      });
    });
  }
  const Matrix* input = weights.inputs.empty() ? nullptr : weights.inputs[0];
  const RecurrentLayer layer{Cell(instruction.argument), &main, input, weights.bias};
  const Outputs outputs{ceil_div(main.width, kernels.lanes), layer.cell == Cell::Gru ? 1 : 3,
                        weight_count(main, kernels) + (layer.input ? weight_count(*layer.input, kernels) : 0),
                        rounds_inputs(main.format) || (layer.input && rounds_inputs(layer.input->format))};
  const auto kernel = [step = kernels.step, layer](const Patch& patch) { step(layer, patch); };
  const auto make_row = [&](auto operand, const GateTable& table) {
    float *state = operand(2), *out = operand(0);
    const float* x = operand(layer.input ? 3 : 2);
    return ProductRow{x, state, table.gates(operand(1)), out, state + main.depth, out + main.width};
  };
  const auto flush = [&] { multiply(*this, outputs, odd_step_, kernel); };
  if (layer.input) return gather_rows<4>(*workspace, instruction, place, rows, make_row, flush);
  gather_rows<3>(*workspace, instruction, place, rows, make_row, flush);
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
        workspace->product_rows.push_back(screened_row(*row));
    if (workspace->product_rows.empty()) continue;
    bound(*this, engine.screen(phase)->bounds(), planes, odd_step_);
  }
}

}  // namespace bigru
