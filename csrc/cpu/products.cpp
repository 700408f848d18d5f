// The executor's operations with weights: all live rows' lines form one product, split over its outputs.
#include <atomic>

#include "cpu/executor.h"

namespace bigru {
namespace {

// A lone line waits for the weights; further ones reuse them, and cost about a third as much.
Index work_of(Index lines, Index weights) { return weights * (lines + 2) / 3; }

Index weight_count(const Matrix& m, const Kernels& kernels) {
  return m.panels * 3 * kernels.lanes * (m.depth + 1);
}

// A long product waits for its slowest core. So each thread takes most of its panels at once, and the rest
// one by one, first its own and then those that the others have not reached.
template <class Kernel>
void multiply_evenly(ThreadPool& pool, int slices, Index work, Patch whole, const Kernel& kernel) {
  std::atomic<Index> taken[kMaxThreads] = {};
  pool.run(slices, work, [&](int slice) {
    Patch patch = whole;
    for (int turn = 0; turn < slices; ++turn) {
      const int owner = (slice + turn) % slices;
      const Index first = whole.last_panel * owner / slices, last = whole.last_panel * (owner + 1) / slices;
      const Index tail = last - (last - first) / 3;
      const auto run = [&](Index from, Index to) {
        patch.first_panel = from;
        patch.last_panel = to;
        kernel(patch);
      };
      if (turn == 0) run(first, tail);
      for (Index panel; (panel = tail + taken[owner].fetch_add(1, std::memory_order_relaxed)) < last;)
        run(panel, panel + 1);
    }
  });
}

// Faults the row if one of its indices misses the table.
GateTable gate_table(const Instruction& instruction, const Resolved& resolved, Row& row) {
  if (instruction.op == Op::Linear || !instruction.argument) return {};
  const View &index = resolved.views[1], &table = resolved.views.back();
  for (Index i = 0; i < index.vectors && row.in_range(row.at(index)[index.vector(i)], table.vectors);) ++i;
  return {row.at(table), table.strides[0], table.vectors};
}

// One GRU layer over many sequences, the longest first.
struct Recurrence {
  const Kernels& kernels;
  const Weights& weights;
  std::span<const Sequence> sequences;

  // Takes every `skip`-th sequence from `first` through its step number t, for some of the units.
  void advance(Index way, Index t, Index first, Index skip, Index first_panel, Index last_panel,
               void* scratch) const {
    const Matrix& matrix = *weights.main[way];
    const Index width = matrix.width;
    ProductRow lines[kMaxPatchRows];
    Patch patch{lines, 0, first_panel, last_panel, t % 2 == 1, scratch};
    const auto flush = [&] {
      if (patch.count) kernels.gru(matrix, nullptr, weights.bias + way * 3 * width, patch);
      patch.count = 0;
    };
    for (Index i = first; i < std::ssize(sequences) && t < sequences[i].length; i += skip) {
      const Sequence& s = sequences[i];
      const Index now = way ? s.length - 1 - t : t, before = way ? now + 1 : now - 1;
      lines[patch.count++] = {nullptr, (t ? s.out + before * s.out_stride : s.initial) + way * width,
                              s.table.gates(s.gates + now * s.gates_stride) + way * 3 * width,
                              s.out + now * s.out_stride + way * width};
      if (patch.count == kMaxPatchRows) flush();
    }
    flush();
  }
};

}  // namespace

void* Executor::quantized(int slice) const { return workspace->quantized[slice].data(); }

// Runs kernel(patch) over all panels and all of the workspace's lines.
template <class Kernel>
void Executor::multiply(Index panels, Index weights, bool is_float, const Kernel& kernel) {
  constexpr Index kWorthSharing = 1 << 21;
  const Index total = std::ssize(workspace->product_rows);
  const bool backwards = odd_step_;
  const Index round =
      std::max<Index>(8, 3 * ThreadPool::kRound * pool.threads() / std::max<Index>(weights, 1));
  for (Index start = 0; start < total && panels; start += round) {
    const ProductRow* lines = workspace->product_rows.data() + start;
    const Index count = std::min(round, total - start), work = work_of(count, weights);
    const int slices = pool.slices(work, std::max(panels, count));
    // By panels, a core reads only its share of the weights, the same share on every step.
    const bool by_lines = count >= 2 * kMaxPatchRows * slices ||
                          (panels < 4 * slices && count >= 8 * slices) || panels < slices;
    // With int8, every call of the kernel would round the lines again.
    if (is_float && slices > 1 && !by_lines && count >= 16 && count <= kMaxPatchRows &&
        work >= kWorthSharing) {
      multiply_evenly(pool, slices, work, {lines, count, 0, panels, false, nullptr}, kernel);
      continue;
    }
    const Storage<char>* scratch = workspace->quantized.data();
    const ProductRow only = *lines;
    pool.run(slices, work, [=](int slice) {
      const auto share = [&](Index n, bool divided, int i) {
        return divided ? n * i / slices : i > slice ? n : 0;
      };
      Patch patch{nullptr,
                  0,
                  share(panels, !by_lines, slice),
                  share(panels, !by_lines, slice + 1),
                  backwards,
                  scratch[slice].data()};
      const Index last = share(count, by_lines, slice + 1);
      for (Index first = share(count, by_lines, slice); first < last; first += patch.count) {
        patch.rows = count == 1 ? &only : lines + first;
        patch.count = ceil_div(last - first, ceil_div(last - first, kMaxPatchRows));
        kernel(patch);
        patch.backwards = !patch.backwards;
      }
    });
  }
}

void Executor::run_product(const Instruction& instruction, Index place, Rows rows) {
  constexpr std::size_t kMostLines = 1 << 16;
  const Weights& weights = engine.weights(place);
  const Matrix& main = *weights.main[0];
  const bool linear = instruction.op == Op::Linear;
  std::vector<ProductRow>& lines = workspace->product_rows;
  const auto flush = [&] {
    const Index size =
        weight_count(main, kernels) + (weights.input ? weight_count(*weights.input, kernels) : 0);
    const bool is_float =
        main.format != Format::Int8 && !(weights.input && weights.input->format == Format::Int8);
    multiply(main.panels, size, is_float, [&table = kernels, &weights, &instruction](const Patch& patch) {
      if (instruction.op == Op::Linear)
        return table.linear(*weights.main[0], Function(instruction.argument), patch);
      table.gru(*weights.main[0], weights.input, weights.bias, patch);
    });
    lines.clear();
  };
  lines.clear();
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved) continue;
    const GateTable table = gate_table(instruction, *resolved, *row);
    for (Index i = 0; row->alive() && main.width && i < resolved->views[0].vectors; ++i) {
      const auto line = [&](int operand) {
        return row->at(resolved->views[operand]) + resolved->views[operand].vector(i);
      };
      lines.push_back(
          linear ? ProductRow{line(1), nullptr, line(2), line(0)}
                 : ProductRow{weights.input ? line(3) : nullptr, line(2), table.gates(line(1)), line(0)});
      if (lines.size() == kMostLines) flush();
    }
  }
  flush();
}

void Executor::run_sequences(const Instruction& instruction, Index place, Rows rows) {
  const Weights& weights = engine.weights(place);
  const Index ways = weights.main[1] ? 2 : 1, panels = weights.main[0]->panels;
  const Index size = weight_count(*weights.main[0], kernels);
  std::vector<Sequence>& sequences = workspace->sequences;
  sequences.clear();
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved) continue;
    const GateTable table = gate_table(instruction, *resolved, *row);
    if (!row->alive() || resolved->views[0].count() == 0) continue;
    const View &out = resolved->views[0], &gates = resolved->views[1], &initial = resolved->views[2];
    const int time = out.rank - 2;
    for (Index i = 0; i < initial.vectors; ++i) {
      sequences.push_back({row->at(gates) + gates.locate(i, time), row->at(initial) + initial.vector(i),
                           row->at(out) + out.locate(i, time), gates.strides[time], out.strides[time],
                           out.sizes[time], table});
    }
  }
  std::ranges::sort(sequences, std::greater{}, &Sequence::length);

  const Recurrence recurrence{kernels, weights, sequences};
  Index running = std::ssize(sequences);
  for (Index t = 0; running && t < sequences[0].length;) {
    while (sequences[running - 1].length <= t) --running;
    const Index work = ways * work_of(running, size);
    const int wanted = pool.slices(work, ways * std::max(panels, running));
    const Index groups = std::clamp<Index>(wanted / ways, 1, std::max<Index>(running / 16, 1));
    if (ways * groups < wanted / ways * ways) {
      // Too few sequences to go round: the threads share each step, by units.
      const int slices = static_cast<int>(std::min<Index>(wanted / ways, panels) * ways);
      pool.run(slices, work, [=, scratch = workspace->quantized.data()](int slice) {
        const Index part = slice / ways, parts = slices / ways;
        recurrence.advance(slice % ways, t, 0, 1, panels * part / parts, panels * (part + 1) / parts,
                           scratch[slice].data());
      });
      ++t;
      continue;
    }
    // Each thread has a direction and some sequences to itself, and runs many steps without waiting.
    const Index steps = std::clamp<Index>(ThreadPool::kRound / work, 1, sequences[0].length - t),
                jobs = ways * groups;
    const int slices = pool.slices(work * steps, jobs);
    pool.run(slices, work * steps, [&](int slice) {
      for (Index job = slice; job < jobs; job += slices)
        for (Index now = t; now < t + steps; ++now)
          recurrence.advance(job % ways, now, job / ways, groups, 0, panels, quantized(slice));
    });
    t += steps;
  }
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
    const Bounds& bounds = engine.screen(phase)->bounds();
    multiply(bounds.centred.panels, weight_count(bounds.centred, kernels) / 4, false,
             [&table = kernels, &bounds, planes](const Patch& patch) {
               table.upper_bounds(bounds, planes, patch);
             });
  }
}

}  // namespace bigru
