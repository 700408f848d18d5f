#include "session/stream.h"

#include <atomic>

namespace bigru {
namespace {

// After its frames, a step is given its number, and how many frames the signal has from step * hop on.
constexpr Index kClockFloats = 2;
constexpr float kEndUnknown = 1 << 22;

void check_timing(const StreamTiming& timing) {
  const auto is_small = [](Index n) { return n > -kMaxExact && n < kMaxExact; };
  const Index counts[] = {timing.input_width, timing.output_width, timing.hop,        timing.lead,
                          timing.rate,        timing.lag,          timing.steady_step};
  require(std::ranges::all_of(counts, [&](Index n) { return n >= 0 && is_small(n); }) &&
              timing.lead < timing.hop && timing.first_step <= 0 && is_small(timing.first_step) &&
              std::ssize(timing.final_lengths) == timing.hop &&
              std::ssize(timing.final_steps) == timing.hop &&
              std::ranges::all_of(timing.final_lengths, is_small) &&
              std::ranges::all_of(timing.final_steps, is_small),
          "the stream's timing is malformed");
}

void check_steps(const Program& program, const Layout& layout, const StreamTiming& timing) {
  const Section& start = program.section(Phase::Start);
  require(!layout.exposed(start, Role::Slots).empty() &&
              layout.floats(Space::Input) == timing.hop * timing.input_width + kClockFloats,
          "the stream's timing does not fit its program");
  for (Phase phase : {Phase::First, Phase::Step}) {
    const Index place = program.section(phase).exposed[Index(Role::Outputs)];
    require(place >= 0 && layout.instructions[place].fits &&
                layout.instructions[place].views[0].count() == timing.rate * timing.output_width,
            "the stream's timing does not fit its program");
  }
}

}  // namespace

Index StreamTiming::steps_in_all(Index fed) const {
  return fed ? std::max(steps_after(fed), fed / hop + final_steps[fed % hop]) : 0;
}

Index StreamTiming::given_in_all(Index fed) const {
  const Index length = std::min(fed / hop * rate + final_lengths[fed % hop], steps_in_all(fed) * rate - lag);
  return std::max(given_after(fed), length);
}

StreamModel::StreamModel(const Engine& engine, StreamTiming timing, Host& host)
    : engine_(engine), timing_(std::move(timing)) {
  check_timing(timing_);
  require(engine.program().symbols == 0, "the program is not a stream's");
  {
    Executor executor(engine, host);
    Row* const rows[] = {&start_};
    Batch no_inputs{1, nullptr, {}};
    executor.prefill(rows, {&no_inputs, 1});
  }
  require(start_.alive(), "the stream's program cannot start");
  check_steps(engine.program(), *start_.layout, timing_);
  state_floats_ = start_.state_floats();
  fresh_.assign(state_floats_, 0.0f);

  // The steps before the first frame work through the padding that the model puts before its signal.
  Stream stream(*this);
  std::fill_n(stream.state(0), Stream::kCopies * state_floats_, 0.0f);
  StreamFeeder feeder(*this, 1, 1, host);
  Executor executor(engine, host);
  const Chunk nothing{&stream, nullptr, 0, nullptr};
  feeder.progress_[0] = {.step = timing_.first_step, .end = 0, .given = 0, .length = 0, .copy = 0};
  require(!feeder.advance(executor, feeder.lanes_[0], {&nothing, 1}, 0, 1),
          "the model fails on its own padding");
  std::copy_n(stream.state(feeder.progress_[0].copy), state_floats_, fresh_.data());
}

const std::vector<View>& StreamModel::slots() const {
  return start_.layout->exposed(engine_.program().section(Phase::Start), Role::Slots);
}

Index StreamModel::saved_floats() const {
  Index total = waiting_floats();
  for (const View& slot : slots()) total += slot.count();
  return total;
}

Stream::Stream(const StreamModel& model)
    : model_(model), memory_(kCopies * model.state_floats_ + model.waiting_floats()) {
  reset();
}

Stream::Stream(const Stream& other) : Stream(other.model_) {
  std::copy_n(other.state(other.current_), model_.state_floats_, state(current_));
  std::copy_n(other.waiting(), model_.waiting_floats(), waiting());
  fed_ = other.fed_;
}

Index Stream::frames_out(Index frames, bool ends) const {
  const StreamTiming& timing = model_.timing_;
  const Index after = fed_ + frames;
  return (ends ? timing.given_in_all(after) : timing.given_after(after)) - timing.given_after(fed_);
}

std::span<const float> Stream::summary() const {
  const View& slot = model_.slots().back();
  return {state(current_) + slot.offset, static_cast<std::size_t>(slot.count())};
}

void Stream::reset() {
  std::ranges::copy(model_.fresh_, state(current_));
  std::fill_n(waiting(), model_.waiting_floats(), 0.0f);
  fed_ = 0;
}

void Stream::save(std::span<float> floats) const {
  require(std::ssize(floats) == model_.saved_floats(), "the stream's state has another size");
  float* to = floats.data();
  for (const View& slot : model_.slots()) to = std::copy_n(state(current_) + slot.offset, slot.count(), to);
  std::copy_n(waiting(), model_.waiting_floats(), to);
}

void Stream::restore(Index fed, std::span<const float> floats) {
  require(std::ssize(floats) == model_.saved_floats(), "the stream's state has another size");
  require(fed >= 0 && fed < (Index{1} << 62) / std::max<Index>(model_.timing_.rate, 1),
          "the stream has an impossible age");
  const float* from = floats.data();
  for (const View& slot : model_.slots()) {
    std::copy_n(from, slot.count(), state(current_) + slot.offset);
    from += slot.count();
  }
  std::copy_n(from, model_.waiting_floats(), waiting());
  fed_ = fed;
}

StreamFeeder::StreamFeeder(const StreamModel& model, int threads, Index streams, Host& host)
    : model_(model),
      timing_(model.timing_),
      threads_(threads),
      lanes_(1),
      progress_(std::max<Index>(streams, 1)) {
  Lane& lane = lanes_[0];
  reserve(lane, std::ssize(progress_));
  // One step of each kind gives the workspace its full size. They run without their guards too, since a
  // guard that fails on silence ends the step early.
  Executor executor(model.engine_, host, threads_, lane.shelf);
  constexpr unsigned kUnguarded = bit(Role::Outputs), kGuarded = kUnguarded | bit(Role::Slots);
  for (auto [is_steady, roles] :
       {std::pair{false, kUnguarded}, {true, kUnguarded}, {false, kGuarded}, {true, kGuarded}}) {
    lane.running.clear();
    for (Row& row : lane.rows) {
      row.place_state();
      std::ranges::copy(model.fresh_, row.space(Space::State));
      std::ranges::fill(row.input(), 0.0f);
      row.input().back() = kEndUnknown;
      row.fed = is_steady;
      row.fault = {};
      lane.running.push_back(&row);
    }
    executor.step(lane.running, roles);
  }
}

void StreamFeeder::reserve(Lane& lane, Index streams) const {
  const Index rows = std::min(streams, kChunkRows);
  lane.rows.reserve(rows);
  lane.running.reserve(rows);
  while (std::ssize(lane.rows) < rows) {
    Row row;
    row.copy(model_.start_);
    lane.rows.push_back(std::move(row));
  }
}

std::optional<RowFault> StreamFeeder::feed(std::span<const Chunk> chunks, Host& host) {
  const Index count = std::ssize(chunks);
  if (std::ssize(progress_) < count) progress_.resize(count);
  for (Index i = 0; i < count; ++i) {
    const Chunk& chunk = chunks[i];
    const Stream& stream = *chunk.stream;
    require(&stream.model_ == &model_ && chunk.frames >= 0, "a chunk is not for this model");
    if (!all_finite(chunk.input, chunk.frames * timing_.input_width)) return RowFault{i, {Cause::Nan}};
    const Index after = stream.fed_ + chunk.frames, given = timing_.given_after(stream.fed_);
    progress_[i] = {.step = timing_.steps_after(stream.fed_),
                    .end = chunk.ends ? timing_.steps_in_all(after) : timing_.steps_after(after),
                    .given = given,
                    .length = given + stream.frames_out(chunk.frames, chunk.ends),
                    .copy = stream.current_};
  }
  if (is_worth_lanes(chunks)) {
    if (auto fault = advance_in_lanes(chunks, host)) return fault;
  } else {
    Executor executor(model_.engine_, host, threads_, lanes_[0].shelf);
    for (Index first = 0; first < count; first += kChunkRows)
      if (auto fault = advance(executor, lanes_[0], chunks, first, std::min(kChunkRows, count - first)))
        return fault;
  }
  for (Index i = 0; i < count; ++i) commit(chunks[i], progress_[i]);
  return std::nullopt;
}

// Threads that each take whole streams never wait for one another. But a lane can neither be interrupted nor
// call the host, and it needs enough streams to pay for reading all the weights.
bool StreamFeeder::is_worth_lanes(std::span<const Chunk> chunks) const {
  constexpr Index kFewestStreams = 48, kMostWork = 4 * ThreadPool::kRound;
  if (threads_ == 1 || std::ssize(chunks) < kFewestStreams * threads_) return false;
  for (const Section& section : model_.engine_.program().sections)
    if (std::ranges::count(section.instructions, Op::Host, &Instruction::op)) return false;
  Index steps = 0;
  for (Index i = 0; i < std::ssize(chunks); ++i) steps += progress_[i].end - progress_[i].step;
  const Index step_work = model_.engine_.cost().step_bytes / 12 + model_.state_floats_ + 4096;
  return steps / threads_ < kMostWork / step_work;
}

std::optional<RowFault> StreamFeeder::advance_in_lanes(std::span<const Chunk> chunks, Host& host) {
  ThreadPool pool(threads_, host);
  while (std::ssize(lanes_) < pool.threads()) lanes_.emplace_back();
  const Index count = std::ssize(chunks), blocks = round_up(ceil_div(count, kMaxPatchRows), pool.threads());
  for (Lane& lane : lanes_) {
    lane.fault.reset();
    lane.error = nullptr;
  }
  std::atomic<Index> taken = 0;
  pool.run(pool.threads(), 0, [&](int slice) {
    Lane& lane = lanes_[slice];
    try {
      Host uninterrupted;
      Executor executor(model_.engine_, uninterrupted, 1, lane.shelf);
      for (Index block; !lane.fault && (block = taken++) < blocks;) {
        const Index first = count * block / blocks;
        lane.fault = advance(executor, lane, chunks, first, count * (block + 1) / blocks - first);
      }
    } catch (...) {
      lane.error = std::current_exception();
    }
  });
  for (const Lane& lane : lanes_) {
    if (lane.error) std::rethrow_exception(lane.error);
    if (lane.fault) return lane.fault;
  }
  return std::nullopt;
}

// Takes `count` of the call's streams, from number `first` on, through all their steps.
std::optional<RowFault> StreamFeeder::advance(Executor& executor, Lane& lane, std::span<const Chunk> chunks,
                                              Index first, Index count) {
  reserve(lane, count);
  chunks = chunks.subspan(first, count);
  for (;;) {
    // A stream's last step also computes its summary and checks its guards, so it runs apart from the others.
    const auto is_last = [](const Progress& each) { return each.end - each.step == 1 && each.step >= 0; };
    const std::span<Progress> progress(progress_.data() + first, chunks.size());
    const bool last = std::ranges::all_of(
        progress, [&](const Progress& each) { return each.step == each.end || is_last(each); });
    lane.running.clear();
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      if (progress[i].step == progress[i].end || is_last(progress[i]) != last) continue;
      load(chunks[i], progress[i], lane.rows[i]);
      lane.running.push_back(&lane.rows[i]);
    }
    if (lane.running.empty()) return std::nullopt;
    executor.step(lane.running, bit(Role::Outputs) | (last ? bit(Role::Slots) : 0));
    for (const Row* row : lane.running) {
      const Index i = row - lane.rows.data();
      if (!row->alive()) return RowFault{first + i, row->fault};
      store(chunks[i], progress[i], executor.result(*row, Role::Outputs).data());
      progress[i].copy = chunks[i].stream->copy_after(progress[i].copy);
      ++progress[i].step;
    }
    if (last) return std::nullopt;
  }
}

void StreamFeeder::load(const Chunk& chunk, const Progress& progress, Row& row) const {
  const Stream& stream = *chunk.stream;
  const Index hop = timing_.hop, width = timing_.input_width, step = progress.step;
  // The step's first frame, counted from the chunk's. Those before the chunk have waited in the stream.
  const Index begin = step * hop - timing_.lead - stream.fed_;
  const Index waited = step < 0 ? 0 : std::max<Index>(-begin, 0);
  const Index taken = step < 0 ? 0 : std::max<Index>(std::min(begin + hop, chunk.frames) - begin - waited, 0);
  float* to = std::copy_n(stream.waiting(), waited * width, row.space(Space::Input));
  if (taken) to = std::copy_n(chunk.input + (begin + waited) * width, taken * width, to);
  to = std::fill_n(to, (hop - waited - taken) * width, 0.0f);
  const bool is_ending = step >= 0 && waited + taken < hop;
  to[0] = static_cast<float>(step);
  to[1] = is_ending ? static_cast<float>(stream.fed_ + chunk.frames - step * hop) : kEndUnknown;

  row.fed = step >= timing_.steady_step && !is_ending;  // which chooses between the two kinds of step
  row.fault = {};
  row.space(Space::State) = stream.state(progress.copy);
  row.space(Space::Next) = stream.state(stream.copy_after(progress.copy));
}

void StreamFeeder::store(const Chunk& chunk, const Progress& progress, const float* result) const {
  const Index width = timing_.output_width, position = progress.step * timing_.rate - timing_.lag;
  const Index begin = std::max(position, progress.given);
  const Index end = std::min(position + timing_.rate, progress.length);
  if (begin < end)
    std::copy_n(result + (begin - position) * width, (end - begin) * width,
                chunk.output + (begin - progress.given) * width);
}

void StreamFeeder::commit(const Chunk& chunk, const Progress& progress) const {
  Stream& stream = *chunk.stream;
  stream.current_ = progress.copy;
  if (chunk.summary) std::ranges::copy(stream.summary(), chunk.summary);
  if (chunk.ends) return stream.reset();
  stream.fed_ += chunk.frames;
  if (timing_.hop == 1) return;
  const Index width = timing_.input_width, waiting = (stream.fed_ + timing_.lead) % timing_.hop;
  const Index added = std::min(waiting, chunk.frames);
  float* end = std::copy_n(chunk.input + (chunk.frames - added) * width, added * width,
                           stream.waiting() + (waiting - added) * width);
  std::fill(end, stream.waiting() + model_.waiting_floats(), 0.0f);
}

}  // namespace bigru
