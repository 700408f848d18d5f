// Finding, without a sort, where a ranked vocabulary first reaches some mass. One block serves one row.
// Every function that takes a Board is called by the whole block, and gives each thread the same result.
#pragma once

#include "products.cuh"

namespace bigru::cuda {

constexpr int kSamplerThreads = 512;
constexpr int kFinalists = 128;  // this few are ranked by comparing every pair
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
  Mass masses[kFinalists];
  Key result;
  int count;
};

template <class Combine>
__device__ inline Tally reduce(Board& board, Tally mine, Combine combine) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2)
    mine = combine(mine, Tally{__shfl_xor_sync(kWholeWarp, mine.mass, offset),
                               __shfl_xor_sync(kWholeWarp, mine.count, offset)});
  __syncthreads();  // the last reduction has been read
  if (threadIdx.x % kWarp == 0) board.partial[threadIdx.x / kWarp] = mine;
  __syncthreads();
  Tally all = board.partial[0];
  for (int warp = 1; warp < kSamplerThreads / kWarp; ++warp) all = combine(all, board.partial[warp]);
  return all;
}

__device__ inline Tally block_sum(Board& board, Tally mine) {
  return reduce(board, mine, [](Tally a, Tally b) { return Tally{a.mass + b.mass, a.count + b.count}; });
}

__device__ inline Key block_max(Board& board, Key mine) {
  return reduce(board, {mine, 0}, [](Tally a, Tally b) { return Tally{larger(a.mass, b.mass), 0}; }).mass;
}

__device__ inline void clear(Board& board) {
  __syncthreads();  // the last result has been read
  if (threadIdx.x == 0) board.count = 0, board.result = 0;
  __syncthreads();
}

__device__ inline void nominate(Board& board, Key key, Mass mass) {
  const int place = atomicAdd(&board.count, 1);
  if (place < kFinalists) board.keys[place] = key, board.masses[place] = mass;
}

// The nominee at which the mass, summed from the highest key down, reaches `goal`; 0 if it never does.
__device__ inline Key crossing(Board& board, Mass goal) {
  __syncthreads();
  const int count = board.count < kFinalists ? board.count : kFinalists, me = threadIdx.x;
  if (me < count) {
    const Key key = board.keys[me];
    Mass ahead = 0;
#pragma unroll 8
    for (int other = 0; other < count; ++other) ahead += board.keys[other] > key ? board.masses[other] : 0;
    if (ahead < goal && goal <= ahead + board.masses[me]) board.result = key;
  }
  __syncthreads();
  return board.result;
}

// The tokens that are still in the draw: those whose key is at least `floor`.
struct Pool {
  const float* values;
  int vocab;
  Key floor = kLowestFinite;
  bool is_narrow = false;  // each thread then holds at most one token, in `own`
  Key own = 0;

  // Visits this thread's share of the ids in [begin, end).
  template <class Visit>
  __device__ void each(int begin, int end, Visit visit) const {
    if (is_narrow) {
      if (own >= floor && id_of(own) >= begin && id_of(own) < end) visit(own);
      return;
    }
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

// Keeps few more than the best k, given the best key that this thread has seen. Returns how many are left.
// At least k tokens reach the k-th best of the groups' maxima, and for a small k not many more do.
__device__ inline int narrow(Board& board, Pool& pool, Key thread_best, int k, bool keeps_ties) {
  constexpr int kGroup = kSamplerThreads / kFinalists;
  for (int offset = 1; offset < kGroup; offset *= 2)
    thread_best = larger(thread_best, __shfl_xor_sync(kWholeWarp, thread_best, offset));
  clear(board);
  if (threadIdx.x % kGroup == 0 && thread_best >= kLowestFinite) nominate(board, thread_best, 1);
  const Key kth = crossing(board, k);
  pool.floor = larger(pool.floor, keeps_ties ? kth & ~kIdMask : kth);

  clear(board);
  pool.each([&](Key key) {
    const int place = atomicAdd(&board.count, 1);
    if (place < kSamplerThreads) board.keys[place] = key;
  });
  __syncthreads();
  const int count = board.count;
  if (count <= kSamplerThreads) {
    pool.is_narrow = true;
    pool.own = static_cast<int>(threadIdx.x) < count ? board.keys[threadIdx.x] : 0;
  }
  return count;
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
