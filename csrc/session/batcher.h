// Continuous batching: requests from any thread join and leave one running batch between its steps.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "session/scheduler.h"

namespace bigru {

using Clock = std::chrono::steady_clock;

// One request. The batcher never destroys one that it has accepted, except in its own destructor, so a
// subclass may hold what only the collecting thread can free.
struct Job {
  enum class Outcome { Done, Cancelled, Failed };  // Failed: a row has a fault, or memory ran out

  virtual ~Job() = default;
  Index width() const { return rows * request.beams; }

  Index id = 0;
  Batch batch;
  Request request;  // checked; unused for a forward pass
  std::optional<Index>
      credit;  // for a stream: how many more times it may report before its reader grants more

  // The results:
  Outcome outcome = Outcome::Done;
  std::vector<Sequence> sequences;
  std::vector<BeamSearch> searches;

 private:
  friend class Batcher;

  Index rows = 0, drawn = 0;
  std::atomic<bool> cancelled{false};
  bool holds_rows = false, is_paused = false, has_started = false;
  Clock::time_point submitted, last_draw;
};

// Either the tokens that a stream has drawn in one step, or the end of a job.
struct Update {
  Index id, pad_id = 0;
  std::vector<Output> drawn = {};
  std::unique_ptr<Job> ended = {};
};

class Batcher {
 public:
  struct Histogram {
    std::vector<Index> counts;  // up to each bound, then above the last
    double sum = 0;
  };
  struct Metrics {
    Index waiting = 0, running_rows = 0, steps = 0, stepped_rows = 0;
    Histogram queue_time, first_token, between_tokens;  // in seconds
  };

  // A start of more than `long_work` runs beside the batch; by default, one that its tokens would feel.
  Batcher(const Engine& engine, Index max_rows, std::vector<double> histogram_bounds,
          std::optional<double> long_work = {});

  // Each needs a thread of its own until `stop`. The second runs the starts that would hold up the first.
  void run_batch(Host& host);
  void run_long_starts(Host& host);

  // Takes a job no wider than max_rows, unless it would have to wait behind `max_waiting` others.
  bool submit(std::unique_ptr<Job>& job, Index max_waiting);
  // Both ignore a job that has ended.
  void cancel(Index id);
  void grant(Index id, Index steps);

  // Waits until there are updates, `wake` is called, or the time is up.
  std::vector<Update> collect(Clock::duration longest);
  void wake();
  // Cancels every job, and lets the threads return.
  void stop();
  Metrics metrics();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // These need the lock.
  void admit_waiting();
  void release_rows(Job& job);
  void end(Job& job, Job::Outcome outcome);
  void cancel(Job& job);
  void observe(Histogram& histogram, Clock::duration time);
  void take_admitted(Executor& executor);
  bool settle(Executor& executor, Job& job, Clock::time_point now);

  void advance(Executor& executor);
  void start(Executor& executor, std::span<Job* const> jobs);
  void unschedule(Job& job);

  const Engine& engine_;
  const bool decodes_;
  const Index max_rows_;
  const double long_work_;
  const std::vector<double> bounds_;

  std::mutex mutex_;
  std::condition_variable batch_alarm_, long_alarm_, collector_alarm_;
  std::unordered_map<Index, std::unique_ptr<Job>> jobs_;
  std::deque<Job*> waiting_;          // for room in the batch
  std::deque<Job*> admitted_, long_;  // they have their room, and wait for a thread
  std::vector<Update> updates_;
  Index held_rows_ = 0, paused_ = 0;
  bool is_stopped_ = false, is_woken_ = false;
  Metrics metrics_;

  // Only for the thread in run_batch:
  Scheduler scheduler_;
  std::vector<Job*> running_, starting_;
  Index steps_without_starts_ = 0;
};

}  // namespace bigru
