// The fused sampler: bias, penalties, filters, the Philox draw and the row's bookkeeping in one launch.
// The rules are those of Request in bigru_rt/_backends/interface.py.
#pragma once

#include "selection.cuh"

namespace bigru::cuda {

constexpr double kTopPSlack = 1e-9;
constexpr int kLargestNarrowK = 100;

// Philox4x32-10.
__device__ inline double uniform(const Settings& s) {
  using Word = std::uint32_t;
  const auto position = static_cast<std::uint64_t>(s.position);
  Word c0 = Word(position), c1 = Word(position >> 32), c2 = Word(s.stream), c3 = Word(s.stream >> 32);
  Word k0 = Word(s.seed), k1 = Word(s.seed >> 32);
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    const std::uint64_t a = std::uint64_t{0xD2511F53u} * c0, b = std::uint64_t{0xCD9E8D57u} * c2;
    c0 = Word(b >> 32) ^ c1 ^ k0, c1 = Word(b), c2 = Word(a >> 32) ^ c3 ^ k1, c3 = Word(a);
  }
  return static_cast<double>((std::uint64_t{c0} << 32 | c1) >> 11) * 0x1p-53;
}

__device__ inline bool is_eos(const SamplerArguments& a, int id) {
  bool found = false;
  for (Index i = 0; i < a.eos_count; ++i) found |= a.eos[i] == id;
  return found;
}

// The _rn intrinsics stop the compiler from fusing roundings that the CPU keeps apart.
__device__ inline float penalised(float x, Counts counts, const Settings& s) {
  const int seen = counts.in_prompt + counts.in_output;
  const int times = s.flags & kCompoundRepetition ? seen : seen > 0;
#pragma unroll 1
  for (int i = 0; i < times; ++i) x = x > 0 ? x / s.repetition_penalty : __fmul_rn(x, s.repetition_penalty);
  if (counts.in_output == 0) return x;
  return x - (s.presence_penalty + __fmul_rn(static_cast<float>(counts.in_output), s.frequency_penalty));
}

// Writes the row's logits after bias, bans and penalties, and returns the best key that this thread saw.
__device__ inline Key adjust(const SamplerArguments& a, Index row, const Settings& s) {
  constexpr int kAhead = 4;  // loads in flight for each thread
  const bool bans_eos = s.position < s.min_new_tokens;
  const int vocab = static_cast<int>(a.vocab);
  Key best = 0;
  for (int first = threadIdx.x; first < vocab; first += kAhead * kSamplerThreads) {
    float logits[kAhead], bias[kAhead];
    Counts counts[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int id = first + i * kSamplerThreads < vocab ? first + i * kSamplerThreads : first;
      logits[i] = element(a.logits, row, id);
      bias[i] = a.bias ? a.bias[row * vocab + id] : 0.0f;
      counts[i] = a.counts ? a.counts[row * vocab + id] : Counts{0, 0};
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int id = first + i * kSamplerThreads;
      if (id >= vocab) break;
      const bool is_banned = bias[i] == -INFINITY || (bans_eos && is_eos(a, id));
      const float x = is_banned ? -INFINITY : penalised(logits[i] + bias[i], counts[i], s);
      a.scratch[row * vocab + id] = x;
      best = larger(best, key_of(x, id));
    }
  }
  return best;
}

// exp((logit - best) / temperature), scaled so that a whole vocabulary's sum fits in 63 bits.
struct Weigher {
  __device__ float weight(float logit) const { return expf((logit - best) / temperature); }
  __device__ Mass mass(float weight) const { return static_cast<Mass>(weight * unit + 0.5f); }
  __device__ Mass operator()(Key key) const { return mass(weight(value_of(key))); }

  float best, temperature, unit;
};

__device__ inline Weigher weigher_for(float best, float temperature, int vocab) {
  return {best, temperature, static_cast<float>(Mass{1} << (30 + __clz(vocab)))};
}

struct Draw {
  int token, kept;
};

// `best` is finite.
__device__ inline Draw draw(Board& board, Pool pool, Key thread_best, Key best, const Settings& s) {
  const auto one = [](Key) { return Mass{1}; };
  const Weigher weigher = weigher_for(value_of(best), s.temperature, pool.vocab);
  if (s.top_k > 0 && s.top_k < pool.vocab) {
    const bool keeps_ties = s.flags & kTopKKeepsTies;
    const int k = static_cast<int>(s.top_k);
    const int count = k <= kLargestNarrowK ? narrow(board, pool, thread_best, k, keeps_ties)
                                           : tally(board, pool, 0, 0, pool.vocab, one).count;
    if (count > k) {
      const Key cut = find_cut(board, pool, best, count, k, one);
      pool.floor = larger(pool.floor, keeps_ties ? cut & ~kIdMask : cut);
    }
  }
  if (s.top_p < 1) {
    const Tally all = tally(board, pool, 0, 0, pool.vocab, weigher);
    const double share = s.top_p * static_cast<double>(all.mass);
    const Mass goal = s.flags & kTopPMustExceed ? static_cast<Mass>(share * (1 + kTopPSlack)) + 1
                                                : static_cast<Mass>(ceil(share * (1 - kTopPSlack)));
    if (goal <= all.mass)
      pool.floor = larger(pool.floor, find_cut(board, pool, best, all.count, larger(goal, 1), weigher));
  }

  Tally mine{0, 0};
  Key worst = 0;
  pool.each([&](Key key) {
    const float weight = weigher.weight(value_of(key));
    if (weight >= s.min_p) mine.mass += weigher.mass(weight), ++mine.count, worst = larger(worst, ~key);
  });
  if (s.min_p > 0) pool.floor = ~block_max(board, worst);
  const Tally kept = block_sum(board, mine);
  const Mass below = static_cast<Mass>(uniform(s) * static_cast<double>(kept.mass));
  const int token = find_id(board, pool, kept.count, below < kept.mass ? below + 1 : kept.mass, weigher);
  return {token < 0 ? id_of(best) : token, kept.count};
}

// log_softmax of the logits as the step gave them.
__device__ inline float logprob(Board& board, const SamplerArguments& a, Index row, int token) {
  const int vocab = static_cast<int>(a.vocab);
  Key mine = 0;
  for (int id = threadIdx.x; id < vocab; id += kSamplerThreads)
    mine = larger(mine, key_of(element(a.logits, row, id), id));
  const float best = value_of(block_max(board, mine));
  if (!(fabsf(best) < INFINITY)) return NAN;
  const Weigher weigher = weigher_for(best, 1.0f, vocab);
  Mass mass = 0;
  for (int id = threadIdx.x; id < vocab; id += kSamplerThreads)
    mass += weigher.mass(weigher.weight(element(a.logits, row, id)));
  const float total = static_cast<float>(block_sum(board, {mass, 0}).mass) / weigher.unit;
  return (element(a.logits, row, token) - best) - logf(total);
}

// Appends the token to the row's recent ones, and says whether they now end with a stop sequence.
__device__ inline bool completes_stop(const SamplerArguments& a, Index row, int token) {
  if (a.stop_count == 0) return false;
  const Index n = a.stop_length;
  Index* recent = a.recent + row * n;
  for (Index i = 1; i < n; ++i) recent[i - 1] = recent[i];
  recent[n - 1] = token;
  for (const Index* stop = a.stops; stop < a.stops + a.stop_count * n; stop += n) {
    bool matches = stop[n - 1] == token;
    for (Index i = 0; matches && i < n - 1; ++i) matches = stop[i] < 0 || stop[i] == recent[i];
    if (matches) return true;
  }
  return false;
}

__global__ void __launch_bounds__(kSamplerThreads) sampler_kernel(SamplerArguments a) {
  __shared__ Board board;
  const Index row = blockIdx.x;
  Record& record = a.records[row];
  // The record is written only after a barrier, so the whole block reads the same.
  const Settings s = record.settings;
  const Index drawn = record.drawn;
  const bool step_faulted = record.fault_code != 0;
  if (record.finish != kRunning) return;

  const Key thread_best = adjust(a, row, s), best = block_max(board, thread_best);
  const float top = value_of(best);
  if (step_faulted || !(top > -INFINITY)) {
    if (threadIdx.x == 0) {
      record.finish = kFault;
      record.cause = step_faulted ? kNotedByStep : top != top ? kNan : kAllBanned;
    }
    return;
  }
  Draw chosen{id_of(best), 1};
  if (s.temperature > 0 && top < INFINITY)
    chosen = draw(board, Pool{a.scratch + row * a.vocab, static_cast<int>(a.vocab)}, thread_best, best, s);
  const float chance = a.wants_logprobs ? logprob(board, a, row, chosen.token) : 0.0f;
  if (threadIdx.x != 0) return;

  const bool ends = is_eos(a, chosen.token);
  const bool stops = completes_stop(a, row, chosen.token) && s.position >= s.min_new_tokens;
  if (a.counts) ++a.counts[row * a.vocab + chosen.token].in_output;
  record.settings.position = s.position + 1;
  record.token = record.tokens[drawn % kWindow] = chosen.token;
  record.logprobs[drawn % kWindow] = chance;
  record.drawn = drawn + 1;
  record.kept = chosen.kept;
  record.finish = ends ? kEos : stops ? kStop : drawn + 1 >= s.max_new_tokens ? kLength : kRunning;
}

}  // namespace bigru::cuda
