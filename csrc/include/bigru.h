/* Runs the model files that bigru_rt saves, without Python. The manual is docs/c.md.
 *
 * Any number of threads may use a model at once. A state, a stream or a feeder is for one thread at a time.
 * No call throws, aborts or prints. One that fails returns no result, and changes no state or stream.
 * Arguments are read during the call only. NULL for options or settings means the defaults.
 * Each `_free` function accepts NULL.
 */
#ifndef BIGRU_H
#define BIGRU_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BIGRU_MAX_RANK 8

/* Such as "0.1.0". */
const char* bigru_version(void);

/* ---- Errors ---- */

typedef enum bigru_status {
  BIGRU_OK = 0,
  BIGRU_INVALID_ARGUMENT = 1,
  BIGRU_IO_ERROR = 2,
  BIGRU_BAD_FILE = 3,    /* not a model file, or a damaged one */
  BIGRU_UNSUPPORTED = 4, /* the file or the input needs Python, or another release */
  BIGRU_OUT_OF_MEMORY = 5,
  BIGRU_CANCELLED = 6,
  BIGRU_INTERNAL_ERROR = 7
} bigru_status;

/* Why this thread's last failed call failed. Valid until its next failure. */
const char* bigru_last_error(void);

/* ---- Data ---- */

enum { BIGRU_FLOAT32 = 1, BIGRU_INT64 = 2 };

/* One row's input or output, without a batch axis, in row-major order. */
typedef struct bigru_tensor {
  const void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[BIGRU_MAX_RANK];
} bigru_tensor;

typedef struct bigru_tokens {
  const int64_t* ids;
  size_t length;
} bigru_tokens;

/* ---- Models ---- */

typedef struct bigru_model bigru_model;

/* Options begin with their size, so that later releases can add fields. Always start from `_init`. */
typedef struct bigru_load_options {
  size_t size;
  const char* precision;       /* "float32", "bfloat16", "bfloat16_dot" or "int8"; NULL for the file's */
  const char* instruction_set; /* NULL for the fastest */
  int64_t threads;             /* 1 */
} bigru_load_options;

/* `size` is sizeof(bigru_load_options). */
void bigru_load_options_init(bigru_load_options* options, size_t size);

bigru_status bigru_model_load(const char* path, const bigru_load_options* options, bigru_model** model);
bigru_status bigru_model_load_memory(const void* data, size_t size, const bigru_load_options* options,
                                     bigru_model** model);
/* Its states and streams go on working until they are freed. */
void bigru_model_free(bigru_model* model);

enum { BIGRU_DECODER = 1, BIGRU_FORWARD = 2, BIGRU_STREAMER = 3 };

/* Where one of a streamer's inputs or outputs lies in a frame, in floats. */
typedef struct bigru_field {
  size_t offset, width;
  int32_t in_summary; /* an output without a time axis lies in the summary instead */
} bigru_field;

typedef struct bigru_stream_info {
  size_t input_width, output_width, summary_width; /* in floats */
  size_t delay;                                    /* the most frames that a flush gives */
  const bigru_field* inputs;                       /* [input_count] */
  const bigru_field* outputs;                      /* [output_count] */
} bigru_stream_info;

typedef struct bigru_model_info {
  int32_t kind;
  const char* precision;
  const char* instruction_set;
  size_t input_count;
  const char* const* input_names;
  const bigru_tensor* inputs; /* of one row or frame, without data; a size that may vary is -1 */
  size_t output_count;        /* 0 for a decoder */
  const char* const* output_names;
  int64_t vocabulary; /* of a decoder */
  int64_t bos_id;     /* -1 if there is none */
  bigru_tokens eos_ids;
  const bigru_stream_info* stream; /* NULL unless it is a streamer */
} bigru_model_info;

/* Valid as long as the model. */
const bigru_model_info* bigru_model_get_info(const bigru_model* model);

/* The UTF-8 bytes that a token adds to a text, which are not terminated. They last as long as the model. */
bigru_status bigru_token_text(const bigru_model* model, int64_t token, int opens_text, const char** text,
                              size_t* size);
/* The token of the inputs' tokenizer that is spelt exactly so. It does not split or normalise the text. */
bigru_status bigru_input_token(const bigru_model* model, const char* text, size_t size, int64_t* token);

/* ---- Forward passes ---- */

typedef struct bigru_call_options {
  size_t size;
  uint64_t seed; /* of a model that draws random numbers */
  void* user_data;
  int (*should_cancel)(void* user_data); /* runs on the calling thread; anything but 0 cancels the call */
} bigru_call_options;

/* `size` is sizeof(bigru_call_options). */
void bigru_call_options_init(bigru_call_options* options, size_t size);

typedef struct bigru_outputs bigru_outputs;

/* Here and below, `inputs` holds `input_count` tensors for each row, one row after another. */
bigru_status bigru_forward(const bigru_model* model, const bigru_tensor* inputs, size_t rows,
                           const bigru_call_options* options, bigru_outputs** outputs);
/* NULL if there is no such output. */
const bigru_tensor* bigru_outputs_get(const bigru_outputs* outputs, size_t row, size_t index);
void bigru_outputs_free(bigru_outputs* outputs);

/* ---- Generation ---- */

typedef struct bigru_bias {
  int64_t token;
  double bias;
} bigru_bias;

enum { BIGRU_EARLY_NEVER = 0, BIGRU_EARLY_HEURISTIC = 1, BIGRU_EARLY_WHEN_FULL = 2 };

/* As the arguments of Python's `generate`. The comments give the defaults that are not 0. */
typedef struct bigru_settings {
  size_t size;

  int64_t max_new_tokens; /* 32 */
  int64_t min_new_tokens;
  double temperature; /* -1, which means 1 beside a filter, and otherwise greedy */
  int64_t top_k;
  double top_p; /* 1 */
  double min_p;
  uint64_t seed;
  int64_t num_samples; /* 1 */

  double repetition_penalty; /* 1 */
  double presence_penalty;
  double frequency_penalty;
  int64_t no_repeat_ngram_size;
  const bigru_bias* logit_bias;
  size_t logit_bias_count;
  const bigru_tokens* bad_words;
  size_t bad_word_count;

  const bigru_tokens* prompts; /* one for all rows, or one for each */
  size_t prompt_count;
  const bigru_tokens* eos_ids; /* NULL for the model's */
  const bigru_tokens* stops;
  size_t stop_count;
  const char* const* stop_strings;
  size_t stop_string_count;

  int64_t num_beams;     /* 1 */
  int64_t n_best;        /* 1 */
  double length_penalty; /* 1 */
  int64_t early_stopping;

  int32_t logprobs;
  int32_t attention;

  /* These run on the calling thread, and cancel the call by returning anything but 0. */
  void* user_data;
  int (*on_token)(void* user_data, size_t sequence, int64_t token);
  int (*process_logits)(void* user_data, size_t sequence, const bigru_tokens* so_far, float* logits);
  int (*should_cancel)(void* user_data);
} bigru_settings;

/* `size` is sizeof(bigru_settings). */
void bigru_settings_init(bigru_settings* settings, size_t size);

enum { BIGRU_FINISH_EOS = 1, BIGRU_FINISH_STOP = 2, BIGRU_FINISH_LENGTH = 3 };

typedef struct bigru_sequence {
  const int64_t* tokens; /* with the EOS or the stop that ended it */
  size_t length;
  int32_t finish;
  float score;            /* of a beam search */
  const float* logprobs;  /* [length], if asked for */
  const float* attention; /* [length, attention_width], if asked for */
  size_t attention_width;
} bigru_sequence;

typedef struct bigru_generation bigru_generation;

/* Each row gives `num_samples` or `n_best` sequences. */
bigru_status bigru_generate(const bigru_model* model, const bigru_tensor* inputs, size_t rows,
                            const bigru_settings* settings, bigru_generation** generation);
size_t bigru_generation_count(const bigru_generation* generation);
/* NULL if there is no such sequence. */
const bigru_sequence* bigru_generation_get(const bigru_generation* generation, size_t index);
void bigru_generation_free(bigru_generation* generation);

/* Writes the log-probability of each target after those before it, one row after another.
 * `targets` has one entry for each row, and so has `prompts` unless it is NULL. */
bigru_status bigru_score(const bigru_model* model, const bigru_tensor* inputs, size_t rows,
                         const bigru_tokens* prompts, const bigru_tokens* targets,
                         const bigru_call_options* options, float* logprobs);

/* ---- States: decoding that can stop and go on ---- */

typedef struct bigru_state bigru_state;

/* Runs the model's start, and feeds nothing. */
bigru_status bigru_state_new(const bigru_model* model, const bigru_tensor* inputs, size_t rows,
                             const bigru_call_options* options, bigru_state** state);
/* An independent copy of the listed rows, which may repeat, or of all if `rows` is NULL. */
bigru_status bigru_state_fork(const bigru_state* state, const size_t* rows, size_t count, bigru_state** fork);
size_t bigru_state_rows(const bigru_state* state);
/* `tokens` has one entry for each row. */
bigru_status bigru_state_feed(bigru_state* state, const bigru_tokens* tokens);
/* Feeds one token to each row, and writes what the model's step returns: [rows, vocabulary]. */
bigru_status bigru_state_step(bigru_state* state, const int64_t* tokens, float* scores);
/* Takes no prompts, beams or `num_samples`. A row that has ended waits until it is fed. */
bigru_status bigru_state_generate(bigru_state* state, const bigru_settings* settings,
                                  bigru_generation** generation);
void bigru_state_free(bigru_state* state);

/* ---- Streams: live signals ----
 *
 * With `threads` at 1, feeding, flushing and resetting allocate nothing and take no lock. */

typedef struct bigru_stream bigru_stream;

bigru_status bigru_stream_open(const bigru_model* model, bigru_stream** stream);
/* An independent copy. */
bigru_status bigru_stream_fork(const bigru_stream* stream, bigru_stream** fork);
/* The most frames that come out of a chunk of so many and a flush, whatever was fed before. */
size_t bigru_stream_capacity(const bigru_model* model, size_t frames);
/* How many frames come out if it is fed so many now, and then perhaps flushed. */
size_t bigru_stream_frames_out(const bigru_stream* stream, size_t frames, int flush);
/* `input` is [frames, input_width], and `output` is [capacity, output_width]. They must not overlap.
 * `written`, unless it is NULL, gets the number of frames that came out. */
bigru_status bigru_stream_feed(bigru_stream* stream, const float* input, size_t frames, float* output,
                               size_t capacity, size_t* written);
/* Ends the signal, and gives the frames that were held back. The stream then begins anew. */
bigru_status bigru_stream_flush(bigru_stream* stream, float* output, size_t capacity, size_t* written);
void bigru_stream_reset(bigru_stream* stream);
/* The bytes of the file that Python's `Stream.save` writes. With NULL for `data` it only sets `size`. */
bigru_status bigru_stream_save(const bigru_stream* stream, void* data, size_t capacity, size_t* size);
bigru_status bigru_stream_restore(bigru_stream* stream, const void* data, size_t size);
void bigru_stream_free(bigru_stream* stream);

/* Feeds many streams of one model in one pass over its weights. */
typedef struct bigru_feeder bigru_feeder;

typedef struct bigru_chunk {
  bigru_stream* stream;
  const float* input;
  size_t frames;
  float* output; /* must not overlap any chunk's input */
  size_t capacity;
  float* summary; /* [summary_width], or NULL */
  int32_t flush;  /* whether the signal ends with these frames */
  size_t written; /* set by the call */
} bigru_chunk;

/* A call with more than so many streams works too, but allocates. */
bigru_status bigru_feeder_new(const bigru_model* model, size_t streams, bigru_feeder** feeder);
bigru_status bigru_feeder_feed(bigru_feeder* feeder, bigru_chunk* chunks, size_t count);
void bigru_feeder_free(bigru_feeder* feeder);

#ifdef __cplusplus
}
#endif

#endif
