// What the resident kernel interprets. bigru_rt/_backends/resident/table.py mirrors these layouts.
#pragma once

#include "../arguments.h"

namespace bigru::cuda {

constexpr int kThreads = 512;

// The operands follow each name, the result first. Those from kSoftmax on work along the last axis.
enum Op : int {
  kLinear,  // the operands are those of `Part`
  kGru,
  kLstm,
  kSample,     // none, logits
  kMap,        // out, one to three arguments
  kIota,       // out; it counts up from `number`
  kGather,     // out, table, index
  kGuard,      // none, condition
  kSoftmax,    // out, x
  kLayerNorm,  // out, x
  kReduce,     // out, x
  kDot,        // out, a, b
  kEnergy,     // out, keys, query, energy, bias, mask
};

enum Reduction : int { kSum, kMax, kMin, kArgmax, kArgmin };

// A layer's result, what is added to its products, an LSTM's new memory, what a cell carries (see `Gru`), and
// the inputs of its two matrices.
// The second matrix's input may lie in two places, which spares joining them.
enum Part : int { kOutput, kAddend, kMemory, kCarried, kHidden, kInput, kInputTail, kParts };

// float32 with four axes. Strides count elements.
struct alignas(16) Operand {
  float* data;  // null where the operation has no such operand
  int step_stride, row_stride;
  int token_stride;  // where it is a table's line for the step's token
  int turn_stride;   // from one position of a sequence to the next, or one line of a gather's table
  alignas(16) int strides[4];
};

// Contiguous [outputs, depth rounded up to 4].
struct alignas(16) Factor {
  const void* data;
  int type, depth;
};

// Which blocks run an instruction, and how. It is the same for every row.
struct Share {
  int first_block, blocks;
  int items;         // that the largest row has: a layer's lines, or the results of anything else
  int turns;         // that the longest row has
  int team_bits;     // 2 ** team_bits threads work on one item
  int unit_groups;   // a layer's blocks are a grid, with so many columns that divide its weights
  int cached_tasks;  // the weights of later ones do not fit the caches
  int line_gap;      // from a block's lines to its next
};

struct alignas(16) Instruction {
  Operand operands[kParts];
  Factor factors[2];  // for kHidden and kInput
  const float* bias;
  int sizes[4];  // a layer's last is its number of units
  int op;
  int function;  // a Function, Reduction or Activation, or whether a softmax is a log
  float number;
  int count;  // a sequence's positions, or the lines of a gather's table
  int split;  // where kInputTail begins in the input; 0 without it
  Share share;
};
static_assert(sizeof(Instruction) == 448);

struct Status {
  unsigned is_faulted, has_stalled;
};

// Runs the start and then `steps` steps, or with a `first_step` above 0 goes on after a whole window of them.
// It first copies the mail from the host, zeroes `zeroed`, and poisons the start's values and the areas.
struct ResidentArguments {
  // An area holds one step's values, and begins with each row's token and then whether the row still runs.
  // The start's values are followed by `steps + 1` areas.
  float *start_values, *areas;
  void *mail, *zeroed;
  const void* host_mail;
  const Instruction* table;               // [layouts, ends[2]], in the mail like the next two
  const int* layouts;                     // [rows]
  const int* prompts;                     // [rows, prompt_length], padded with -1
  Status* status;                         // on the host
  Record* host_records;                   // which get a copy at the end
  int mail_size, zeroed_size, area_size;  // in floats, multiples of 4
  int inputs_begin, inputs_end;           // in the mail, likewise
  int ends[3];                            // of the instructions of the start, the first step and the others
  int blocks, stage_size, rows;
  int first_step, window, steps;
  int prompt_length, opens_with_bos;
  int token_limit;  // the lines of the shortest table that has a `token_stride`
  SamplerArguments sampler;
};

}  // namespace bigru::cuda
