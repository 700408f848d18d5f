// SHA-256 (FIPS 180-4), the checksum of model files.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace bigru::capi {

class Sha256 {
 public:
  Sha256();

  void add(std::string_view bytes);
  // In hexadecimal. Nothing may be added afterwards.
  std::string finish();

 private:
  static constexpr std::size_t kBlock = 64;

  void compress();

  std::array<std::uint32_t, 8> state_;
  std::array<unsigned char, kBlock> block_;
  std::uint64_t length_ = 0;
};

}  // namespace bigru::capi
