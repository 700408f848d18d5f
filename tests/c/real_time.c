/* Counts the allocations and locks of a model's streams: real_time MODEL. It needs glibc.
 * It prints the count while they open, which shows that it can see them, and the count from then on. */
#define _GNU_SOURCE
#include <bigru.h>
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { kStreams = 3, kLongest = 20, kRounds = 300 };

static long calls;

/* dlsym itself may call these, so they go to glibc by its other names. */
#define COUNTED_HEAP(result, name, parameters, arguments) \
  result __libc_##name parameters;                        \
  result name parameters { return ++calls, __libc_##name arguments; }

COUNTED_HEAP(void*, malloc, (size_t size), (size))
COUNTED_HEAP(void*, calloc, (size_t count, size_t size), (count, size))
COUNTED_HEAP(void*, realloc, (void* memory, size_t size), (memory, size))

void __libc_free(void* memory);
void free(void* memory) {
  calls += memory != NULL;
  __libc_free(memory);
}

/* The others take at most six integers or pointers. The label keeps this apart from their declarations. */
#define COUNTED(name)                                                            \
  typedef long name##_type(long, long, long, long, long, long);                  \
  name##_type counted_##name __asm__(#name);                                     \
  long counted_##name(long a, long b, long c, long d, long e, long f) {          \
    name##_type* original = __extension__(name##_type*) dlsym(RTLD_NEXT, #name); \
    return ++calls, original(a, b, c, d, e, f);                                  \
  }

COUNTED(posix_memalign)
COUNTED(aligned_alloc)
COUNTED(mmap)
COUNTED(madvise)
COUNTED(syscall)
COUNTED(sched_yield)
COUNTED(sem_wait)
COUNTED(pthread_create)
COUNTED(pthread_once)
COUNTED(pthread_mutex_lock)
COUNTED(pthread_mutex_trylock)
COUNTED(pthread_rwlock_rdlock)
COUNTED(pthread_rwlock_wrlock)
COUNTED(pthread_spin_lock)
COUNTED(__cxa_guard_acquire)

static void expect(bigru_status status, bigru_status wanted) {
  if (status == wanted) return;
  fprintf(stderr, "status %d: %s\n", status, bigru_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  bigru_model* model;
  expect(bigru_model_load(argv[argc - 1], NULL, &model), BIGRU_OK);
  const bigru_stream_info* info = bigru_model_get_info(model)->stream;
  const size_t capacity = bigru_stream_capacity(model, kLongest);
  float* input = malloc(kLongest * info->input_width * sizeof(float));
  for (size_t i = 0; i < kLongest * info->input_width; ++i) input[i] = (float)(i % 7) - 2.5f;
  bigru_chunk chunks[kStreams] = {0};
  for (int i = 0; i < kStreams; ++i) {
    chunks[i].input = input;
    chunks[i].output = malloc(capacity * info->output_width * sizeof(float));
    chunks[i].capacity = capacity;
    chunks[i].summary = malloc(info->summary_width * sizeof(float));
  }

  calls = 0;
  bigru_feeder* feeder;
  expect(bigru_feeder_new(model, kStreams, &feeder), BIGRU_OK);
  for (int i = 0; i < kStreams; ++i) expect(bigru_stream_open(model, &chunks[i].stream), BIGRU_OK);
  const long opening = calls;

  calls = 0;
  bigru_stream* stream = chunks[0].stream;
  float* output = chunks[0].output;
  for (int round = 1; round <= kRounds; ++round) {
    expect(bigru_stream_feed(stream, input, 1, output, capacity, NULL), BIGRU_OK);
    for (int i = 0; i < kStreams; ++i) chunks[i].frames = round * (i + 1) % (kLongest + 1);
    expect(bigru_feeder_feed(feeder, chunks, kStreams), BIGRU_OK);
    if (round % 8) continue;
    expect(bigru_stream_flush(stream, output, capacity, NULL), BIGRU_OK);
    for (int i = 1; i < kStreams; ++i) bigru_stream_reset(chunks[i].stream);
  }
  input[0] = NAN;
  expect(bigru_stream_feed(stream, input, 1, output, capacity, NULL), BIGRU_INVALID_ARGUMENT);
  expect(bigru_stream_feed(stream, NULL, 1, output, capacity, NULL), BIGRU_INVALID_ARGUMENT);
  printf("%ld %ld\n", opening, calls);
  return 0;
}
