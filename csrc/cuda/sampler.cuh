// The fused sampler: bias, penalties, filters, the Philox draw and the row's bookkeeping in one launch.
// The rules are those of Request in bigru_rt/_backends/interface.py.
#pragma once

#include "selection.cuh"

namespace bigru::cuda {

constexpr double kTopPSlack = 1e-9;
constexpr int kAhead = 8;  // loads in flight for each thread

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
#pragma unroll 1
  for (Index i = 0; i < a.eos_count; ++i) found |= a.eos[i] == id;
  return found;
}

// The _rn intrinsics stop the compiler from fusing roundings that the CPU keeps apart.
__device__ __noinline__ inline float repeated(float x, int times, float penalty) {
#pragma unroll 1
  for (int i = 0; i < times; ++i) x = x > 0 ? x / penalty : __fmul_rn(x, penalty);
  return x;
}

// What the rules do to a thread's next logits. It is worked out before they are read, since they come late.
struct Adjustments {
  __device__ Adjustments(const SamplerArguments& a, Index row, const Settings& s, int first) {
    const int vocab = static_cast<int>(a.vocab);
    if (a.counts) {
      const Counts* const of_row = a.counts + row * vocab;
      Counts counts[kAhead] = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        if (first + i * kSamplerThreads < vocab) counts[i] = of_row[first + i * kSamplerThreads];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const auto [in_prompt, in_output] = counts[i];
        if (in_output)
          penalties[i] = s.presence_penalty + __fmul_rn(static_cast<float>(in_output), s.frequency_penalty);
        seen[i] = in_prompt + in_output;
      }
    }
    if (!a.bias.data && s.position >= s.min_new_tokens) return;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int id = min(first + i * kSamplerThreads, vocab - 1);
      if (a.bias.data) biases[i] = element(a.bias, row, id);
      if (s.position < s.min_new_tokens && is_eos(a, id)) biases[i] = -INFINITY;
    }
  }

  __device__ void apply(const Settings& s, float (&logits)[kAhead]) const {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) logits[i] = biases[i] == -INFINITY ? -INFINITY : logits[i] + biases[i];
    if (s.repetition_penalty != 1) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        if (seen[i])
          logits[i] = repeated(logits[i], s.flags & kCompoundRepetition ? seen[i] : 1, s.repetition_penalty);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) logits[i] -= penalties[i];
  }

  float biases[kAhead] = {}, penalties[kAhead] = {};
  int seen[kAhead] = {};
};

// Writes the row's logits after bias, bans and penalties, and returns the best key that this thread saw.
template <class Read>
__device__ inline Key adjust(const SamplerArguments& a, Index row, const Settings& s, float* scratch,
                             Read read) {
  const int vocab = static_cast<int>(a.vocab);
  float best = -INFINITY;
  int best_id = 0;
  bool has_nan = false;
#pragma unroll 1
  for (int first = threadIdx.x; first < vocab; first += kAhead * kSamplerThreads) {
    const Adjustments adjustments(a, row, s, first);
    float logits[kAhead];
    read(first, logits);
    adjustments.apply(s, logits);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int id = first + i * kSamplerThreads;
      if (id >= vocab) break;
      scratch[id] = logits[i];
      has_nan |= logits[i] != logits[i];
      if (logits[i] > best) best = logits[i], best_id = id;
    }
  }
  return key_of(has_nan ? NAN : best, best_id);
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

// The mass that a prefix must reach for top_p.
__device__ inline Mass top_p_goal(const Settings& s, Mass total) {
  const double share = s.top_p * static_cast<double>(total);
  if (s.flags & kTopPMustExceed) return static_cast<Mass>(share * (1 + kTopPSlack)) + 1;
  return larger(static_cast<Mass>(ceil(share * (1 - kTopPSlack))), 1);
}

// The mass, summed in id order, that the drawn token is the first to reach.
__device__ inline Mass drawn_goal(double uniform, Mass total) {
  const Mass below = static_cast<Mass>(uniform * static_cast<double>(total));
  return below < total ? below + 1 : total;
}

// The nominees hold the best k. It gives the token -1 if the filters leave none.
__device__ inline Draw draw_nominee(Board& board, int k, const Weigher& weigher, const Settings& s) {
  const Jury jury(board);
  const Tally ahead = k < jury.count || s.top_p < 1 ? jury.ahead(board) : Tally{0, 0};
  const Mass own = jury.speaks ? board.masses[jury.nominee] : 0;
  if (jury.speaks && ahead.count == min(k, jury.count) - 1) board.total = ahead.mass + own;
  if (threadIdx.x == 0) board.result = 0;
  const bool passes =
      jury.speaks && ahead.count < k && (s.min_p <= 0 || weigher.weight(value_of(jury.key)) >= s.min_p);
  __syncthreads();
  const bool is_kept = passes && (!(s.top_p < 1) || ahead.mass < top_p_goal(s, board.total));
  if (jury.speaks) board.kept_masses[jury.nominee] = is_kept ? own : 0;
  const int kept = __syncthreads_count(is_kept);

  if (jury.has_work) {
    Mass before = 0, total = 0;
    jury.each([&](int other) {
      const Mass mass = board.kept_masses[other];
      total += mass;
      if (id_of(board.keys[other]) < id_of(jury.key)) before += mass;
    });
    before = jury.sum(before);
    const Mass goal = drawn_goal(board.uniform, jury.sum(total));
    if (is_kept && before < goal && goal <= before + own) board.result = jury.key;
  }
  __syncthreads();
  return {board.result ? id_of(board.result) : -1, kept};
}

// The same for a pool of any size.
__device__ inline Draw draw_from_pool(Board& board, Pool pool, Key best, const Weigher& weigher,
                                      const Settings& s) {
  const auto one = [](Key) { return Mass{1}; };
  if (s.top_k > 0 && s.top_k < pool.vocab) {
    const int count = tally(board, pool, 0, 0, pool.vocab, one).count;
    if (count > s.top_k) {
      const Key cut = find_cut(board, pool, best, count, s.top_k, one);
      pool.floor = larger(pool.floor, s.flags & kTopKKeepsTies ? cut & ~kIdMask : cut);
    }
  }
  if (s.top_p < 1) {
    const Tally all = tally(board, pool, 0, 0, pool.vocab, weigher);
    const Mass goal = top_p_goal(s, all.mass);
    if (goal <= all.mass)
      pool.floor = larger(pool.floor, find_cut(board, pool, best, all.count, goal, weigher));
  }

  Tally mine{0, 0};
  Key worst = 0;
  pool.each([&](Key key) {
    const float weight = weigher.weight(value_of(key));
    if (weight >= s.min_p) mine.mass += weigher.mass(weight), ++mine.count, worst = larger(worst, ~key);
  });
  if (s.min_p > 0) pool.floor = ~block_max(board, worst);
  const Tally kept = block_sum(board, mine);
  return {find_id(board, pool, kept.count, drawn_goal(board.uniform, kept.mass), weigher), kept.count};
}

// `best` is finite, and the board's counts are 0.
__device__ inline Draw draw(Board& board, Pool pool, Key thread_best, Key best, const Settings& s) {
  const Weigher weigher = weigher_for(value_of(best), s.temperature, pool.vocab);
  const int k = s.top_k > 0 && s.top_k < pool.vocab ? static_cast<int>(s.top_k) : pool.vocab;
  if (k <= kFinalists && pool.vocab > kFinalists) pool.floor = floor_for(board, thread_best, k);
  const bool are_few =
      k <= kFinalists && !(s.flags & kTopKKeepsTies) && nominate_all(board, pool, thread_best, weigher);
  const Draw drawn =
      are_few ? draw_nominee(board, k, weigher, s) : draw_from_pool(board, pool, best, weigher, s);
  return {drawn.token < 0 ? id_of(best) : drawn.token, drawn.kept};
}

// log_softmax of the logits as the step gave them.
template <class Read>
__device__ inline float logprob(Board& board, int vocab, int token, Read read) {
  const auto each = [&](auto visit) {
#pragma unroll 1
    for (int first = threadIdx.x; first < vocab; first += kAhead * kSamplerThreads) {
      float logits[kAhead];
      read(first, logits);
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        if (first + i * kSamplerThreads < vocab) visit(logits[i], first + i * kSamplerThreads);
    }
  };
  Key mine = 0;
  each([&](float logit, int id) { mine = larger(mine, key_of(logit, id)); });
  const float best = value_of(block_max(board, mine));
  if (!(fabsf(best) < INFINITY)) return NAN;
  const Weigher weigher = weigher_for(best, 1.0f, vocab);
  Mass mass = 0;
  each([&](float logit, int) { mass += weigher.mass(weigher.weight(logit)); });
  const float total = static_cast<float>(block_sum(board, {mass, 0}).mass) / weigher.unit;
  float drawn[1];
  read(token, drawn);
  return (drawn[0] - best) - logf(total);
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

// `read(id, logits)` fills an array with every kSamplerThreads-th logit from that id on, as far as they go.
// Thread 0 calls `announce(token)` as soon as it is known, and then brings the record up to date.
template <class Read, class Announce>
__device__ inline void sample_row(Board& board, const SamplerArguments& a, Index row, float* scratch,
                                  Read read, Announce announce) {
  Record& record = a.records[row];
  // The record is written only after a barrier, so the whole block reads the same.
  const Settings s = record.settings;
  const Index drawn = record.drawn;
  const bool step_faulted = record.fault_code != 0;
  if (record.finish != kRunning) return;

  // This much is done while the logits may still be on their way.
  __syncthreads();  // the board has been read
  if (threadIdx.x == kSamplerThreads - 1 && s.temperature > 0)
    board.count = board.leader_count = 0, board.uniform = uniform(s);
  const Key thread_best = adjust(a, row, s, scratch, read), best = block_max(board, thread_best);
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
    chosen = draw(board, Pool{scratch, static_cast<int>(a.vocab)}, thread_best, best, s);
  if (threadIdx.x == 0) announce(chosen.token);
  const float chance =
      a.wants_logprobs ? logprob(board, static_cast<int>(a.vocab), chosen.token, read) : 0.0f;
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

__global__ void __launch_bounds__(kSamplerThreads, 1)
    sampler_kernel(const __grid_constant__ DrawArguments a) {
  __shared__ Board board;
  const auto read = [&](int id, auto& values) {
#pragma unroll
    for (float& value : values) {
      value = id < a.sampler.vocab ? element(a.logits, blockIdx.x, id) : 0.0f;
      id += kSamplerThreads;
    }
  };
  sample_row(board, a.sampler, blockIdx.x, a.sampler.scratch + blockIdx.x * a.sampler.vocab, read,
             [](int) {});
}

}  // namespace bigru::cuda
