// Runs an engine's instructions over many rows, for the length of one call.
#pragma once

#include "cpu/engine.h"
#include "cpu/row_ops.h"
#include "cpu/thread_pool.h"

namespace bigru {

// Rows go through in chunks of at most this many, so that scratch memory does not follow the batch.
constexpr Index kChunkRows = 128;

// The inputs of the rows that have not started yet.
struct Batch {
  Index rows;
  const Index* symbols;                         // [rows, input_symbols]
  std::vector<std::span<const float>> columns;  // each input's elements, row after row

  // Takes off the next row, which has this layout, and calls use(view, values) for each of its inputs.
  template <class Use>
  void take_row(const Layout& layout, Index input_symbols, Use use) {
    const Resolved& inputs = layout.instructions[0];
    require(inputs.fits && inputs.views.size() == columns.size(), "the inputs do not fit the plan");
    for (std::size_t i = 0; i < columns.size(); ++i) {
      const Index count = inputs.views[i].count();
      require(count <= std::ssize(columns[i]), "an input holds fewer values than its rows need");
      use(inputs.views[i], columns[i].first(count));
      columns[i] = columns[i].subspan(count);
    }
    symbols += input_symbols;
    --rows;
  }
};

class Executor {
 public:
  Executor(const Engine& engine, Host& host) : Executor(engine, host, engine.threads(), engine.shelf) {}
  // For a caller that keeps a workspace of its own.
  Executor(const Engine& engine, Host& host, int threads, WorkspaceShelf& shelf);
  ~Executor();

  // Runs the start on the batches' next rows, and takes them off the batches.
  void prefill(std::span<Row* const> rows, std::span<Batch> batches);
  // About how long the start of a row with these input symbols takes, as ThreadPool counts work.
  double prefill_work(std::span<const Index> symbols);

  // Runs what these roles need, on each row's input. Read the results, then call Row::advance.
  void step(std::span<Row* const> rows, unsigned roles);

  Phase phase_of(const Row& row) const {
    return !row.fed && program.has(Phase::First) ? Phase::First : Phase::Step;
  }
  std::span<const float> result(const Row& row, Role role) const;

  // After a step for Role::Screen: bounds every live row's logits, in the place of screened_row(row).out.
  void bound_logits(std::span<Row* const> rows, int planes);
  ProductRow screened_row(const Row& row) const;

  // One sampler for each slice of the pool.
  std::span<Sampler> samplers();

  const Engine& engine;
  const Program& program;
  const Kernels& kernels;
  ThreadPool pool;
  std::unique_ptr<Workspace> workspace;

 private:
  using Rows = std::span<Row* const>;

  // In starts_apart.cpp. Starts the first rows if that way suits them, and returns how many.
  Index start_apart(Rows rows, Batch& batch);
  bool can_start_apart() const;

  void begin_row(Row& row, Batch& batch, Index position);
  const std::shared_ptr<const Layout>& layout_for(std::span<const Index> symbols);
  void adopt_layout(Row& row, std::span<const Index> symbols, Index position);
  float* scratch(Index position, Index floats, Index keep);

  void run(const Section& section, unsigned roles, Rows rows);
  void run(const Section& section, Index first, Index last, unsigned roles, Rows rows);
  void run_row_ops(const Section& section, Index begin, Index end, unsigned roles, Rows rows);
  void reserve_scratch(const Row& row);
  void share_parts(const Instruction& instruction, const Resolved& resolved, Row& row);
  void run_loop(const Section& section, Index index, Rows rows);  // in loops.cpp
  void bind(Row& row, const Resolved& resolved, Index position);
  void call_host(const Instruction& instruction, Index place, Rows rows);

  // In products.cpp, sequences.cpp and convolutions.cpp.
  void run_product(const Instruction& instruction, Index place, Rows rows);
  void run_sequences(const Instruction& instruction, Index place, Rows rows);
  void run_convolution(const Instruction& instruction, Index place, Rows rows);

  WorkspaceShelf& shelf_;
  bool& odd_step_ = workspace->odd_step;
};

}  // namespace bigru
