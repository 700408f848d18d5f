// All of a program's weights, in the forms that its instructions read.
#pragma once

#include <map>
#include <set>

#include "cpu/screen.h"
#include "program/ops.h"

namespace bigru {

// One instruction's weights.
struct Weights {
  std::vector<const Matrix*> main;  // the layer, each direction's recurrent matrix, or each group's filters
  std::vector<const Matrix*> projections;  // for each direction of a projected LSTM
  std::vector<const Matrix*> inputs;  // for each direction, if a recurrent layer does its input's product
  const float *bias = nullptr, *input_bias = nullptr;
  const Screen* screen = nullptr;
  bool depthwise = false;
  Index bytes = 0;  // of the matrices
};

class ModelWeights {
 public:
  // The program must be valid.
  void load(const Program& program, const Kernels& kernels, Format format);

  const Weights& operator[](Index instruction) const { return instructions_[instruction]; }
  // Of all the matrices, and the screens.
  Index bytes() const;
  Index patch_scratch_bytes() const { return scratch_bytes(deepest_copied_); }

  // Whether nothing reads the constant any more, and recover() can give it back. Its owner may then free it.
  bool replaces(Index constant) const { return replaced_.contains(constant); }
  void recover(Index constant, float* values) const;

 private:
  // A constant is cut along its first axis into `parts` matrices.
  struct Packing {
    Index constant, parts;
    int gates;
    Format format;
    auto operator<=>(const Packing&) const = default;
  };

  Weights plan(const Program& program, const Instruction& instruction, bool screened);
  std::vector<const Matrix*> plan_matrices(const Program& program, Packing packing, Weights& user);
  const Screen* screen_of(const Program& program, Index constant);
  void pack(const Program& program);
  void find_replaced(const Program& program);

  const Kernels* kernels_ = nullptr;
  Format format_ = Format::Float32;
  std::map<Packing, std::vector<Packed>> packed_;
  std::map<Index, Packing> exact_;  // where each constant lies in float32
  Storage<std::uint32_t> words_;    // of all of them, so that only the last huge page has room to spare
  std::map<Index, std::unique_ptr<Screen>> screens_;  // null where a layer gets none
  std::set<Index> in_buffers_, replaced_;             // constants
  std::vector<Weights> instructions_;                 // of all sections
  Index deepest_copied_ = 0;  // the most inputs that a kernel rounds or gathers for one row
};

}  // namespace bigru
