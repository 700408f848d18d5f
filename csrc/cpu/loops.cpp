// The executor's loops. Rows take each turn together, so that a product in the body serves them all.
#include "cpu/executor.h"

namespace bigru {
namespace {

// Sets the row's position for this turn. False if the row has finished the loop.
bool begin_turn(Row& row, Index place, Index turn) {
  if (!row.alive()) return false;
  const std::vector<View>& views = row.layout->instructions[place].views;
  const View &position = views[0], &turns = views[1], &places = views[2];
  const bool stopped = turn > 0 && views.size() == 4 && *row.at(views[3]) != 0;
  if (stopped || turn >= places.width) return false;
  *row.at(position) = row.at(places)[turn * places.step];
  *row.at(turns) = static_cast<float>(turn + 1);
  return true;
}

}  // namespace

void Executor::run_loop(const Section& section, Index index, Rows rows) {
  const Index place = section.base + index, begin = index + 1;
  const Index end = begin + section.instructions[index].argument;
  std::vector<Row*>& running = workspace->looping[place];
  running.clear();
  double work = 0;  // of one turn
  for (Row* row : rows) {
    const Resolved* resolved = reach(*row, place);
    if (!resolved) continue;
    *row->at(resolved->views[1]) = 0;
    running.push_back(row);
    reserve_scratch(*row);
    for (Index i = begin; i < end; ++i) {
      const Resolved& part = row->layout->instructions[section.base + i];
      work += static_cast<double>(part.parts) * static_cast<double>(part.part_work) + 128;
    }
  }
  // Without a product, a thread takes its rows through many turns and waits for nobody.
  constexpr double kWorthSharing = 1 << 18;  // a turn of one row
  const bool independent =
      std::all_of(section.instructions.begin() + begin, section.instructions.begin() + end,
                  [](const Instruction& each) { return is_row_op(each.op); }) &&
      work < (std::ssize(running) < pool.threads() ? kWorthSharing : ThreadPool::kRound);
  for (Index turn = 0;;) {
    std::erase_if(running, [&](Row* row) { return !begin_turn(*row, place, turn); });
    if (running.empty()) return;
    if (!independent) {
      run(section, begin, end, ~0u, running);
      pool.spend(0);
      ++turn;
      continue;
    }
    const Index each = static_cast<Index>(work) + 128, count = std::ssize(running);
    Index longest = 0;
    for (const Row* row : running)
      longest = std::max(longest, row->layout->instructions[place].views[2].width);
    const Index turns = std::clamp<Index>(ThreadPool::kRound / each, 1, longest - turn);
    const int slices = pool.slices(each * turns, count);
    pool.run(slices, each * turns, [&](int slice) {
      for (Index r = slice; r < count; r += slices) {
        for (Index now = turn; now < turn + turns && begin_turn(*running[r], place, now); ++now)
          run_row(kernels, section, begin, end, ~0u, *running[r], workspace->patch_scratch[slice].data());
      }
    });
    turn += turns;
  }
}

}  // namespace bigru
