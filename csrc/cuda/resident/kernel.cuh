// A whole request in one launch, with one block on each multiprocessor. Every block walks the instructions in
// order and runs its share of each. It waits only for earlier instructions, so no two wait for each other.
#pragma once

#include "../sampler.cuh"
#include "layers.cuh"
#include "vectors.cuh"

namespace bigru::cuda {

static_assert(kThreads == kSamplerThreads);

using Words = Four<unsigned>;

__device__ inline void prepare_memory(const ResidentArguments& a) {
  constexpr Words kPoisoned{{kPoison, kPoison, kPoison, kPoison}};
  const int me = blockIdx.x * kThreads + threadIdx.x, threads = a.blocks * kThreads, area = a.area_size / 4;
  Words* const areas = reinterpret_cast<Words*>(a.areas);
  if (a.first_step > 0) {
    // The last area holds the state, and is poison elsewhere.
    for (int i = me; i < area; i += threads) {
      areas[i] = areas[a.window * area + i];
      for (int step = 1; step <= a.steps; ++step) areas[step * area + i] = kPoisoned;
    }
    return;
  }
  for (int i = me; i < a.mail_size / 4; i += threads) {
    Words words = static_cast<const Words*>(a.host_mail)[i];
    for (unsigned& word : words.at)
      if (word == kPoison && 4 * i >= a.inputs_begin && 4 * i < a.inputs_end) word = kPlainNan;
    static_cast<Words*>(a.mail)[i] = words;
  }
  for (int i = me; i < a.zeroed_size / 4; i += threads) static_cast<Words*>(a.zeroed)[i] = {};
  for (Words* place = reinterpret_cast<Words*>(a.start_values) + me; place < areas + (a.steps + 1) * area;
       place += threads)
    *place = kPoisoned;
}

// The last blocks sample, since the shares of other instructions begin with the first.
template <class Visit>
__device__ inline void each_sampled_row(Visit visit) {
  const ResidentArguments& a = shared().arguments;
#pragma unroll 1
  for (int row = a.blocks - 1 - blockIdx.x; row < a.rows; row += a.blocks) visit(row);
}

// A token that the tables lack is a fault only if the row goes on.
__device__ inline void pass_on(int row, int step, int token) {
  post(token_of(row, step), token < shared().arguments.token_limit ? static_cast<float>(token) : 0.0f);
}

__device__ __noinline__ inline void feed_prompt(int row, int step) {
  const ResidentArguments& a = shared().arguments;
  const int position = a.first_step + step, token = a.prompts[row * a.prompt_length + position];
  pass_on(row, step, token);
  post(is_running(row, step), 1);
  if (token >= a.token_limit) store_now(&a.status->is_faulted, 1);
  if (a.sampler.counts && token < a.sampler.vocab && (position > 0 || !a.opens_with_bos))
    ++a.sampler.counts[row * a.sampler.vocab + token].in_prompt;
}

// A row that has ended goes on with the token 0, so that the rows that share its tiles need not wait.
__device__ __forceinline__ void next_token(int place, int step, int row) {
  const ResidentArguments& a = shared().arguments;
  const Record& record = a.sampler.records[row];
  const int position = a.first_step + step + 1, vocab = static_cast<int>(a.sampler.vocab);
  if (position < a.prompt_length && a.prompts[row * a.prompt_length + position] >= 0) {
    if (threadIdx.x == 0) feed_prompt(row, step + 1);
    return;
  }
  const Vector logits = Item(place, step, row, false).vector(1);
  float* const scratch = vocab <= a.stage_size ? shared().staged() : a.sampler.scratch + row * vocab;
  bool is_drawn = false;
  sample_row(
      shared().board, a.sampler, row, scratch,
      [&](int id, auto& values) { await(logits, id, kThreads, vocab, values); },
      [&](int token) { pass_on(row, step + 1, token), is_drawn = true; });
  __syncthreads();  // the board is free
  if (threadIdx.x != 0) return;
  const bool runs = record.finish == kRunning;
  if (!is_drawn) pass_on(row, step + 1, 0);
  post(is_running(row, step + 1), runs);
  if (record.finish == kFault || (runs && record.token >= a.token_limit)) store_now(&a.status->is_faulted, 1);
}

__device__ __forceinline__ void run(int place, int step) {
  const Instruction& instruction = shared().instructions()[place];
  switch (instruction.op) {
    case kLinear:
    case kGru:
    case kLstm:
      if (kWideTile << instruction.share.team_bits > kThreads) return run_layer<1>(instruction, place, step);
      return run_layer<kWideTile>(instruction, place, step);
    case kSample:
      return each_sampled_row([&](int row) { next_token(place, step, row); });
    case kSoftmax:
      return run_softmax(place, step);
    case kLayerNorm:
      return run_layer_norm(place, step);
    case kReduce:
      return run_reduce(place, step);
    case kDot:
      return run_contraction<false>(place, step);
    case kEnergy:
      return run_contraction<true>(place, step);
    default:
      return run_elementwise(place, step);
  }
}

// Blocks run ahead of the sampler, so they go by what it said a step earlier. All then stop at the same step.
__device__ inline bool is_needed(int step) {
  const ResidentArguments& a = shared().arguments;
  const bool may_have_ended = step > 1 && (a.sampler.eos_count || a.sampler.stop_count);
  const bool asks = may_have_ended && static_cast<int>(threadIdx.x) < a.rows;
  return __syncthreads_count(asks ? await(is_running(threadIdx.x, step - 1)) != 0 : !may_have_ended) > 0;
}

__global__ void __launch_bounds__(kThreads, 1) resident_kernel(const __grid_constant__ ResidentArguments a) {
  if (threadIdx.x < sizeof a / sizeof(Index))
    reinterpret_cast<Index*>(&shared().arguments)[threadIdx.x] =
        reinterpret_cast<const Index*>(&a)[threadIdx.x];
  prepare_memory(a);
  synchronize_grid();
  for (unsigned i = threadIdx.x; i < a.ends[2] * sizeof(Instruction) / sizeof(Words); i += kThreads)
    reinterpret_cast<Words*>(shared().instructions())[i] = reinterpret_cast<const Words*>(a.table)[i];
  if (a.first_step == 0 && a.steps > 0 && threadIdx.x == 0)
    each_sampled_row([](int row) { feed_prompt(row, 0); });

#pragma unroll 1
  for (int step = a.first_step == 0 ? -1 : 0; step < a.steps && is_needed(step); ++step) {
    const int section = step < 0 ? 0 : a.first_step + step == 0 && a.ends[1] > a.ends[0] ? 1 : 2;
#pragma unroll 1
    for (int place = section ? a.ends[section - 1] : 0; place < a.ends[section]; ++place) {
      const Share& share = shared().instructions()[place].share;
      if (blockIdx.x - share.first_block < static_cast<unsigned>(share.blocks)) run(place, max(step, 0));
    }
  }
  if (a.steps == 0) return;
  __syncthreads();
  each_sampled_row([&](int row) {
    if (threadIdx.x < sizeof(Record) / sizeof(Index))
      reinterpret_cast<Index*>(a.host_records + row)[threadIdx.x] =
          reinterpret_cast<Index*>(a.sampler.records + row)[threadIdx.x];
  });
}

}  // namespace bigru::cuda
