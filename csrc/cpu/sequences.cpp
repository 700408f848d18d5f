// A recurrent layer over whole sequences. Threads take directions and sequences for themselves where there
// are enough, and otherwise share each step by units. The input's product is done a chunk of steps at a time,
// if possible by the thread that needs it, so that its sums never leave that core's cache.
#include <unistd.h>

#include "cpu/executor.h"
#include "cpu/sharing.h"

namespace bigru {
namespace {

// What it costs, in the pool's units of work, for threads to meet and exchange a step's state.
constexpr Index kMeeting = 32768;
// The same for one gate of one unit,
constexpr Index kGate = 8;
// and for one value that goes to another core.
constexpr Index kTransfer = 16;

// The steps of a chunk, times its sequences.
constexpr Index kChunkVectors = 2 * kMaxPatchRows;

Index cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 1 << 20;
}

// Of weights beyond a core's own cache, how many bytes delay it by a unit of work.
Index bytes_for_a_wait() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd")) return 4;  // its third level is at least half as fast as its second
#endif
  return 1;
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
        input_sums_(workspace.input_sums),
        gates_(gate_count(cell)),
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
  // Each direction has `groups` jobs with sequences of their own, or `parts` jobs with units of their own.
  // One of the two is 1.
  struct Division {
    Index groups, parts;
    bool is_helped;  // the threads without a job do the input's product
    Index time;      // of a step
  };
  // Part `part` of `parts` of the units, for every `skip`-th sequence from `first`, in one direction.
  struct Job {
    Index direction, first, skip, part, parts;
  };
  struct Jobs {
    Division division;
    Index first_direction, directions;
    Index most_sequences;  // of one job

    Index count() const { return directions * division.groups * division.parts; }
    Job operator[](Index i) const {
      return {first_direction + i % directions, i / directions % division.groups, division.groups,
              i / directions % division.parts, division.parts};
    }
  };
  // Some steps, in each of which the job's first `sequences` run.
  struct Chunk {
    Index begin, end, sequences;
    float* input_sums;  // [steps][sequences][the job's panels]
  };

  bool is_projected() const { return !weights_.projections.empty(); }
  bool has_input() const { return !weights_.inputs.empty(); }

  // The time of a step in which a thread has this many sequences, and one of `parts` shares of the weights.
  Index step_time(Index sequences, Index parts) const {
    Index weights = weight_count(*weights_.main[0], kernels_),
          bytes = byte_count(*weights_.main[0], kernels_);
    if (is_projected()) {
      weights += weight_count(*weights_.projections[0], kernels_);
      bytes += byte_count(*weights_.projections[0], kernels_);
    }
    Index uncached = std::max<Index>(bytes / parts - cache_bytes() * 3 / 4, 0);
    // A lone sequence reads one triangle and the diagonal, and has more arithmetic for each weight.
    if (sequences == 1 && parts == 1 && has_bands(*weights_.main[0], cell_)) {
      weights = weights * 3 / 4;
      uncached = uncached * 5 / 8;
    }
    // One sequence waits for the weights. From two on, arithmetic is the limit.
    const Index products = weights * std::max<Index>(2 * sequences + 1, 4) / 4;
    const Index arithmetic = (products + kGate * sequences * gates_ * units_) / parts;
    const Index waiting = std::max<Index>(uncached / bytes_for_a_wait() - arithmetic / 2, 0);
    const Index exchange = kMeeting * (1 + is_projected()) + kTransfer * sequences * units_ / parts;
    return arithmetic + waiting + (parts > 1 ? exchange : 0);
  }

  Index input_time(Index sequences) const {
    return has_input() ? sequences * weight_count(*weights_.inputs[0], kernels_) / 2 : 0;
  }

  Division choose(const ThreadPool& pool, Index directions, Index sequences) const {
    const Index threads = std::max<Index>(pool.threads() / directions, 1);
    const Index turns = ceil_div(directions, pool.threads());
    const Index busy = std::min(threads, sequences), each = ceil_div(sequences, busy);
    const Index steps = step_time(each, 1);
    Division best{busy * ceil_div(each, kMaxPatchRows), 1, false, turns * (steps + input_time(each))};
    if (busy < threads && has_input()) {
      const Index sent = input_time(1) + kTransfer * gates_ * units_;
      const Index time = std::max(steps + kTransfer * gates_ * units_ / 2, busy * (steps + sent) / threads);
      if (time < best.time) best = {busy, 1, true, time};
    }
    for (Index parts = 2; parts <= std::min(threads, blocks_); ++parts) {
      const Index time = step_time(sequences, parts) + input_time(sequences) / parts;
      if (time < best.time) best = {1, parts, false, time};
    }
    return best;
  }

  void run_directions(ThreadPool& pool, Index first_direction, Index directions) const {
    Index running = std::ssize(sequences_);
    for (Index t = 0, end; t < sequences_[0].length; t = end) {
      while (sequences_[running - 1].length <= t) --running;
      const Division division = choose(pool, directions, running);
      // The choice stands until half of the sequences have ended.
      end = std::min(sequences_[running / 2].length, t + ceil_div(ThreadPool::kRound, division.time));
      const Jobs jobs{division, first_direction, directions, ceil_div(running, division.groups)};
      if (division.parts > 1) {
        run_in_parts(pool, jobs, t, end);
      } else if (division.is_helped) {
        run_helped(pool, jobs, t, end);
      } else {
        run_apart(pool, jobs, t, end);
      }
    }
  }

  // No thread waits for another.
  void run_apart(ThreadPool& pool, const Jobs& jobs, Index begin, Index end) const {
    const Index work = jobs.division.time * (end - begin) * std::min<Index>(jobs.count(), pool.threads());
    const int slices = pool.slices(work, jobs.count());
    reserve_sums(slices, jobs);
    pool.run(slices, work, [=, this](int slice) {
      for (Index i = slice; i < jobs.count(); i += slices) {
        const Job job = jobs[i];
        for (Chunk chunk = chunk_at(job, begin, end, kChunkVectors, slice); chunk.sequences;
             chunk = chunk_at(job, chunk.end, end, kChunkVectors, slice)) {
          multiply_inputs(job, chunk, panels_of(job), slice);
          run_steps(job, chunk, slice);
        }
      }
    });
  }

  // While the jobs take one chunk's steps, any thread that is free multiplies the inputs of the next.
  // Each job has one sequence.
  void run_helped(ThreadPool& pool, const Jobs& jobs, Index begin, Index end) const {
    constexpr Index kSteps = kMaxPatchRows / 2, kPanels = 2;
    const Index count = jobs.count(), panels = panels_of(jobs[0]).last, pieces = ceil_div(panels, kPanels);
    reserve_sums(2 * count, jobs);
    for (Index t = begin - kSteps, turn = 0; t < end; t += kSteps, ++turn) {
      const auto chunk_of = [&](Index i, Index ahead) {
        return chunk_at(jobs[i], t + ahead * kSteps, end, kSteps, 2 * i + (turn + ahead) % 2);
      };
      alignas(128) std::atomic<Index> taken = 0;
      pool.run(pool.threads(), jobs.division.time * kSteps * count, [&](int slice) {
        if (slice < count && turn > 0) run_steps(jobs[slice], chunk_of(slice, 0), slice);
        for (Index i;
             t + kSteps < end && (i = taken.fetch_add(1, std::memory_order_relaxed)) < count * pieces;) {
          const Index first = i / count * kPanels;
          multiply_inputs(jobs[i % count], chunk_of(i % count, 1), {first, std::min(first + kPanels, panels)},
                          slice);
        }
      });
    }
  }

  // The threads meet after each step, and after each projection.
  void run_in_parts(ThreadPool& pool, const Jobs& jobs, Index begin, Index end) const {
    const int slices = static_cast<int>(jobs.count());
    const Index stages = 1 + is_projected();
    reserve_sums(slices, jobs);
    while (begin < end) {
      const Chunk common = chunk_at(jobs[0], begin, end, kChunkVectors, 0);
      const Index steps = common.end - begin;
      pool.run_in_lockstep(slices, steps * stages, jobs.division.time * steps,
                           [=, this](int slice, Index turn) {
                             const Job job = jobs[slice];
                             const Chunk chunk{common.begin, common.end, common.sequences, sums_in(slice)};
                             if (turn == 0) multiply_inputs(job, chunk, panels_of(job), slice);
                             if (turn % stages)
                               return project(job, chunk, chunk.begin + turn / stages, slice);
                             advance(job, chunk, chunk.begin + turn / stages, slice);
                           });
      begin = common.end;
    }
  }

  Span blocks_of(const Job& job) const {
    return {blocks_ * job.part / job.parts, blocks_ * (job.part + 1) / job.parts};
  }

  // The panels that hold those blocks' gates.
  Span panels_of(const Job& job) const {
    const Span blocks = blocks_of(job);
    return {blocks.first * gates_ / 3, ceil_div(blocks.last * gates_, 3)};
  }

  Index pitch_of(const Job& job) const {
    const Span panels = panels_of(job);
    return 3 * kernels_.lanes * (panels.last - panels.first);
  }

  void reserve_sums(Index buffers, const Jobs& jobs) const {
    if (!has_input()) return;
    if (std::ssize(input_sums_) < buffers) input_sums_.resize(buffers);
    Index pitch = 0;
    for (Index i = 0; i < jobs.count(); ++i) pitch = std::max(pitch, pitch_of(jobs[i]));
    const Index vectors = jobs.most_sequences * sequences_[0].length;
    for (Index i = 0; i < buffers; ++i)
      input_sums_[i].reserve(pitch * std::max(jobs.most_sequences, std::min(vectors, kChunkVectors)));
  }

  float* sums_in(Index buffer) const { return has_input() ? input_sums_[buffer].data() : nullptr; }

  // The job's steps from `begin` on, as far as none of its sequences ends. It has no sequences after `end`.
  Chunk chunk_at(const Job& job, Index begin, Index end, Index most_vectors, Index buffer) const {
    Index sequences = 0;
    for (Index i = job.first; begin < end && i < std::ssize(sequences_) && begin < sequences_[i].length;
         i += job.skip) {
      end = std::min(end, sequences_[i].length);
      ++sequences;
    }
    if (!sequences) return {};
    const Index steps = std::max<Index>(most_vectors / sequences, 1);
    return {begin, std::min(end, begin + steps), sequences, sums_in(buffer)};
  }

  // Calls kernel(patch) for the chunk's vectors [first, last), whose operands are make_row(sequence, step).
  template <class MakeRow, class Kernel>
  void each_patch(const Job& job, const Chunk& chunk, Span vectors, Span outputs, int slice, MakeRow make_row,
                  Kernel kernel) const {
    ProductRow rows[kMaxPatchRows];
    const Index pitch = pitch_of(job);
    Index t = chunk.begin + vectors.first / chunk.sequences, i = 0;
    for (Index first = vectors.first, count; first < vectors.last; first += count) {
      count = std::min(kMaxPatchRows, vectors.last - first);
      const Patch patch{rows,
                        count,
                        outputs.first,
                        outputs.last,
                        t % 2 == 1,
                        scratch_[slice].data(),
                        chunk.input_sums ? chunk.input_sums + first * pitch : nullptr,
                        pitch};
      for (Index r = 0; r < count; ++r) {
        rows[r] = make_row(job.first + i * job.skip, t);
        if (++i == chunk.sequences) i = 0, ++t;
      }
      kernel(patch);
    }
  }

  static Span all_vectors(const Chunk& chunk) { return {0, (chunk.end - chunk.begin) * chunk.sequences}; }

  static Span vectors_at(const Chunk& chunk, Index t) {
    return {(t - chunk.begin) * chunk.sequences, (t - chunk.begin + 1) * chunk.sequences};
  }

  void multiply_inputs(const Job& job, const Chunk& chunk, Span panels, int slice) const {
    if (!has_input() || !chunk.sequences) return;
    const auto make_row = [&](Index i, Index t) {
      return ProductRow{input_of(i, job.direction, t), nullptr, nullptr, nullptr};
    };
    const Index skipped = 3 * kernels_.lanes * (panels.first - panels_of(job).first);
    each_patch(job, chunk, all_vectors(chunk), panels, slice, make_row, [&](Patch patch) {
      patch.input_sums += skipped;
      patch.backwards = false;
      kernels_.multiply(*weights_.inputs[job.direction], patch);
    });
  }

  void run_steps(const Job& job, const Chunk& chunk, int slice) const {
    if (chunk.sequences == 1 && !is_projected()) {
      // The kernel takes these steps without returning.
      const auto make_row = [&](Index i, Index t) { return step_row(i, job.direction, t); };
      return each_patch(job, chunk, all_vectors(chunk), blocks_of(job), slice, make_row,
                        [&](const Patch& patch) { kernels_.steps(layer(job.direction), patch); });
    }
    for (Index t = chunk.begin; t < chunk.end; ++t) {
      advance(job, chunk, t, slice);
      if (is_projected()) project(job, chunk, t, slice);
    }
  }

  void advance(const Job& job, const Chunk& chunk, Index t, int slice) const {
    const auto make_row = [&](Index i, Index) {
      ProductRow operands = step_row(i, job.direction, t);
      if (is_projected()) operands.out = unprojected(i, job.direction);
      return operands;
    };
    each_patch(job, chunk, vectors_at(chunk, t), blocks_of(job), slice, make_row,
               [&](const Patch& patch) { kernels_.step(layer(job.direction), patch); });
  }

  void project(const Job& job, const Chunk& chunk, Index t, int slice) const {
    const Matrix& projection = *weights_.projections[job.direction];
    const auto make_row = [&](Index i, Index) {
      return ProductRow{unprojected(i, job.direction), nullptr, zeros_, step_row(i, job.direction, t).out};
    };
    const Span panels{projection.panels * job.part / job.parts,
                      projection.panels * (job.part + 1) / job.parts};
    each_patch(job, chunk, vectors_at(chunk, t), panels, slice, make_row,
               [&](const Patch& patch) { kernels_.linear(projection, Function::Copy, patch); });
  }

  RecurrentLayer layer(Index direction) const {
    return {cell_, weights_.main[direction], nullptr, weights_.bias + direction * gates_ * units_};
  }

  float* unprojected(Index sequence, Index direction) const {
    return unprojected_ + (sequence * directions_ + direction) * units_;
  }

  // The second direction begins at the last position.
  Index position_of(Index sequence, Index direction, Index t) const {
    return direction ? sequences_[sequence].length - 1 - t : t;
  }

  const float* input_of(Index sequence, Index direction, Index t) const {
    const RecurrentSequence& s = sequences_[sequence];
    return s.input + position_of(sequence, direction, t) * s.input_stride;
  }

  // The operands of a sequence's step number t.
  ProductRow step_row(Index sequence, Index direction, Index t) const {
    const RecurrentSequence& s = sequences_[sequence];
    float* next = s.out + position_of(sequence, direction, t) * s.out_stride;
    const float* state = t == 0 ? s.initial : direction ? next + s.out_stride : next - s.out_stride;
    const float* gates = has_input() ? weights_.input_bias : s.table.gates(input_of(sequence, direction, t));
    const Index hidden = direction * hidden_,
                memory = cell_ == Cell::Lstm ? directions_ * hidden_ + direction * units_ : 0;
    return {nullptr,       state + hidden, gates + direction * gates_ * units_,
            next + hidden, state + memory, next + memory};
  }

  const Kernels& kernels_;
  const Weights& weights_;
  Cell cell_;
  std::span<const RecurrentSequence> sequences_;
  const Storage<char>* scratch_;
  std::vector<Storage<float>>& input_sums_;
  Index gates_, directions_, units_, hidden_, blocks_;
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
    const View &out = resolved->views[0], &input = resolved->views[1], &initial = resolved->views[2];
    const int time = out.rank - 2;
    for (Index i = 0; i < initial.vectors; ++i) {
      sequences.push_back({row->at(input) + input.locate(i, time), row->at(initial) + initial.vector(i),
                           row->at(out) + out.locate(i, time), input.strides[time], out.strides[time],
                           out.sizes[time], table});
    }
  }
  if (sequences.empty()) return;
  std::ranges::sort(sequences, std::greater{}, &RecurrentSequence::length);
  Recurrence(kernels, engine.weights()[place], Cell(instruction.argument), *workspace).run(pool);
}

}  // namespace bigru
