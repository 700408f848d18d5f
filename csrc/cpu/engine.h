// A checked program with its packed weights. It never changes, so any number of threads may use it.
#pragma once

#include <atomic>
#include <map>

#include "cpu/head_start.h"
#include "cpu/model_weights.h"
#include "cpu/product_rows.h"

namespace bigru {

// A recurrent layer reads a token's gates where they lie: a copy would have to travel between the cores'
// caches.
struct GateTable {
  const float* first = nullptr;  // null if the operand holds the gates themselves
  Index stride = 0, rows = 0;

  const float* gates(const float* operand) const {
    if (!first) return operand;
    const float index = *operand;  // it was checked, but a malformed program can overwrite it
    return first + (is_index(index, rows) ? static_cast<Index>(index) * stride : 0);
  }
};

// One sequence of a recurrent layer, with both its directions.
struct RecurrentSequence {
  const float* input;  // the layer's input, the gates that it gives, or their indices in the table
  const float* initial;
  float* out;
  Index input_stride, out_stride, length;
  GateTable table;
};

// One image or signal of a convolution.
struct Image {
  const float* corner;
  float* out;
  const View *windows, *results;
  Index first, last;            // the numbers of its results, among those of all the images
  Index first_quad, last_quad;  // the same, if it is convolved in quads
  Span content;                 // from the corner; all else that its windows read is zero
};

// The memory of one call. The next call reuses it, so that a warm request hardly allocates.
struct Workspace {
  std::map<std::vector<Index>, std::shared_ptr<const Layout>> layouts;
  std::vector<Storage<float>> scratch;       // for each row of a chunk
  std::vector<Storage<char>> patch_scratch;  // for each thread
  std::vector<Sampler> samplers;             // for each thread
  std::vector<Row> spare_rows;               // of finished sequences, for their memory
  std::vector<Row*> chunk, group;
  bool odd_step = false;  // sweeps alternate, to begin with the weights that the last one left in the cache
  std::map<Index, std::vector<Row*>> looping;  // by the place of the loop, since loops nest
  ProductRows product_rows;
  HeadStart head_start;
  std::vector<RecurrentSequence> sequences;
  Storage<float> unprojected;              // of each sequence and direction
  std::vector<Storage<float>> input_sums;  // of a recurrent layer, for each thread
  std::vector<Image> images;
  std::vector<Index> symbols, window_offsets;
  ScreenPolicy screening, top_screening;  // for the logits, and for Op::TopLinear
  unsigned top_sweeps = 0;                // they alternate, to begin with what the last one left in the cache
  std::vector<std::unique_ptr<Workspace>> of_threads;  // for those that start rows by themselves; may be null

  Index bytes() const;
  // Gives back what an unusually large request needed.
  void trim();
};

// Keeps one workspace between calls, without a lock that fork() could leave held.
class WorkspaceShelf {
 public:
  ~WorkspaceShelf() { delete spare_.load(); }
  std::unique_ptr<Workspace> take();
  std::unique_ptr<Workspace> take_if_any() { return std::unique_ptr<Workspace>(spare_.exchange(nullptr)); }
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
  const ModelWeights& weights() const { return weights_; }
  const Screen* screen(Phase phase) const;
  Cost cost() const;

  mutable WorkspaceShelf shelf;
  mutable Counters counters;

 private:
  Program program_;
  const Kernels& kernels_;
  int threads_;
  ModelWeights weights_;
};

}  // namespace bigru
