// A checked program with its packed weights. It never changes, so any number of threads may use it.
#pragma once

#include <atomic>
#include <map>

#include "cpu/screen.h"

namespace bigru {

// One instruction's weights.
struct Weights {
  const Matrix* main[2] = {};  // the layer, or each direction's recurrent matrix
  const Matrix* input = nullptr;
  const float* bias = nullptr;
  const Screen* screen = nullptr;
  Index step_bytes = 0;  // of the matrices
};

// A GRU reads a token's gates where they lie: a copy would have to travel between the cores' caches.
struct GateTable {
  const float* first = nullptr;  // null if the operand holds the gates themselves
  Index stride = 0, lines = 0;

  const float* gates(const float* operand) const {
    if (!first) return operand;
    const float index = *operand;  // it was checked, but a malformed program can overwrite it
    return first + (is_index(index, lines) ? static_cast<Index>(index) * stride : 0);
  }
};

// One sequence of a GRU layer, with both its directions.
struct Sequence {
  const float *gates, *initial;
  float* out;
  Index gates_stride, out_stride, length;
  GateTable table;
};

// The memory of one call. The next call reuses it, so that a warm request hardly allocates.
struct Workspace {
  std::map<std::vector<Index>, std::shared_ptr<const Layout>> layouts;
  std::vector<Storage<float>> scratch;   // for each row of a chunk
  std::vector<Storage<char>> quantized;  // for each thread
  std::vector<Sampler> samplers;         // for each thread
  std::vector<Row> rows;                 // of generate()
  std::vector<Row*> chunk, group;
  std::vector<ProductRow> product_rows;
  std::vector<Sequence> sequences;
  std::vector<Index> symbols;
  ScreenPolicy screening;

  // Gives back what an unusually large request needed.
  void trim();
};

// Keeps one workspace between calls, without a lock that fork() could leave held.
class WorkspaceShelf {
 public:
  ~WorkspaceShelf() { delete spare_.load(); }
  std::unique_ptr<Workspace> take();
  void put(std::unique_ptr<Workspace> workspace) { delete spare_.exchange(workspace.release()); }

 private:
  std::atomic<Workspace*> spare_{nullptr};
};

class Engine {
 public:
  struct Cost {
    Index total_bytes = 0;     // all packed weights
    Index step_bytes = 0;      // what a dense step reads
    Index screened_bytes = 0;  // what a screened step reads before it rescores; 0 without a screen
  };
  // Draws so far, and the tokens that screened ones rescored beyond their top k.
  struct Counters {
    std::atomic<Index> dense{0}, screened{0}, rescored{0};
  };

  Engine(Program program, const Kernels& kernels, int threads, Format format);

  const Program& program() const { return program_; }
  const Kernels& kernels() const { return kernels_; }
  int threads() const { return threads_; }
  const Weights& weights(Index instruction) const { return weights_[instruction]; }
  const Screen* screen(Phase phase) const;
  Index deepest_int8() const { return deepest_int8_; }
  Cost cost() const;

  mutable WorkspaceShelf shelf;
  mutable Counters counters;

 private:
  const Matrix* pack(Index constant, Index way, Packed::Kind kind, Weights& user);
  Weights load_weights(const Instruction& instruction, bool screened);

  Program program_;
  const Kernels& kernels_;
  int threads_;
  Format format_;
  std::map<std::tuple<Index, Index, Packed::Kind>, Packed> packed_;
  std::map<Index, std::unique_ptr<Screen>> screens_;
  std::vector<Weights> weights_;  // for each instruction of each section
  Index deepest_int8_ = 0;
};

}  // namespace bigru
