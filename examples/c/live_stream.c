/* Runs a streamer on a live signal: raw float32 frames come in on standard input and leave on standard
 * output. live_stream denoiser.bigru <noisy.f32 >clean.f32 */
#include <bigru.h>
#include <stdio.h>
#include <stdlib.h>

static void check(bigru_status status) {
  if (status == BIGRU_OK) return;
  fprintf(stderr, "live_stream: %s\n", bigru_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: live_stream MODEL <INPUT >OUTPUT\n");
    return 2;
  }
  bigru_model* model;
  bigru_stream* stream;
  check(bigru_model_load(argv[1], NULL, &model));
  check(bigru_stream_open(model, &stream));

  const bigru_stream_info* info = bigru_model_get_info(model)->stream;
  const size_t capacity = bigru_stream_capacity(model, 1);
  const size_t input_bytes = info->input_width * sizeof(float),
               output_bytes = info->output_width * sizeof(float);
  float* input = malloc(input_bytes);
  float* output = malloc(capacity * output_bytes);

  /* The library allocates nothing from here on, so this could be an audio callback. */
  size_t written;
  while (input && fread(input, input_bytes, 1, stdin)) {
    check(bigru_stream_feed(stream, input, 1, output, capacity, &written));
    fwrite(output, output_bytes, written, stdout);
    fflush(stdout);
  }
  check(bigru_stream_flush(stream, output, capacity, &written));
  fwrite(output, output_bytes, written, stdout);

  free(input);
  free(output);
  bigru_stream_free(stream);
  bigru_model_free(model);
  return 0;
}
