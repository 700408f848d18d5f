/* Pronounces lower-case English words: pronounce pronouncer.bigru hello world */
#include <bigru.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(bigru_status status) {
  if (status == BIGRU_OK) return;
  fprintf(stderr, "pronounce: %s\n", bigru_last_error());
  exit(1);
}

static void pronounce(const bigru_model* model, const char* word) {
  int64_t letters[64];
  const size_t length = strlen(word);
  if (length > sizeof letters / sizeof *letters) {
    fprintf(stderr, "pronounce: %s is too long\n", word);
    exit(1);
  }
  for (size_t i = 0; i < length; ++i) check(bigru_input_token(model, &word[i], 1, &letters[i]));

  const bigru_tensor input = {letters, BIGRU_INT64, 1, {(int64_t)length}};
  bigru_generation* generation;
  check(bigru_generate(model, &input, 1, NULL, &generation));

  const bigru_sequence* phonemes = bigru_generation_get(generation, 0);
  for (size_t i = 0; i < phonemes->length; ++i) {
    const char* text;
    size_t size;
    check(bigru_token_text(model, phonemes->tokens[i], i == 0, &text, &size));
    fwrite(text, 1, size, stdout);
  }
  putchar('\n');
  bigru_generation_free(generation);
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: pronounce MODEL WORD...\n");
    return 2;
  }
  bigru_model* model;
  check(bigru_model_load(argv[1], NULL, &model));
  for (int i = 2; i < argc; ++i) pronounce(model, argv[i]);
  bigru_model_free(model);
  return 0;
}
