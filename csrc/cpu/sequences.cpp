// A recurrent layer over whole sequences. Threads take directions and sequences for themselves where there
// are enough, and otherwise share each step by units.
#include <unistd.h>

#include "cpu/executor.h"
#include "cpu/sharing.h"

namespace bigru {
namespace {

// What it costs, in the pool's units of work, for threads to meet and exchange a step's state.
constexpr Index kMeeting = 16384;
// The same for one gate of one unit.
constexpr Index kGate = 8;

Index cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 1 << 20;
}

// One layer over many sequences, the longest first. A state is each direction's hidden vector, and for an
// LSTM then each direction's memory.
class Recurrence {
 public:
  Recurrence(const Kernels& kernels, const Weights& weights, Cell cell, Workspace& workspace)
      : kernels_(kernels),
        weights_(weights),
        cell_(cell),
        sequences_(workspace.sequences),
        scratch_(workspace.patch_scratch.data()),
        directions_(std::ssize(weights.main)),
        units_(weights.main[0]->width),
        hidden_(weights.main[0]->depth),
        blocks_(ceil_div(units_, kernels.lanes)) {
    if (!is_projected()) return;
    // A projection has no bias, so its addend is zeros.
    workspace.unprojected.reserve(hidden_ + std::ssize(sequences_) * directions_ * units_);
    zeros_ = workspace.unprojected.data();
    unprojected_ = std::fill_n(zeros_, hidden_, 0.0f);
  }

  void run(ThreadPool& pool) const {
    // Weights that outgrow one core's cache may fit when all the cores share them.
    const Index count = std::ssize(sequences_);
    if (directions_ == 2 && 2 * choose(pool, 1, count).time < choose(pool, 2, count).time) {
      run_directions(pool, 0, 1);
      run_directions(pool, 1, 1);
    } else {
      run_directions(pool, 0, directions_);
    }
  }

 private:
  // Each direction gets `groups` threads with sequences of their own, or `parts` threads with units of their
  // own. One of the two is 1.
  struct Division {
    Index groups, parts;
    Index time;  // of a step
  };
  // Every `skip`-th sequence from `first`, in one direction.
  struct Group {
    Index direction, first, skip;
  };

  bool is_projected() const { return !weights_.projections.empty(); }

  // The time of a step in which a thread has this many sequences, and one of `parts` shares of the weights.
  Index step_time(Index sequences, Index parts) const {
    Index weights = weight_count(*weights_.main[0], kernels_);
    if (is_projected()) weights += weight_count(*weights_.projections[0], kernels_);
    const Index bytes = weights_.bytes / directions_ / parts;
    const Index uncached = std::max<Index>(bytes - cache_bytes() * 3 / 4, 0);
    const Index arithmetic =
        (work_of(sequences, weights) + kGate * sequences * gate_count(cell_) * units_) / parts;
    // Beyond its own cache, a core gets about a byte in the time of one unit of work.
    const Index waiting = std::max<Index>(uncached - arithmetic / 2, 0);
    return arithmetic + waiting + (parts > 1 ? kMeeting * (1 + is_projected()) : 0);
  }

  Division choose(const ThreadPool& pool, Index directions, Index sequences) const {
    const Index threads = std::max<Index>(pool.threads() / directions, 1);
    const Index turns = ceil_div(directions, pool.threads());
    const Index groups = std::min(threads, sequences);
    Division best{groups, 1, turns * step_time(ceil_div(sequences, groups), 1)};
    for (Index parts = 2; parts <= std::min(threads, blocks_); ++parts)
      if (const Index time = step_time(sequences, parts); time < best.time) best = {1, parts, time};
    return best;
  }

  void run_directions(ThreadPool& pool, Index first, Index directions) const {
    Index running = std::ssize(sequences_);
    for (Index t = 0, end; t < sequences_[0].length; t = end) {
      while (sequences_[running - 1].length <= t) --running;
      const Division division = choose(pool, directions, running);
      // The choice stands until half of the sequences have ended.
      end = std::min(sequences_[running / 2].length, t + ceil_div(ThreadPool::kRound, division.time));
      if (division.parts > 1) {
        for (Index now = t; now < end; ++now) share_step(pool, first, directions, division, now);
        continue;
      }
      const Index jobs = directions * division.groups, work = division.time * (end - t) * jobs;
      const int slices = pool.slices(work, jobs);
      pool.run(slices, work, [&](int slice) {
        for (Index job = slice; job < jobs; job += slices)
          run_alone({first + job % directions, job / directions, division.groups}, t, end, slice);
      });
    }
  }

  void share_step(ThreadPool& pool, Index first, Index directions, const Division& division, Index t) const {
    const Index parts = division.parts;
    const auto share = [&](Index count, auto stage) {
      pool.run(static_cast<int>(parts * directions), division.time, [=, this](int slice) {
        const Index part = slice / directions;
        (this->*stage)({first + slice % directions, 0, 1}, t, count * part / parts,
                       count * (part + 1) / parts, slice);
      });
    };
    share(blocks_, &Recurrence::advance);
    if (is_projected()) share(weights_.projections[0]->panels, &Recurrence::project);
  }

  // Takes a group through the steps [t, end), without waiting for anybody.
  void run_alone(const Group& group, Index t, Index end, int slice) const {
    const auto is_running = [&](Index i) { return i < std::ssize(sequences_) && t < sequences_[i].length; };
    for (; t < end && is_running(is_projected() ? group.first : group.first + group.skip); ++t) {
      advance(group, t, 0, blocks_, slice);
      if (is_projected()) project(group, t, 0, weights_.projections[0]->panels, slice);
    }
    // What remains is one sequence, whose steps the kernel takes without returning.
    end = std::min(end, sequences_[group.first].length);
    ProductRow rows[kMaxPatchRows];
    for (Index count; t < end; t += count) {
      count = std::min(kMaxPatchRows, end - t);
      for (Index i = 0; i < count; ++i) rows[i] = step_row(group.first, group.direction, t + i);
      kernels_.steps(layer(group.direction), {rows, count, 0, blocks_, t % 2 == 1, scratch_[slice].data()});
    }
  }

  RecurrentLayer layer(Index direction) const {
    return {cell_, weights_.main[direction], nullptr, weights_.bias + direction * gate_count(cell_) * units_};
  }

  float* unprojected(Index sequence, Index direction) const {
    return unprojected_ + (sequence * directions_ + direction) * units_;
  }

  // The operands of a sequence's step number t. The second direction begins at the last position.
  ProductRow step_row(Index sequence, Index direction, Index t) const {
    const RecurrentSequence& s = sequences_[sequence];
    const Index position = direction ? s.length - 1 - t : t;
    float* next = s.out + position * s.out_stride;
    const float* state = t == 0 ? s.initial : direction ? next + s.out_stride : next - s.out_stride;
    const float* gates =
        s.table.gates(s.gates + position * s.gates_stride) + direction * gate_count(cell_) * units_;
    const Index hidden = direction * hidden_,
                memory = cell_ == Cell::Lstm ? directions_ * hidden_ + direction * units_ : 0;
    return {nullptr, state + hidden, gates, next + hidden, state + memory, next + memory};
  }

  // Calls kernel(patch) for the group's running sequences, whose operands are row(sequence).
  template <class MakeRow, class Kernel>
  void each_patch(const Group& group, Index t, Patch patch, MakeRow row, Kernel kernel) const {
    ProductRow rows[kMaxPatchRows];
    patch.rows = rows;
    for (Index i = group.first; i < std::ssize(sequences_) && t < sequences_[i].length; i += group.skip) {
      rows[patch.count++] = row(i);
      if (patch.count < kMaxPatchRows) continue;
      kernel(patch);
      patch.count = 0;
    }
    if (patch.count) kernel(patch);
  }

  void advance(const Group& group, Index t, Index first_block, Index last_block, int slice) const {
    const auto row = [&](Index i) {
      ProductRow operands = step_row(i, group.direction, t);
      if (is_projected()) operands.out = unprojected(i, group.direction);
      return operands;
    };
    each_patch(group, t, {nullptr, 0, first_block, last_block, t % 2 == 1, scratch_[slice].data()}, row,
               [&](const Patch& patch) { kernels_.step(layer(group.direction), patch); });
  }

  void project(const Group& group, Index t, Index first_panel, Index last_panel, int slice) const {
    const auto row = [&](Index i) {
      return ProductRow{unprojected(i, group.direction), nullptr, zeros_,
                        step_row(i, group.direction, t).out};
    };
    each_patch(group, t, {nullptr, 0, first_panel, last_panel, t % 2 == 1, scratch_[slice].data()}, row,
               [&](const Patch& patch) {
                 kernels_.linear(*weights_.projections[group.direction], Function::Copy, patch);
               });
  }

  const Kernels& kernels_;
  const Weights& weights_;
  Cell cell_;
  std::span<const RecurrentSequence> sequences_;
  const Storage<char>* scratch_;
  Index directions_, units_, hidden_, blocks_;
  float *zeros_ = nullptr, *unprojected_ = nullptr;
};

}  // namespace

void Executor::run_sequences(const Instruction& instruction, Index place, Rows rows) {
  std::vector<RecurrentSequence>& sequences = workspace->sequences;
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
  if (sequences.empty()) return;
  std::ranges::sort(sequences, std::greater{}, &RecurrentSequence::length);
  Recurrence(kernels, engine.weights()[place], Cell(instruction.argument), *workspace).run(pool);
}

}  // namespace bigru
