#include "cpu/executor.h"

#include <cmath>
#include <utility>

namespace bigru {

Executor::Executor(const Engine& engine, Host& host, int threads, WorkspaceShelf& shelf)
    : engine(engine),
      program(engine.program()),
      kernels(engine.kernels()),
      pool(threads, host),
      workspace(shelf.take()),
      shelf_(shelf) {
  if (std::ssize(workspace->patch_scratch) < pool.threads()) workspace->patch_scratch.resize(pool.threads());
  for (Storage<char>& bytes : workspace->patch_scratch) bytes.reserve(engine.weights().patch_scratch_bytes());
}

Executor::~Executor() {
  workspace->trim();
  shelf_.put(std::move(workspace));
}

std::span<Sampler> Executor::samplers() {
  if (std::ssize(workspace->samplers) < pool.threads()) workspace->samplers.resize(pool.threads());
  for (Sampler& sampler : workspace->samplers) sampler.reserve(kernels, program.vocabulary);
  return workspace->samplers;
}

float* Executor::scratch(Index position, Index floats, Index keep) {
  // Large blocks all start on a page, and the rows of a tile would then fight over the same cache sets.
  const Index stagger = position % 16 * 48;
  if (std::ssize(workspace->scratch) <= position) workspace->scratch.resize(position + 1);
  workspace->scratch[position].reserve(stagger + floats, keep ? stagger + keep : 0);
  return workspace->scratch[position].data() + stagger;
}

const std::shared_ptr<const Layout>& Executor::layout_for(std::span<const Index> symbols) {
  constexpr std::size_t kMostLayouts = 256;
  auto& layouts = workspace->layouts;
  workspace->symbols.assign(symbols.begin(), symbols.end());
  auto known = layouts.find(workspace->symbols);
  if (known == layouts.end()) {
    if (layouts.size() >= kMostLayouts) layouts.clear();
    known = layouts.emplace(workspace->symbols, std::make_shared<const Layout>(program, symbols)).first;
  }
  return known->second;
}

double Executor::prefill_work(std::span<const Index> symbols) {
  const Layout& layout = *layout_for(symbols);
  double work = 0;
  for (Index i = 0; i < std::ssize(program.section(Phase::Start).instructions); ++i) {
    const Resolved& resolved = layout.instructions[i];
    // What waits for a size from a tensor is unknown, and is taken to read its weights at each position.
    const Index positions = symbols.empty() ? 1 : std::ranges::max(symbols);
    const Index vectors = resolved.fits && !resolved.views.empty() ? resolved.views[0].vectors : positions;
    work += static_cast<double>(vectors) * static_cast<double>(engine.weights()[i].bytes / 4);
    if (resolved.fits) work += static_cast<double>(resolved.parts) * static_cast<double>(resolved.part_work);
  }
  return work;
}

// Gives the row the layout for these symbols and the memory for it, keeping what the start has computed.
void Executor::adopt_layout(Row& row, std::span<const Index> symbols, Index position) {
  const std::shared_ptr<const Layout> before = std::exchange(row.layout, layout_for(symbols));
  const auto used = [&](Space space) {
    return before ? std::min(before->floats(space), row.layout->floats(space)) : 0;
  };
  row.kept->reserve(row.layout->floats(Space::Kept), used(Space::Kept));
  row.space(Space::Kept) = row.kept->data();
  row.space(Space::Start) = scratch(position, row.layout->floats(Space::Start), used(Space::Start));
  row.place_state();
}

void Executor::begin_row(Row& row, Batch& batch, Index position) {
  const std::span<const Index> symbols(batch.symbols, program.input_symbols);
  row.layout.reset();
  row.fault = {};
  row.fed = row.reported = false;
  if (row.kept.use_count() != 1) row.kept = std::make_shared<Storage<float>>();
  adopt_layout(row, symbols, position);
  batch.take_row(*row.layout, program.input_symbols, [&](const View& view, std::span<const float> values) {
    std::ranges::copy(values, row.at(view));
  });
}

void Executor::prefill(Rows rows, std::span<Batch> batches) {
  constexpr Index kChunkFloats = 8 << 20;
  std::vector<Row*>& chunk = workspace->chunk;
  for (auto row = rows.begin(); row != rows.end();) {
    if (const Index started = batches.size() == 1 ? start_apart({row, rows.end()}, batches.front()) : 0) {
      row += started;
      continue;
    }
    // Ragged rows would otherwise grow every block to the size of the longest.
    Index held = 0;
    for (const Storage<float>& block : workspace->scratch) held += block.capacity();
    if (held > 4 * kChunkFloats + 2 * (row == rows.begin() ? 0 : row[-1]->layout->floats(Space::Start)))
      workspace->scratch.clear();
    chunk.clear();
    for (Index floats = 0; row != rows.end() && std::ssize(chunk) < kChunkRows && floats < kChunkFloats;
         ++row) {
      while (!batches.empty() && batches.front().rows == 0) batches = batches.subspan(1);
      require(!batches.empty(), "the batch has too few rows");
      begin_row(**row, batches.front(), std::ssize(chunk));
      chunk.push_back(*row);
      floats += (*row)->layout->floats(Space::Start);
    }
    run(program.section(Phase::Start), ~0u, chunk);
  }
}

void Executor::step(Rows rows, unsigned roles) {
  require(program.has(Phase::Step), "this plan has no decoder");
  std::vector<Row*>& group = workspace->group;
  odd_step_ = !odd_step_;
  workspace->head_start.begin_step();
  for (Phase phase : {Phase::First, Phase::Step}) {
    group.clear();
    for (Index position = 0; position < std::ssize(rows); ++position) {
      Row& row = *rows[position];
      if (!row.alive() || phase_of(row) != phase) continue;
      row.space(Space::Step) = scratch(position, row.layout->floats(Space::Step), 0);
      group.push_back(&row);
    }
    if (!group.empty()) run(program.section(phase), roles | bit(Role::Feed), group);
  }
}

std::span<const float> Executor::result(const Row& row, Role role) const {
  const Section& section = program.section(phase_of(row));
  require(section.exposed[static_cast<int>(role)] >= 0, "the step does not give this value");
  const View& view = row.layout->exposed(section, role)[0];
  return {row.at(view), static_cast<std::size_t>(view.count())};
}

void Executor::run(const Section& section, unsigned roles, Rows rows) {
  run(section, 0, std::ssize(section.instructions), roles, rows);
}

void Executor::run(const Section& section, Index first, Index last, unsigned roles, Rows rows) {
  const std::vector<Instruction>& code = section.instructions;
  const auto skipped = [&](Index i) { return !(code[i].needed_for & roles); };
  for (Index i = first, end; i < last; i = end) {
    end = i + 1;
    if (skipped(i)) continue;
    const Index place = section.base + i;
    if (is_row_op(code[i].op)) {
      while (end < last && (skipped(end) || is_row_op(code[end].op))) ++end;
      run_row_ops(section, i, end, roles, rows);
    } else if (code[i].op == Op::Loop) {
      end += code[i].argument;
      run_loop(section, i, rows);
    } else if (code[i].op == Op::RecurrentSequence) {
      run_sequences(code[i], place, rows);
    } else if (code[i].op == Op::Convolution) {
      run_convolution(code[i], place, rows);
    } else if (has_weights(code[i].op)) {
      run_product(code[i], place, rows);
    } else if (code[i].op == Op::Host) {
      call_host(code[i], place, rows);
    } else {
      for (Index position = 0; position < std::ssize(rows); ++position) {
        const Resolved* resolved = reach(*rows[position], place);
        if (resolved && code[i].op == Op::Bind) bind(*rows[position], *resolved, position);
      }
    }
  }
}

void Executor::run_row_ops(const Section& section, Index begin, Index end, unsigned roles, Rows rows) {
  double estimate = 0;
  for (const Row* row : rows) {
    reserve_scratch(*row);
    for (Index i = begin; i < end && row->alive(); ++i) {
      const Resolved& resolved = row->layout->instructions[section.base + i];
      if (section.instructions[i].needed_for & roles)
        estimate += static_cast<double>(resolved.parts) * static_cast<double>(resolved.part_work);
    }
  }
  // With enough rows, or too little work to share, each thread takes some of them through the whole run.
  const Index count = std::ssize(rows);
  if (estimate <= ThreadPool::kRound && count >= pool.slices(static_cast<Index>(estimate), kMaxThreads)) {
    const Index work = static_cast<Index>(estimate);
    const int slices = pool.slices(work, count);
    pool.run(slices, work, [&](int slice) {
      for (Index r = count * slice / slices; r < count * (slice + 1) / slices; ++r)
        run_row(kernels, section, begin, end, roles, *rows[r], workspace->patch_scratch[slice].data());
    });
    return;
  }
  for (Row* row : rows) {
    for (Index i = begin; i < end; ++i) {
      const Instruction& instruction = section.instructions[i];
      const Resolved* resolved = instruction.needed_for & roles ? reach(*row, section.base + i) : nullptr;
      if (resolved) share_parts(instruction, *resolved, *row);
    }
  }
}

void Executor::reserve_scratch(const Row& row) {
  if (!row.alive() || !row.layout->scratch_bytes) return;
  for (Storage<char>& bytes : workspace->patch_scratch) bytes.reserve(row.layout->scratch_bytes);
}

void Executor::share_parts(const Instruction& instruction, const Resolved& resolved, Row& row) {
  const auto parts = [&](int slice, Index first, Index last) {
    run_parts(kernels, instruction, resolved, row, first, last, workspace->patch_scratch[slice].data());
  };
  if (!may_fault(instruction.op)) return pool.split(resolved.parts, resolved.part_work, parts);
  constexpr Index kStride = 256;
  for (Index first = 0; first < resolved.parts && row.alive(); first += kStride) {
    const Index count = std::min(kStride, resolved.parts - first);
    parts(0, first, first + count);
    pool.spend(count * resolved.part_work);
  }
}

void Executor::bind(Row& row, const Resolved& resolved, Index position) {
  const float value = *row.at(resolved.views[0]);
  if (!(value >= 1 && value <= kMaxExact && value == std::floor(value))) {
    row.fault = {Cause::Shape, "a size read from a tensor is not a whole number of at least 1"};
    return;
  }
  std::vector<Index> symbols = row.layout->symbols;
  symbols.push_back(static_cast<Index>(value));
  adopt_layout(row, symbols, position);
}

void Executor::call_host(const Instruction& instruction, Index place, Rows rows) {
  std::vector<Row*> reached;
  std::vector<Host::Call> calls;
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved) continue;
    reached.push_back(row);
    calls.push_back({{}, row->layout->symbols});
    for (const View& view : resolved->views) calls.back().tensors.push_back({row->at(view), view.shape()});
  }
  if (calls.empty()) return;
  pool.call_out([&] { pool.host().call(instruction.argument, calls); });
  for (std::size_t k = 0; k < calls.size(); ++k)
    if (!calls[k].is_done) reached[k]->fault = {Cause::Guard, instruction.label.c_str()};
}

}  // namespace bigru
