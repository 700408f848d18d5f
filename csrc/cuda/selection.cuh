// Finding, without a sort, where a ranked vocabulary first reaches some mass. One block serves one row.
// Every function that takes a Board is called by the whole block, and gives each thread the same result.
#pragma once

#include "products.cuh"

namespace bigru::cuda {

constexpr int kSamplerThreads = 512;
constexpr int kFinalists = 128;  // this few are ranked by comparing every pair
constexpr int kGroup = kSamplerThreads / kFinalists;
constexpr int kIdBits = 24;

// A logit's order-preserving bits above its id's complement: keys are distinct, and a higher one ranks first.
using Key = unsigned long long;
// Masses are fixed-point, so a sum does not depend on the order in which threads arrive.
using Mass = unsigned long long;

constexpr Key kIdMask = (Key{1} << kIdBits) - 1;
constexpr Key kLowestFinite = Key{0x00800000} << kIdBits;

// NaN ranks above everything, and -0 equals +0.
__device__ inline Key key_of(float value, int id) {
  const unsigned bits = __float_as_uint(value == 0 ? 0.0f : value);
  const unsigned ordered = value != value ? 0xFFFFFFFFu : bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key{ordered} << kIdBits | (kIdMask - id);
}

__device__ inline float value_of(Key key) {
  const unsigned ordered = static_cast<unsigned>(key >> kIdBits);
  return __uint_as_float(ordered >> 31 ? ordered & 0x7FFFFFFFu : ~ordered);
}

__device__ inline int id_of(Key key) { return static_cast<int>(kIdMask - (key & kIdMask)); }
__device__ inline Key larger(Key a, Key b) { return a > b ? a : b; }

struct Tally {
  Mass mass;
  int count;
};

// The block's shared memory.
struct Board {
  Tally partial[kSamplerThreads / kWarp];
  Key keys[kSamplerThreads];
  Mass masses[kSamplerThreads], kept_masses[kSamplerThreads];
  Four<unsigned> maxima[kFinalists / 4];
  short leaders[kSamplerThreads];
  Key result;
  Mass total;
  double uniform;
  int count, leader_count;
};

constexpr int kSamplerWarps = kSamplerThreads / kWarp;

template <int kLanes>
__device__ inline Tally lane_sum(Tally mine) {
#pragma unroll
  for (int offset = kLanes / 2; offset > 0; offset /= 2) {
    mine.mass += __shfl_xor_sync(kWholeWarp, mine.mass, offset);
    mine.count += __shfl_xor_sync(kWholeWarp, mine.count, offset);
  }
  return mine;
}

// Gives each thread some warp's, so that any kSamplerWarps lanes in a row hold them all.
__device__ inline Tally exchange(Board& board, Tally of_warp) {
  __syncthreads();  // the last exchange has been read
  if (threadIdx.x % kWarp == 0) board.partial[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  return board.partial[threadIdx.x % kSamplerWarps];
}

__device__ inline Tally block_sum(Board& board, Tally mine) {
  return lane_sum<kSamplerWarps>(exchange(board, lane_sum<kWarp>(mine)));
}

__device__ inline Key lane_max(Key mine) {
  const unsigned own = static_cast<unsigned>(mine >> 32), high = warp_max(own);
  return Key{high} << 32 | warp_max(own == high ? static_cast<unsigned>(mine) : 0);
}

__device__ inline Key block_max(Board& board, Key mine) {
  return lane_max(exchange(board, {lane_max(mine), 0}).mass);
}

__device__ inline void clear(Board& board) {
  __syncthreads();  // the last result has been read
  if (threadIdx.x == 0) board.count = 0, board.result = 0;
  __syncthreads();
}

__device__ inline void nominate(Board& board, Key key, Mass mass) {
  const int place = atomicAdd(&board.count, 1);
  if (place < kSamplerThreads) board.keys[place] = key, board.masses[place] = mass;
}

// Compares every pair of nominees, with as many threads for each as there are.
struct Jury {
  __device__ explicit Jury(const Board& board) : count(min(board.count, kSamplerThreads)) {
    const int bits = count <= kSamplerThreads / 8   ? 3
                     : count <= kSamplerThreads / 4 ? 2
                                                    : count <= kSamplerThreads / 2;
    size = 1 << bits, nominee = threadIdx.x >> bits, seat = threadIdx.x & (size - 1);
    key = nominee < count ? board.keys[nominee] : 0;
    speaks = key && seat == 0;
    has_work = static_cast<int>(threadIdx.x / kWarp * kWarp) >> bits < count;
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll 4
    for (int other = key ? seat : count; other < count; other += size) visit(other);
  }

  template <class T>
  __device__ T sum(T mine) const {
#pragma unroll
    for (int offset = 1; offset < 8; offset *= 2) {
      const T other = __shfl_xor_sync(kWholeWarp, mine, offset);
      if (offset < size) mine += other;
    }
    return mine;
  }

  // The nominees with a higher key.
  __device__ Tally ahead(const Board& board) const {
    Tally mine{0, 0};
    if (!has_work) return mine;
    each([&](int other) {
      const Mass mass = board.masses[other];
      if (board.keys[other] > key) mine.mass += mass, ++mine.count;
    });
    return {sum(mine.mass), sum(mine.count)};
  }

  int count, size, nominee, seat;
  Key key;
  bool speaks;    // one thread for each nominee
  bool has_work;  // the same for a whole warp
};

// The nominee at which the mass, summed from the highest key down, reaches `goal`; 0 if it never does.
__device__ inline Key crossing(Board& board, Mass goal) {
  __syncthreads();
  const Jury jury(board);
  const Mass ahead = jury.ahead(board).mass;
  if (jury.speaks && ahead < goal && goal <= ahead + board.masses[jury.nominee]) board.result = jury.key;
  __syncthreads();
  return board.result;
}

// The tokens that are still in the draw: those whose key is at least `floor`.
struct Pool {
  const float* values;
  int vocab;
  Key floor = kLowestFinite;

  // Visits this thread's share of the ids in [begin, end).
  template <class Visit>
  __device__ void each(int begin, int end, Visit visit) const {
#pragma unroll 4
    for (int id = begin + threadIdx.x; id < end; id += kSamplerThreads) {
      const Key key = key_of(values[id], id);
      if (key >= floor) visit(key);
    }
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
    each(0, vocab, visit);
  }
};

// The tokens in [begin, end) with a key of at least `low`.
template <class Weigh>
__device__ inline Tally tally(Board& board, const Pool& pool, Key low, int begin, int end, Weigh weigh) {
  Tally mine{0, 0};
  pool.each(begin, end, [&](Key key) {
    if (key >= low) mine.mass += weigh(key), ++mine.count;
  });
  return block_sum(board, mine);
}

// A floor that at least k tokens reach, given the best key that this thread has seen: the k-th best of the
// groups' maxima. For a small k, not many more tokens reach it.
__device__ inline Key floor_for(Board& board, Key thread_best, int k) {
  unsigned own = static_cast<unsigned>(thread_best >> kIdBits);
#pragma unroll
  for (int offset = 1; offset < kGroup; offset *= 2) own = max(own, __shfl_xor_sync(kWholeWarp, own, offset));
  own = own / kFinalists * kFinalists + threadIdx.x / kGroup;  // so that no two are equal
  if (threadIdx.x % kGroup == 0) board.maxima[threadIdx.x / kGroup / 4].at[threadIdx.x / kGroup % 4] = own;
  __syncthreads();
  int ahead = 0;
#pragma unroll
  for (int i = 0; i < kFinalists / 4; i += kGroup) {
    const Four<unsigned> others = board.maxima[i + threadIdx.x % kGroup];
    ahead += (others.at[0] > own) + (others.at[1] > own) + (others.at[2] > own) + (others.at[3] > own);
  }
#pragma unroll
  for (int offset = 1; offset < kGroup; offset *= 2) ahead += __shfl_xor_sync(kWholeWarp, ahead, offset);
  if (ahead == k - 1 && threadIdx.x % kGroup == 0)
    board.result = Key{own / kFinalists * kFinalists} << kIdBits;
  __syncthreads();
  return larger(board.result, kLowestFinite);
}

// Nominates the whole pool, and says whether the board holds it. Thread t has seen the ids t,
// t + kSamplerThreads and so on, so only those of the threads whose best reaches the floor are read again.
template <class Weigh>
__device__ inline bool nominate_all(Board& board, const Pool& pool, Key thread_best, Weigh weigh) {
  constexpr int kLoads = 4;
  if (pool.vocab <= kSamplerThreads) {
    if (thread_best >= pool.floor) nominate(board, thread_best, weigh(thread_best));
    __syncthreads();
    return true;
  }
  if (thread_best >= pool.floor)
    board.leaders[atomicAdd(&board.leader_count, 1)] = static_cast<short>(threadIdx.x);
  __syncthreads();
  const int rounds = (pool.vocab + kSamplerThreads - 1) / kSamplerThreads, bits = 32 - __clz(rounds - 1);
  const int places = board.leader_count << bits;
#pragma unroll 1
  for (int first = threadIdx.x; first < places; first += kLoads * kSamplerThreads) {
    int ids[kLoads];
    float values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int place = first + i * kSamplerThreads;
      ids[i] = place < places ? board.leaders[place >> bits] + (place & ((1 << bits) - 1)) * kSamplerThreads
                              : pool.vocab;
      values[i] = ids[i] < pool.vocab ? pool.values[ids[i]] : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (values[i] < value_of(pool.floor)) continue;
      const Key key = key_of(values[i], ids[i]);
      nominate(board, key, weigh(key));
    }
  }
  __syncthreads();
  return board.count <= kSamplerThreads;
}

// The last key of the shortest prefix that reaches `goal`, or 0. `count` tokens are in the pool.
// It halves the range that holds the cut until the rest can be ranked directly.
template <class Weigh>
__device__ inline Key find_cut(Board& board, const Pool& pool, Key best, int count, Mass goal, Weigh weigh) {
  constexpr int kRoundsByValue = 16;  // halving by value is quicker, but only halving by key must end
  Key low = pool.floor, high = best;
  if (count > kFinalists) {
    Key worst = 0;
    pool.each([&](Key key) { worst = larger(worst, ~key); });
    low = ~block_max(board, worst);
  }
  Tally above{0, 0};
  for (int round = 0; count - above.count > kFinalists && low < high; ++round) {
    Key middle = key_of(value_of(low) / 2 + value_of(high) / 2, 0) & ~kIdMask;
    if (round >= kRoundsByValue || middle <= low || middle > high) middle = high - (high - low) / 2;
    const Tally upper = tally(board, pool, middle, 0, pool.vocab, weigh);
    if (upper.mass >= goal) {
      low = middle, count = upper.count;
    } else {
      high = middle - 1, above = upper;
    }
  }
  clear(board);
  pool.each([&](Key key) {
    if (key >= low && key <= high) nominate(board, key, weigh(key));
  });
  return crossing(board, goal - above.mass);
}

// The id at which the mass, summed in id order, reaches `goal`, or -1. `count` tokens are in the pool.
template <class Weigh>
__device__ inline int find_id(Board& board, const Pool& pool, int count, Mass goal, Weigh weigh) {
  int begin = 0, end = pool.vocab;
  while (count > kFinalists && end - begin > 1) {
    const int middle = begin + (end - begin) / 2;
    const Tally left = tally(board, pool, 0, begin, middle, weigh);
    if (left.mass >= goal) {
      end = middle, count = left.count;
    } else {
      begin = middle, count -= left.count, goal -= left.mass;
    }
  }
  clear(board);
  pool.each(begin, end, [&](Key key) { nominate(board, kLowestFinite | (key & kIdMask), weigh(key)); });
  const Key found = crossing(board, goal);
  return found ? id_of(found) : -1;
}

}  // namespace bigru::cuda
