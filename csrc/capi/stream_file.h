// A live stream's state, as `bigru_rt/_files/stream_file.py` reads and writes it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru::capi {

struct SavedStream {
  std::string model;  // its fingerprint
  Index fed;
  std::vector<float> floats;
};

std::string write_stream_file(const SavedStream& stream);
SavedStream read_stream_file(std::string_view file);

}  // namespace bigru::capi
