/* Times each of many frames of one stream through the C library: frame_latency MODEL [FRAMES] */
#define _POSIX_C_SOURCE 199309L
#include <bigru.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kSignalFrames = 256 };

static void check(bigru_status status) {
  if (status == BIGRU_OK) return;
  fprintf(stderr, "frame_latency: %s\n", bigru_last_error());
  exit(1);
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int ascending(const void* a, const void* b) {
  const double x = *(const double*)a, y = *(const double*)b;
  return (x > y) - (x < y);
}

int main(int argc, char** argv) {
  const long frames = argc > 2 ? atol(argv[2]) : 1000000;
  if (argc < 2 || frames < 1) {
    fprintf(stderr, "usage: frame_latency MODEL [FRAMES]\n");
    return 2;
  }
  bigru_model* model;
  bigru_stream* stream;
  check(bigru_model_load(argv[1], NULL, &model));
  check(bigru_stream_open(model, &stream));
  const bigru_stream_info* info = bigru_model_get_info(model)->stream;
  const size_t capacity = bigru_stream_capacity(model, 1), width = info->input_width;
  float* signal = malloc(kSignalFrames * width * sizeof *signal);
  float* output = malloc(capacity * info->output_width * sizeof *output);
  double* times = malloc(frames * sizeof *times);
  if (!signal || !times) return 1;
  for (size_t i = 0; i < kSignalFrames * width; ++i) signal[i] = (float)(2.0 * rand() / RAND_MAX - 1);

  /* Each time includes one reading of the clock. There is no warming up. */
  for (long i = 0; i < frames; ++i) {
    const int64_t begin = nanoseconds();
    check(bigru_stream_feed(stream, signal + i % kSignalFrames * width, 1, output, capacity, NULL));
    times[i] = (double)(nanoseconds() - begin) / 1000;
  }
  const double first = times[0];
  qsort(times, frames, sizeof *times, ascending);
  printf("microseconds a frame: median %.2f, p99 %.2f, p99.9 %.2f, longest %.1f, first %.1f\n",
         times[frames / 2], times[frames * 99 / 100], times[frames * 999 / 1000], times[frames - 1], first);
  return 0;
}
