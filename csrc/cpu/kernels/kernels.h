// The CPU kernels: raw pointers in, nothing checked, nothing allocated. One table for each instruction set.
// Every output has one fixed order of summation, whatever else the call computes.
#pragma once

#include <cstdint>

namespace bigru {

using Index = std::int64_t;

// clang-format off
enum class Function {
  Copy, Neg, Abs, Exp, Expm1, Log, Log1p, Sqrt, Tanh, Sigmoid, Relu, Erf, Sin, Cos, Floor, Trunc, Round, Log2,
  Add, Sub, Mul, Div, Pow, Min, Max, Eq, Ne, Lt, Le, Fmod,
  Where,
};
// clang-format on

enum class Format { Float32, Bfloat16, Int8 };

// Weights as `words[panels][groups][3][lanes]`. A word holds 1, 2 or 4 consecutive weights of one output.
// A panel's three vectors are consecutive outputs of a linear layer, or the gates r, z, n of `lanes` units.
struct Matrix {
  Format format = Format::Float32;
  const std::uint32_t* words = nullptr;
  const float* scales = nullptr;  // [panels][3][lanes], for int8
  Index width = 0;                // outputs, or hidden units
  Index depth = 0;                // inputs
  Index groups = 0;
  Index panels = 0;
  bool finite = true;
};

// One input vector of a product, and where its result goes. `out` overlaps nothing that is read.
struct ProductRow {
  const float* x;       // [depth]
  const float* hidden;  // [width], GRU only
  const float* addend;  // [width], or a GRU's input gates [3 * width]
  float* out;           // [width]
};

constexpr Index kMaxPatchRows = 64;

// The part of a product that one call computes.
struct Patch {
  const ProductRow* rows;
  Index count;  // 1 to kMaxPatchRows
  Index first_panel, last_panel;
  bool backwards;  // start with the panels that a forward sweep left in the cache
  void* scratch;   // scratch_bytes() of the deepest matrix, for int8
};

constexpr Index scratch_bytes(Index depth) { return (2 * kMaxPatchRows + 2) * (2 * depth + 128); }

// What bounds a float32 layer from above; see docs/screening.md.
struct Bounds {
  const float* balance;  // [depth]: powers of two; x is multiplied by them, and the rest divided
  Matrix centred;        // int8: the weights less their mean row
  const float* mean;     // [depth]
  const float* error;    // [panels * 3 * lanes]: multiplies |x|
  const float* norm;     // [panels * 3 * lanes]: multiplies |x - quantised x|
};

struct Range {
  float low;  // the least value above -inf, or +inf
  float high;
  bool has_nan;
};

struct Kernels {
  const char* name;
  Index lanes;
  int int8_offset;  // added to each int8 weight when it is packed
  int int8_groups;  // an int8 matrix is padded to a multiple of this many groups

  void (*linear)(const Matrix& weight, Function activation, const Patch& patch);
  // `input` may be null; bias is [3 * width].
  void (*gru)(const Matrix& recurrent, const Matrix* input, const float* bias, const Patch& patch);
  // Writes values that `linear` cannot exceed, or NaN. Activations get 8 bits a plane (1 or 2 planes).
  void (*upper_bounds)(const Bounds& bounds, int planes, const Patch& patch);
  // sums[i] = row ids[i] of weight [.., depth] times x, with the very roundings of `linear`.
  void (*rescore)(const float* weight, Index depth, const float* x, const std::int32_t* ids, Index count,
                  float* sums);

  // The operands that the function does not take are not read. `out` may be one of them.
  void (*map)(Function function, const float* a, const float* b, const float* c, Index n, float* out);
  float (*sum)(const float* x, Index n);
  float (*dot)(const float* a, const float* b, Index n);
  // out[n] = sum over j < k of weights[j] * rows[j * stride ...].
  void (*mix_rows)(const float* weights, const float* rows, Index stride, Index k, Index n, float* out);
  // The sum of tanh(key + query) * energy.
  float (*energy)(const float* key, const float* query, const float* energy, Index n);
  // The same from exp(2 * key) and exp(2 * query), of which the second must be finite and not 0.
  float (*factored_energy)(const float* key, const float* query, const float* energy, Index n);
  void (*softmax)(const float* x, Index n, bool log, float* out);
  void (*layer_norm)(const float* x, Index n, float eps, float* out);

  Range (*range)(const float* x, Index n);
  // The sum of exp((x - best) / temperature), to float32 accuracy. The terms go to `out` unless it is null.
  double (*exponentiate)(const float* x, Index n, float best, float temperature, float* out);
  // The maxima of `groups` disjoint sets that cover x; groups is a positive multiple of 64. Returns whether x
  // has NaN.
  bool (*group_maxima)(const float* x, Index n, Index groups, float* maxima);
  // The weight of the values >= floor, summed in float64; their number if `weights` is null.
  double (*mass)(const float* x, const float* weights, Index n, float floor);
  // The places of the values in [low, high], in order. `ids` has room for n + lanes.
  Index (*collect)(const float* x, Index n, float low, float high, std::int32_t* ids);
  // Zeroes the weights that are below `least` or whose value is below `floor`; returns how many others
  // remain.
  Index (*filter)(const float* x, float* weights, Index n, float floor, float least);
};

}  // namespace bigru
