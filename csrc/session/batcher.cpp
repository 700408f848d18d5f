#include "session/batcher.h"

#include <utility>

namespace bigru {
namespace {

// Then the thread pool is given back and taken again, in case another caller had it.
constexpr int kStepsALease = 64;

// More work than this would be felt between two tokens: a few milliseconds, or the weights of many steps.
double long_work_of(const Engine& engine) {
  return std::max(0x1p27, 64.0 * static_cast<double>(engine.cost().step_bytes / 4));
}

double prefill_work(Executor& executor, const Batch& batch) {
  const std::size_t count = executor.program.input_symbols;
  double work = 0;
  for (Index row = 0; row < batch.rows; ++row)
    work += executor.prefill_work({batch.symbols + row * count, count});
  return work;
}

// Gives up on the work once the flag is set.
class CancellingHost final : public Host {
 public:
  CancellingHost(Host& host, const std::atomic<bool>& cancelled) : host_(host), cancelled_(cancelled) {}
  void check_interrupt() override { require(!cancelled_, "cancelled"); }
  void call(Index function, std::span<Call> rows) override { return host_.call(function, rows); }

 private:
  Host& host_;
  const std::atomic<bool>& cancelled_;
};

bool has_fault(const Job& job) {
  const auto has_failed = [](const BeamSearch& search) { return search.fault.cause != Cause::None; };
  const auto is_dead = [](const Sequence& sequence) { return !sequence.row.alive(); };
  return std::ranges::any_of(job.sequences, is_dead) || std::ranges::any_of(job.searches, has_failed);
}

bool is_decoding(Job& job) {
  if (job.searches.empty()) return std::ranges::any_of(job.sequences, &Sequence::is_decoding);
  return std::ranges::any_of(job.searches, [](BeamSearch& search) { return !search.beams().empty(); });
}

// Of all its rows together; a search counts as one.
Index tokens_drawn(const Job& job) {
  Index total = 0;
  for (const Sequence& sequence : job.sequences) total += sequence.history.position;
  for (const BeamSearch& search : job.searches) total += search.length();
  return total;
}

}  // namespace

Batcher::Batcher(const Engine& engine, Index max_rows, std::vector<double> histogram_bounds,
                 std::optional<double> long_work)
    : engine_(engine),
      decodes_(engine.program().has(Phase::Step)),
      max_rows_(max_rows),
      long_work_(long_work.value_or(long_work_of(engine))),
      bounds_(std::move(histogram_bounds)) {
  for (Histogram* histogram : {&metrics_.queue_time, &metrics_.first_token, &metrics_.between_tokens})
    histogram->counts.resize(bounds_.size() + 1);
}

bool Batcher::submit(std::unique_ptr<Job>& job, Index max_waiting) {
  job->rows = job->batch.rows;
  job->submitted = Clock::now();
  require(job->rows >= 1 && job->request.beams <= max_rows_ / job->rows,
          "the request does not fit the batch");
  const Lock lock(mutex_);
  require(!is_stopped_ && !jobs_.contains(job->id), "the batcher has stopped, or has a request with this id");
  const bool must_wait = !waiting_.empty() || held_rows_ + job->width() > max_rows_;
  const Index ahead = std::ssize(waiting_) + paused_;
  if (ahead + must_wait > max_waiting && (must_wait || job->credit)) return false;
  Job* accepted = job.get();
  jobs_.emplace(accepted->id, std::move(job));
  waiting_.push_back(accepted);
  admit_waiting();
  return true;
}

void Batcher::cancel(Index id) {
  const Lock lock(mutex_);
  if (const auto found = jobs_.find(id); found != jobs_.end()) cancel(*found->second);
  admit_waiting();
}

// A job that a thread is working on ends when that thread next looks.
void Batcher::cancel(Job& job) {
  job.cancelled = true;
  if (job.is_paused || std::erase(waiting_, &job) || std::erase(admitted_, &job) || std::erase(long_, &job))
    end(job, Job::Outcome::Cancelled);
}

void Batcher::grant(Index id, Index steps) {
  const Lock lock(mutex_);
  const auto found = jobs_.find(id);
  if (found == jobs_.end() || !found->second->credit || steps < 1) return;
  Job& job = *found->second;
  *job.credit += steps;
  if (!std::exchange(job.is_paused, false)) return;
  --paused_;
  waiting_.push_front(&job);
  admit_waiting();
}

std::vector<Update> Batcher::collect(Clock::duration longest) {
  Lock lock(mutex_);
  collector_alarm_.wait_for(lock, longest, [&] { return !updates_.empty() || is_woken_; });
  is_woken_ = false;
  return std::exchange(updates_, {});
}

void Batcher::wake() {
  const Lock lock(mutex_);
  is_woken_ = true;
  collector_alarm_.notify_one();
}

void Batcher::stop() {
  const Lock lock(mutex_);
  is_stopped_ = true;
  for (auto entry = jobs_.begin(); entry != jobs_.end();) cancel(*(entry++)->second);
  batch_alarm_.notify_one();
  long_alarm_.notify_one();
}

Batcher::Metrics Batcher::metrics() {
  const Lock lock(mutex_);
  metrics_.waiting = std::ssize(waiting_) + paused_;
  metrics_.running_rows = held_rows_;
  return metrics_;
}

void Batcher::admit_waiting() {
  while (!waiting_.empty() && held_rows_ + waiting_.front()->width() <= max_rows_) {
    Job& job = *admitted_.emplace_back(waiting_.front());
    waiting_.pop_front();
    job.holds_rows = true;
    held_rows_ += job.width();
    batch_alarm_.notify_one();
  }
}

void Batcher::release_rows(Job& job) {
  if (std::exchange(job.holds_rows, false)) held_rows_ -= job.width();
}

void Batcher::end(Job& job, Job::Outcome outcome) {
  job.outcome = job.cancelled ? Job::Outcome::Cancelled : outcome;
  paused_ -= job.is_paused;
  release_rows(job);
  updates_.push_back({job.id, 0, {}, std::move(jobs_.extract(job.id).mapped())});
  collector_alarm_.notify_one();
}

void Batcher::observe(Histogram& histogram, Clock::duration time) {
  const double seconds = std::chrono::duration<double>(time).count();
  ++histogram.counts[std::ranges::lower_bound(bounds_, seconds) - bounds_.begin()];
  histogram.sum += seconds;
}

void Batcher::run_batch(Host& host) {
  Lock lock(mutex_);
  for (;;) {
    batch_alarm_.wait(lock, [&] { return !running_.empty() || !admitted_.empty() || is_stopped_; });
    if (running_.empty() && admitted_.empty()) return;
    try {
      Executor executor(engine_, host);
      for (int step = 0; step < kStepsALease && !(running_.empty() && admitted_.empty()); ++step) {
        take_admitted(executor);
        lock.unlock();
        advance(executor);
        lock.lock();
        metrics_.steps += !running_.empty();
        const Clock::time_point now = Clock::now();
        for (std::size_t i = running_.size(); i-- > 0;)
          if (!settle(executor, *running_[i], now)) running_.erase(running_.begin() + i);
        admit_waiting();
      }
    } catch (const std::exception&) {
      // There is no telling whose fault it was, so each owner may try again alone.
      if (!lock) lock.lock();
      scheduler_.clear();
      if (running_.empty()) running_.assign(admitted_.begin(), admitted_.end());
      for (Job* job : std::exchange(running_, {})) {
        std::erase(admitted_, job);
        end(*job, Job::Outcome::Failed);
      }
      admit_waiting();
    }
  }
}

void Batcher::take_admitted(Executor& executor) {
  // Starts are cheaper together, so beside a large batch a few of them wait some steps for more.
  constexpr Index kRunningForEachStart = 8, kMostStepsWaited = 4;
  starting_.clear();
  if (admitted_.empty()) return;
  const bool are_few = std::ssize(admitted_) * kRunningForEachStart < std::ssize(running_);
  if (are_few && ++steps_without_starts_ < kMostStepsWaited) return;
  steps_without_starts_ = 0;

  const Clock::time_point now = Clock::now();
  const double allowed = running_.empty() ? 8 * long_work_ : long_work_;
  for (double total = 0; !admitted_.empty() && total < allowed; admitted_.pop_front()) {
    Job* job = admitted_.front();
    const double work = job->has_started ? 0 : prefill_work(executor, job->batch);
    if (work > long_work_) {
      long_.push_back(job);
      long_alarm_.notify_one();
      continue;
    }
    if (!job->has_started) observe(metrics_.queue_time, now - job->submitted);
    total += work;
    starting_.push_back(job);
    running_.push_back(job);
  }
}

void Batcher::advance(Executor& executor) {
  start(executor, starting_);
  for (Job* job : starting_) {
    for (BeamSearch& search : job->searches) scheduler_.add(search);
    if (job->searches.empty()) scheduler_.add(job->sequences);
  }
  scheduler_.step(executor, kPromptTokensAStep);
}

// Prefills, as one batch, those that have not started.
void Batcher::start(Executor& executor, std::span<Job* const> jobs) {
  std::vector<Sequence*> sequences;
  std::vector<Batch> batches;
  for (Job* job : jobs) {
    if (job->has_started) continue;
    job->sequences.resize(job->rows);
    for (Sequence& sequence : job->sequences) sequences.push_back(&sequence);
    batches.push_back(job->batch);
  }
  prefill(executor, sequences, batches);
  for (Job* job : jobs) {
    if (std::exchange(job->has_started, true) || !decodes_) continue;
    for (Index row = 0; row < job->rows; ++row) {
      job->sequences[row].begin(job->request, row, executor.program.vocabulary);
      if (job->request.beams > 1) job->searches.emplace_back(job->sequences[row]);
    }
  }
}

void Batcher::unschedule(Job& job) {
  scheduler_.remove(job.sequences);
  for (const BeamSearch& search : job.searches) scheduler_.remove(search);
}

// After a step: passes on what the job has drawn, and returns whether it stays in the batch.
bool Batcher::settle(Executor& executor, Job& job, Clock::time_point now) {
  const bool has_failed = has_fault(job);
  metrics_.stepped_rows += job.width();
  const Index drawn = tokens_drawn(job);
  const bool has_drawn = drawn > job.drawn && !has_failed;
  if (has_drawn) {
    if (job.drawn == 0) {
      observe(metrics_.first_token, now - job.submitted);
    } else {
      observe(metrics_.between_tokens, now - job.last_draw);
    }
    job.drawn = drawn;
    job.last_draw = now;
  }

  const bool goes_on = is_decoding(job) && !has_failed && !job.cancelled;
  if (job.credit && has_drawn) {
    Update& update = updates_.emplace_back(Update{job.id, job.request.pad_id});
    for (Sequence& sequence : job.sequences) update.drawn.push_back(sequence.take_output());
    --*job.credit;
    collector_alarm_.notify_one();
  }
  if (goes_on && job.credit != 0) return true;

  unschedule(job);
  if (goes_on) {
    job.is_paused = true;
    ++paused_;
    release_rows(job);
    return false;
  }
  if (decodes_) recycle(*executor.workspace, job.sequences);
  end(job, has_failed ? Job::Outcome::Failed : Job::Outcome::Done);
  return false;
}

void Batcher::run_long_starts(Host& host) {
  Lock lock(mutex_);
  for (;;) {
    long_alarm_.wait(lock, [&] { return !long_.empty() || is_stopped_; });
    if (long_.empty()) return;
    Job* job = long_.front();
    long_.pop_front();
    observe(metrics_.queue_time, Clock::now() - job->submitted);
    lock.unlock();
    bool has_failed = false;
    try {
      CancellingHost cancelling(host, job->cancelled);
      Executor executor(engine_, cancelling);
      start(executor, {&job, 1});
    } catch (const std::exception&) {
      has_failed = true;
    }
    lock.lock();
    if (has_failed || job->cancelled) {
      end(*job, Job::Outcome::Failed);
      admit_waiting();
    } else {
      admitted_.push_back(job);
      batch_alarm_.notify_one();
    }
  }
}

}  // namespace bigru
