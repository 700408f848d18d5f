// One row's memory and fate.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/memory.h"
#include "program/layout.h"

namespace bigru {

enum class Cause { None, Guard, Shape, BadIndex, Nan, AllBanned };

// Plain data, since any thread may record one and must not allocate.
struct Fault {
  Cause cause = Cause::None;
  const char* label = "";
  float index = 0;  // for BadIndex, with the size of what it missed
  Index size = 0;
};

inline bool is_index(float index, Index size) { return index >= 0 && index < static_cast<double>(size); }

struct Row {
  std::shared_ptr<const Layout> layout;
  std::shared_ptr<Storage<float>> kept;
  Storage<float> state;  // State, Next and Input
  std::array<float*, kSpaces> spaces{};
  bool fed = false;
  bool reported = false;  // its fault has been returned
  Fault fault;

  bool alive() const { return fault.cause == Cause::None; }
  float*& space(Space which) { return spaces[static_cast<int>(which)]; }
  Index state_floats() const { return std::max(layout->floats(Space::State), layout->floats(Space::Next)); }
  // A decoder is given its token even if it does not read it.
  Index input_floats() const { return std::max<Index>(layout->floats(Space::Input), 1); }
  // What the next step reads: a token's id, or a frame.
  std::span<float> input() { return {space(Space::Input), static_cast<std::size_t>(input_floats())}; }

  float* at(const View& view) const {
    // Validation has shown that no instruction writes a constant.
    float* base = view.constant ? const_cast<float*>(view.constant) : spaces[static_cast<int>(view.space)];
    return base + view.offset;
  }

  // Whether the index lies in [0, size). If not, that is the row's fault.
  bool in_range(float index, Index size) {
    if (is_index(index, size)) return true;
    fault = {Cause::BadIndex, "", index, size};
    return false;
  }

  // Sizes the state for the layout. Its contents are unspecified.
  void place_state() {
    state.reserve(2 * state_floats() + input_floats());
    space(Space::State) = state.data();
    space(Space::Next) = state.data() + state_floats();
    space(Space::Input) = state.data() + 2 * state_floats();
  }

  // Becomes an independent copy, in the memory that it already has where that is enough.
  void copy(const Row& other) {
    layout = other.layout;
    kept = other.kept;
    fed = other.fed;
    reported = other.reported;
    fault = other.fault;
    if (!alive()) return;
    space(Space::Kept) = kept->data();
    place_state();
    std::copy_n(other.spaces[static_cast<int>(Space::State)], state_floats(), state.data());
  }

  // Ends a step. What the step exposed can no longer be found through this row.
  void advance() {
    std::swap(space(Space::State), space(Space::Next));
    fed = true;
  }
};

}  // namespace bigru
