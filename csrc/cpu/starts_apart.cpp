// Many rows of a small model. Each thread takes some of them through the whole start, with an executor of its
// own, so that the threads meet once and no value moves between their caches.
#include <exception>

#include "cpu/executor.h"

namespace bigru {
namespace {

constexpr Index kFewestRowsEach = 8;
constexpr Index kMostWeightBytes = 1 << 20;  // since every core reads them all

}  // namespace

// Only the caller may ask the host, and nobody looks at the interrupt meanwhile, so the work must be known.
bool Executor::can_start_apart() const {
  const Section& start = program.section(Phase::Start);
  Index bytes = 0;
  for (Index i = 0; i < std::ssize(start.instructions); ++i) {
    if (start.instructions[i].op == Op::Host || start.instructions[i].op == Op::Loop) return false;
    bytes += engine.weights()[start.base + i].bytes;
  }
  return bytes <= kMostWeightBytes;
}

Index Executor::start_apart(Rows rows, Batch& batch) {
  const int threads = pool.threads();
  const Index most = std::min(std::ssize(rows), batch.rows), symbols = program.input_symbols;
  if (threads == 1 || most < kFewestRowsEach * threads || !can_start_apart()) return 0;

  std::vector<double> ends;  // of each row's work
  double total = 0, each = 0;
  for (const Index* own = batch.symbols; std::ssize(ends) < most; own += symbols) {
    if (ends.empty() || !std::equal(own, own + symbols, own - symbols))
      each = prefill_work({own, own + symbols});
    if (total + each > static_cast<double>(ThreadPool::kRound) * threads) break;
    ends.push_back(total += each);
  }
  const Index count = std::ssize(ends), work = static_cast<Index>(total);
  if (count < kFewestRowsEach * threads || pool.slices(work, threads) < threads) return 0;

  struct Share {
    Rows rows;
    Batch batch;
    std::exception_ptr error;
  };
  std::vector<Share> shares;
  for (Index row = 0, first = 0; std::ssize(shares) < threads; first = row) {
    Share& share = shares.emplace_back(Share{{}, batch, nullptr});
    const double end =
        std::ssize(shares) == threads ? total : total * static_cast<double>(shares.size()) / threads;
    for (; row < count && ends[row] <= end; ++row)
      batch.take_row(*layout_for({batch.symbols, batch.symbols + symbols}), symbols, [](auto&&...) {});
    share.rows = rows.subspan(first, row - first);
  }
  if (std::ssize(workspace->of_threads) < threads) workspace->of_threads.resize(threads);
  pool.run(threads, work, [&](int slice) {
    Share& share = shares[slice];
    try {
      Host none;
      WorkspaceShelf shelf;
      shelf.put(std::move(workspace->of_threads[slice]));
      Executor(engine, none, 1, shelf).prefill(share.rows, {&share.batch, 1});
      workspace->of_threads[slice] = shelf.take();
    } catch (...) {
      share.error = std::current_exception();
    }
  });
  for (const Share& share : shares)
    if (share.error) std::rethrow_exception(share.error);
  return count;
}

}  // namespace bigru
