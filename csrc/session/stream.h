// Live signals. A streaming program's step takes a few frames, and gives the frames that they complete.
// `bigru_rt/_runtime/streams/portable.py` is the same in plain Python.
#pragma once

#include <deque>
#include <exception>
#include <optional>

#include "session/session.h"

namespace bigru {

// How a program's steps line up with its signals. `Timing` in `bigru_rt/_plan/streaming` defines each field.
struct StreamTiming {
  Index input_width, output_width;  // floats in a frame
  Index hop, lead, rate, lag;
  Index first_step, steady_step;
  std::vector<Index> final_lengths, final_steps;

  // Each takes the number of frames that a stream has been fed.
  Index steps_after(Index fed) const { return hop == 1 ? fed : (fed + lead) / hop; }
  Index steps_in_all(Index fed) const;
  Index given_after(Index fed) const { return std::max<Index>(steps_after(fed) * rate - lag, 0); }
  Index given_in_all(Index fed) const;
};

// What all the streams of a program share. It never changes, so any number of threads may use it.
class StreamModel {
 public:
  // The engine must outlive it. Throws std::invalid_argument unless the timing fits the program.
  StreamModel(const Engine& engine, StreamTiming timing, Host& host);

  const Engine& engine() const { return engine_; }
  const StreamTiming& timing() const { return timing_; }
  // The floats of the outputs that describe the whole signal, such as a last state or a mean.
  Index summary_width() const { return slots().back().count(); }
  // The floats that Stream::save writes.
  Index saved_floats() const;

 private:
  friend class Stream;
  friend class StreamFeeder;

  const std::vector<View>& slots() const;
  Index waiting_floats() const { return (timing_.hop - 1) * timing_.input_width; }

  const Engine& engine_;
  StreamTiming timing_;
  Row start_;                 // after the program's start
  Index state_floats_;        // of one copy of the slots
  std::vector<float> fresh_;  // the slots of a stream that has had no frame
};

// One signal's state. Only its construction allocates. The model must outlive it.
class Stream {
 public:
  explicit Stream(const StreamModel& model);
  Stream(const Stream& other);
  Stream& operator=(const Stream&) = delete;

  const StreamModel& model() const { return model_; }
  Index fed() const { return fed_; }
  // How many frames come out if it is fed this many now, and then flushed if the signal `ends`.
  Index frames_out(Index frames, bool ends) const;
  // As of the last step; zeros before the first.
  std::span<const float> summary() const;

  void reset();
  // The slots end to end, and then the frames that wait for a step, padded with zeros to hop - 1.
  void save(std::span<float> floats) const;
  void restore(Index fed, std::span<const float> floats);

 private:
  friend class StreamModel;
  friend class StreamFeeder;

  float* state(int copy) const { return memory_.data() + copy * model_.state_floats_; }
  float* waiting() const { return state(kCopies); }

  // Steps go to and fro between two copies of the slots, so that a failed call leaves the third as it was.
  static constexpr int kCopies = 3;
  int copy_after(int copy) const { return (current_ + (copy == (current_ + 1) % kCopies ? 2 : 1)) % kCopies; }

  const StreamModel& model_;
  Storage<float> memory_;
  int current_ = 0;
  Index fed_ = 0;
};

struct Chunk {
  Stream* stream;
  const float* input;  // [frames, input_width]
  Index frames;
  float* output;             // [stream->frames_out(frames, ends), output_width]; must not overlap an input
  float* summary = nullptr;  // [summary_width], or null
  bool ends = false;         // flushes the stream after these frames, which resets it
};

// The scratch memory for feeding streams, for one thread at a time.
// With one thread, a call with at most `streams` chunks allocates nothing and takes no lock.
class StreamFeeder {
 public:
  StreamFeeder(const StreamModel& model, int threads, Index streams, Host& host);

  // Advances distinct streams of the model together. After a fault or an exception all are as they were,
  // and the outputs are unspecified. The fault's row is a place in `chunks`. A frame that is not finite is
  // a fault with Cause::Nan.
  std::optional<RowFault> feed(std::span<const Chunk> chunks, Host& host);

 private:
  friend class StreamModel;

  struct Progress {
    Index step, end;  // the next step, and the one after the last
    Index given;      // frames that came out before this call
    Index length;     // and by its end
    int copy;         // which holds the latest slots
  };

  // What one executor needs to take some streams through their steps.
  struct Lane {
    WorkspaceShelf shelf;
    std::vector<Row> rows;
    std::vector<Row*> running;
    std::optional<RowFault> fault;
    std::exception_ptr error;
  };

  void reserve(Lane& lane, Index streams) const;
  bool is_worth_lanes(std::span<const Chunk> chunks) const;
  std::optional<RowFault> advance_in_lanes(std::span<const Chunk> chunks, Host& host);
  std::optional<RowFault> advance(Executor& executor, Lane& lane, std::span<const Chunk> chunks, Index first,
                                  Index count);
  void load(const Chunk& chunk, const Progress& progress, Row& row) const;
  void store(const Chunk& chunk, const Progress& progress, const float* result) const;
  void commit(const Chunk& chunk, const Progress& progress) const;

  const StreamModel& model_;
  const StreamTiming& timing_;
  int threads_;
  std::deque<Lane> lanes_;  // one, or after a call with many streams one for each thread
  std::vector<Progress> progress_;
};

}  // namespace bigru
