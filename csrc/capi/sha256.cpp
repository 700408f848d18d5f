#include "capi/sha256.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace bigru::capi {
namespace {

// The standard's constants: 32 bits of the fraction of a root of each of the first primes.
template <std::size_t Count>
constexpr std::array<std::uint32_t, Count> roots_of_primes(int degree) {
  using Wide = unsigned __int128;
  std::array<std::uint32_t, Count> fractions{};
  std::size_t found = 0;
  for (unsigned number = 2; found < Count; ++number) {
    unsigned divisor = 2;
    while (number % divisor) ++divisor;
    if (divisor < number) continue;
    Wide root = 0;
    for (Wide bit = Wide{1} << 36; bit; bit >>= 1) {
      Wide power = 1;
      for (int i = 0; i < degree; ++i) power *= root | bit;
      if (power <= Wide{number} << (32 * degree)) root |= bit;
    }
    fractions[found++] = static_cast<std::uint32_t>(root);
  }
  return fractions;
}

constexpr auto kInitialState = roots_of_primes<8>(2);
constexpr auto kRoundConstants = roots_of_primes<64>(3);

}  // namespace

Sha256::Sha256() : state_(kInitialState) {}

void Sha256::compress() {
  using std::rotr;
  std::uint32_t words[64];
  for (int i = 0; i < 16; ++i) {
    const unsigned char* bytes = &block_[4 * i];
    words[i] = std::uint32_t{bytes[0]} << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
  }
  for (int i = 16; i < 64; ++i) {
    const std::uint32_t far = words[i - 15], near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  std::array<std::uint32_t, 8> next = state_;
#pragma GCC unroll 8
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const std::uint32_t choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
    const std::uint32_t sum =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + choice + kRoundConstants[i] + words[i];
    next = {sum + (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + majority, a, b, c, d + sum, e, f, g};
  }
  for (int i = 0; i < 8; ++i) state_[i] += next[i];
}

void Sha256::add(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::size_t filled = length_ % kBlock, taken = std::min(kBlock - filled, bytes.size());
    std::memcpy(&block_[filled], bytes.data(), taken);
    bytes.remove_prefix(taken);
    length_ += taken;
    if (length_ % kBlock == 0) compress();
  }
}

std::string Sha256::finish() {
  std::string padding = "\x80";
  while ((length_ + padding.size() + 8) % kBlock) padding += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) padding += static_cast<char>(8 * length_ >> shift);
  add(padding);
  std::string digits;
  for (std::uint32_t word : state_)
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 15];
  return digits;
}

}  // namespace bigru::capi
