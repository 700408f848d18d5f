#include <cstdio>
#include <utility>

#include "capi/inputs.h"
#include "capi/stream_file.h"

using namespace bigru;
using namespace bigru::capi;

// The scratch memory for feeding up to a number of streams.
struct bigru_feeder {
  bigru_feeder(std::shared_ptr<const Model> owner, Index streams)
      : model(std::move(owner)), feeder(model->streams(), model->engines()[0].threads(), streams, host) {
    chunks.reserve(streams);
  }

  std::shared_ptr<const Model> model;
  Host host;
  StreamFeeder feeder;
  std::vector<Chunk> chunks;
};

struct bigru_stream {
  bigru_stream(const std::shared_ptr<const Model>& model, const Stream& state)
      : own(model, 1), state(state) {}

  bigru_feeder own;  // first, since it keeps the model alive
  Stream state;
  bool is_listed = false;  // only while a call looks for one that is listed twice
};

namespace bigru::capi {
namespace {

// Counts of frames and floats then cannot overflow.
constexpr std::size_t kMostFrames = std::size_t{1} << 31;

bool overlap(const float* a, std::size_t a_count, const float* b, std::size_t b_count) {
  return a_count && b_count && std::less()(a, b + b_count) && std::less()(b, a + a_count);
}

// These are plain texts, so that refusing a chunk in an audio callback allocates nothing either.
const char* problem_of(const bigru_chunk& chunk, const Model& model) {
  if (!chunk.stream) return "stream is NULL";
  if (chunk.stream->own.model.get() != &model) return "a stream is of another model than the feeder";
  if (chunk.frames >= kMostFrames) return "a chunk has too many frames";
  const bigru_stream_info& info = *model.info().stream;
  const std::size_t frames_out = chunk.stream->state.frames_out(chunk.frames, chunk.flush);
  if (chunk.frames && !chunk.input) return "input is NULL";
  if (frames_out && info.output_width && !chunk.output) return "output is NULL";
  if (frames_out > chunk.capacity) return "the output has room for too few frames; see bigru_stream_capacity";
  if (overlap(chunk.input, chunk.frames * info.input_width, chunk.output, frames_out * info.output_width))
    return "the output overlaps the input";
  return nullptr;
}

bool lists_a_stream_twice(std::span<const bigru_chunk> chunks) {
  bool found = false;
  for (const bigru_chunk& chunk : chunks) found |= std::exchange(chunk.stream->is_listed, true);
  for (const bigru_chunk& chunk : chunks) chunk.stream->is_listed = false;
  return found;
}

bigru_status feed(bigru_feeder& feeder, std::span<bigru_chunk> chunks) try {
  feeder.chunks.clear();
  for (const bigru_chunk& chunk : chunks) {
    if (const char* problem = problem_of(chunk, *feeder.model))
      return record(BIGRU_INVALID_ARGUMENT, problem);
    feeder.chunks.push_back({&chunk.stream->state, chunk.input, static_cast<Index>(chunk.frames),
                             chunk.output, chunk.summary, chunk.flush != 0});
  }
  if (lists_a_stream_twice(chunks)) return record(BIGRU_INVALID_ARGUMENT, "a stream is listed twice");
  for (bigru_chunk& chunk : chunks) chunk.written = chunk.stream->state.frames_out(chunk.frames, chunk.flush);
  const std::optional<RowFault> failure = feeder.feeder.feed(feeder.chunks, feeder.host);
  if (!failure) return BIGRU_OK;
  for (bigru_chunk& chunk : chunks) chunk.written = 0;
  char message[64];
  std::snprintf(message, sizeof message, "chunk %d holds NaN or infinity", static_cast<int>(failure->row));
  if (failure->fault.cause == Cause::Nan) return record(BIGRU_INVALID_ARGUMENT, message);
  throw_fault(failure->fault, "chunk " + std::to_string(failure->row));
} catch (...) {
  return record_exception();
}

bigru_status feed_one(bigru_chunk chunk, size_t* written) {
  if (!chunk.stream) return record(BIGRU_INVALID_ARGUMENT, "stream is NULL");
  const bigru_status status = feed(chunk.stream->own, {&chunk, 1});
  if (status == BIGRU_OK && written) *written = chunk.written;
  return status;
}

}  // namespace
}  // namespace bigru::capi

bigru_status bigru_stream_open(const bigru_model* handle, bigru_stream** stream) {
  return guarded([&] {
    const std::shared_ptr<const Model>& model = model_of(handle, BIGRU_STREAMER);
    bigru_stream*& result = given(stream, "stream");
    result = new bigru_stream(model, Stream(model->streams()));
  });
}

bigru_status bigru_stream_fork(const bigru_stream* handle, bigru_stream** fork) {
  return guarded([&] {
    const bigru_stream& stream = given(handle, "stream");
    bigru_stream*& result = given(fork, "fork");
    result = new bigru_stream(stream.own.model, stream.state);
  });
}

size_t bigru_stream_capacity(const bigru_model* handle, size_t frames) {
  if (!handle || !handle->model->info().stream || frames >= kMostFrames) return 0;
  const StreamTiming& timing = handle->model->streams().timing();
  return ceil_div(frames, timing.hop) * timing.rate + handle->model->info().stream->delay;
}

size_t bigru_stream_frames_out(const bigru_stream* stream, size_t frames, int flush) {
  return stream && frames < kMostFrames ? stream->state.frames_out(frames, flush) : 0;
}

bigru_status bigru_stream_feed(bigru_stream* stream, const float* input, size_t frames, float* output,
                               size_t capacity, size_t* written) {
  return feed_one({stream, input, frames, output, capacity, nullptr, false, 0}, written);
}

bigru_status bigru_stream_flush(bigru_stream* stream, float* output, size_t capacity, size_t* written) {
  return feed_one({stream, nullptr, 0, output, capacity, nullptr, true, 0}, written);
}

void bigru_stream_reset(bigru_stream* stream) {
  if (stream) stream->state.reset();
}

bigru_status bigru_stream_save(const bigru_stream* handle, void* data, size_t capacity, size_t* size) {
  return guarded([&] {
    const bigru_stream& stream = given(handle, "stream");
    size_t& result = given(size, "size");
    SavedStream saved{stream.own.model->fingerprint(), stream.state.fed(),
                      std::vector<float>(stream.state.model().saved_floats())};
    stream.state.save(saved.floats);
    const std::string file = write_stream_file(saved);
    if (data && capacity < file.size()) refuse("the stream takes " + std::to_string(file.size()) + " bytes");
    if (data) std::ranges::copy(file, static_cast<char*>(data));
    result = file.size();
  });
}

bigru_status bigru_stream_restore(bigru_stream* handle, const void* data, size_t size) {
  return guarded([&] {
    bigru_stream& stream = given(handle, "stream");
    const SavedStream saved =
        read_stream_file({given(static_cast<const char*>(data), size, "data").data(), size});
    require(saved.model == stream.own.model->fingerprint(),
            "the stream is of another model, or of other weights");
    stream.state.restore(saved.fed, saved.floats);
  });
}

void bigru_stream_free(bigru_stream* stream) { delete stream; }

bigru_status bigru_feeder_new(const bigru_model* handle, size_t streams, bigru_feeder** feeder) {
  return guarded([&] {
    const std::shared_ptr<const Model>& model = model_of(handle, BIGRU_STREAMER);
    bigru_feeder*& result = given(feeder, "feeder");
    require(streams < kMostFrames, "there are too many streams");
    result = new bigru_feeder(model, static_cast<Index>(streams));
  });
}

bigru_status bigru_feeder_feed(bigru_feeder* feeder, bigru_chunk* chunks, size_t count) {
  if (!feeder) return record(BIGRU_INVALID_ARGUMENT, "feeder is NULL");
  if (count && !chunks) return record(BIGRU_INVALID_ARGUMENT, "chunks is NULL");
  return feed(*feeder, {chunks, count});
}

void bigru_feeder_free(bigru_feeder* feeder) { delete feeder; }
