// The CPU kernels: raw pointers in, nothing checked, nothing allocated. One table for each instruction set.
// Every output has one fixed order of summation, whatever else the call computes.
#pragma once

#include <cstdint>

#include "program/function.h"

namespace bigru {

using Index = std::int64_t;

// The first four are the precisions that a model can ask for.
enum class Format {
  Float32,
  Bfloat16,
  Int8,
  Bfloat16Dot,    // the inputs are rounded to bfloat16 too
  Bfloat16Pairs,  // the same, by the processor's instruction for pairs of products
  // Not packed but [width][groups], for a layer that screening reads row by row:
  RowMajor,
  RowMajorBfloat16,
};

// Weights as `words[panels][groups][3][lanes]`. A word holds 1, 2 or 4 consecutive weights of one output.
// A vector holds `lanes` consecutive outputs, and a panel three vectors. In a recurrent matrix, the vectors
// are each gate of one block of `lanes` units, then each gate of the next block.
struct Matrix {
  Format format = Format::Float32;
  const std::uint32_t* words = nullptr;
  const float* scales = nullptr;  // [panels][3][lanes], for int8
  Index width = 0;                // outputs, or hidden units
  Index depth = 0;                // inputs
  Index groups = 0;
  Index panels = 0;
  Index padding = 0;  // vectors at the end of the last panel that hold no outputs
  bool finite = true;
};

// One input vector of a product, and where its result goes. No result overlaps anything that is read.
struct ProductRow {
  ProductRow() = default;  // kernels keep arrays of these, and fill only the front
  ProductRow(const float* x, const float* hidden, const float* addend, float* out,
             const float* memory = nullptr, float* memory_out = nullptr)
      : x(x), hidden(hidden), addend(addend), out(out), memory(memory), memory_out(memory_out) {}

  const float* x;       // [depth]
  const float* hidden;  // of a recurrent layer
  const float* addend;  // [width], or the input's side of a recurrent layer's gates
  float* out;           // [width]
  const float* memory;  // an LSTM's cell state [width], and where its next value goes
  float* memory_out;
};

constexpr Index kMaxPatchRows = 64;

// The part of a product that one call computes.
struct Patch {
  const ProductRow* rows;
  Index count;        // 1 to kMaxPatchRows
  Index first, last;  // panels; for a recurrent layer, blocks of units
  bool backwards;     // start with the weights that a forward sweep left in the cache
  void* scratch;      // scratch_bytes() of the deepest matrix that has bands, or rounds or gathers its inputs
  // If not null, the product of a recurrent layer's input, in the order of the matrix's vectors. It begins
  // with the first panel that the patch touches, and is aligned like a vector.
  float* input_sums = nullptr;
  Index pitch = 0;  // from one row's to the next's
  // For one row: the recurrent product of all the layer's panels, wherever `is_known` says so.
  const float* known_sums = nullptr;
  const bool* is_known = nullptr;
};

constexpr Index scratch_bytes(Index depth) { return (2 * kMaxPatchRows + 4) * (2 * depth + 128); }

// As in PyTorch, with the gates in its order. The last two are the plain RNN.
enum class Cell { Gru, Lstm, Tanh, Relu };

constexpr int gate_count(Cell cell) { return cell == Cell::Gru ? 3 : cell == Cell::Lstm ? 4 : 1; }

// Whether a recurrent matrix is multiplied in bands of this many outputs; see bands.h.
constexpr Index kBandOutputs = 96;
constexpr bool has_bands(const Matrix& m, Cell cell) {
  return m.format == Format::Float32 && m.depth == m.width && gate_count(cell) * m.width >= 3 * kBandOutputs;
}

// One direction of a recurrent layer.
struct RecurrentLayer {
  Cell cell;
  const Matrix* recurrent;
  const Matrix* input;  // null if the rows' addends or the patch hold the input's product already
  const float* bias;    // [gates * width]
};

struct Span {
  Index first, last;
};

// A convolution over channels-last windows. A row is one result: the maximum over a block of windows, of
// which its `x` is the corner. A patch has at most kMaxPatchRows windows.
struct Filter {
  const Matrix* weight;
  const Index* offsets;  // [depth]: where each input lies, from the window's corner
  Index run;             // this many inputs at a time lie side by side
  Index channels;        // and this many do in any image
  const float* bias;     // [width]
  Function activation;
  Index pool_height, pool_width;
  const Index* corners;  // [pool_height][pool_width]: where each window lies in its block
  const Span* inputs;    // [pool_height]: in these windows of every row, all other inputs are zero
};

// Two by two adjacent windows of a 3 x 3 convolution, or fewer at an image's edge.
struct Quad {
  const float* corner;
  float* out;
  Index out_down, out_across;  // from one result to the next
  Index height, width;         // in windows
};

struct QuadPatch {
  const Quad* quads;
  Index count;  // 1 to kMaxPatchRows
  Span panels;
  void* scratch;  // winograd_bytes()
};

// In floats: an odd number of cache lines, so that the rows of a tile do not share a cache set.
constexpr Index winograd_pitch(Index channels) { return ((channels + 15) / 16 | 1) * 16; }

// Room for the sums of a patch of whole tiles, a row of the filters and the inputs, with the widest vectors.
constexpr Index winograd_bytes(Index channels, Index quads) {
  constexpr Index kWidestPanel = 48, kPoints = 16;
  const Index sums = (kMaxPatchRows + 8) * (kPoints + 1) * kWidestPanel;
  const Index filters = 4 * (channels + 1) * kWidestPanel;
  const Index inputs = kPoints * (quads + 1) * winograd_pitch(channels);
  return (sums + filters + inputs) * Index{sizeof(float)};
}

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

// Several vectors: value i of vector v is at v * stride + i * step.
struct Block {
  float* data;
  Index stride, step;
};

struct Complex {
  float *real, *imag;

  // A transform of swapped parts, swapped again, is the inverse transform.
  Complex swapped() const { return {imag, real}; }
};

// Splits `run` interleaved transforms of radix * groups points into `radix` times as many of `groups` points.
struct FourierPass {
  Index radix, groups, run;
  Complex in, out;
  Complex roots;  // exp(-2 pi i j / (radix * groups)) is at j * root_step
  Index root_step;
};

struct Kernels {
  const char* name;
  Index lanes;
  int int8_offset;  // added to each int8 weight when it is packed
  int int8_groups;  // an int8 matrix is padded to a multiple of this many groups
  bool has_bfloat16_pairs;

  void (*linear)(const Matrix& weight, Function activation, const Patch& patch);
  // Fills patch.input_sums.
  void (*multiply)(const Matrix& weight, const Patch& patch);
  // The same with the recurrent product of one row. The patch counts panels.
  void (*multiply_state)(const RecurrentLayer& layer, const Patch& patch);
  // One step of each row.
  void (*step)(const RecurrentLayer& layer, const Patch& patch);
  // The rows are successive steps of one sequence, and the patch has all the units. There is no `input`.
  void (*steps)(const RecurrentLayer& layer, const Patch& patch);
  void (*convolve)(const Filter& filter, const Patch& patch);
  // Each output reads its own channel. The weight is float32, and its depth is the number of taps.
  void (*convolve_depthwise)(const Filter& filter, const Patch& patch);
  // For a float32 or bfloat16 filter. Returns a bit for each quad that met a value that is not finite, whose
  // results `convolve` must give instead.
  std::uint64_t (*convolve_quads)(const Filter& filter, const QuadPatch& patch);
  // Writes values that `linear` cannot exceed, or NaN. Activations get 8 bits a plane (1 or 2 planes).
  void (*upper_bounds)(const Bounds& bounds, int planes, const Patch& patch);
  // sums[i] = row ids[i] of a row-major matrix times x, with the very roundings of `linear`.
  void (*rescore)(const Matrix& weight, const float* x, const std::int32_t* ids, Index count, float* sums);

  // `operands` is the result, which may be one of the others, and then those that the function takes.
  void (*map)(Function function, Index vectors, Index width, const Block* operands);
  // Each vector's first NaN, or else its first largest or smallest value. x.step or x.stride is 1.
  void (*extremes)(bool largest, bool as_index, Index vectors, Index width, Block x, float* out);
  float (*sum)(const float* x, Index n);
  // out[n] = the sum over j < count of x[j * stride ...]. In float64, or long sequences would lose digits.
  void (*column_sums)(const float* x, Index stride, Index count, Index n, float* out);
  float (*dot)(const float* a, const float* b, Index n);
  // out[n] = sum over j < k of weights[j] * rows[j * stride ...].
  void (*mix_rows)(const float* weights, const float* rows, Index stride, Index k, Index n, float* out);
  // The sum of tanh(key + query) * energy.
  float (*energy)(const float* key, const float* query, const float* energy, Index n);
  // The same from exp(2 * key) and exp(2 * query), of which the second must be finite and not 0.
  float (*factored_energy)(const float* key, const float* query, const float* energy, Index n);
  void (*softmax)(const float* x, Index n, bool log, float* out);
  void (*layer_norm)(const float* x, Index n, float eps, float* out);
  void (*fourier_pass)(const FourierPass& pass);
  // out[j * count + v] = vectors[v][j * step]
  void (*interleave)(const float* const* vectors, Index count, Index n, Index step, float* out);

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
