#include "cpu/fingerprint.h"

#include <bit>
#include <cstring>
#include <vector>

namespace bigru {
namespace {

using Word = std::uint64_t;

// Folding a full product makes each bit matter differently wherever it stands, so edits do not cancel
// as they would in a sum.
Word absorb(Word state, Word a, Word b) {
  const auto product = static_cast<unsigned __int128>(a ^ 0x9e3779b97f4a7c15) * (b ^ state);
  return (static_cast<Word>(product) ^ static_cast<Word>(product >> 64)) + std::rotl(state, 23);
}

Word hash(std::span<const std::byte> bytes) {
  Word lanes[4] = {0x243f6a8885a308d3, 0x13198a2e03707344, 0xa4093822299f31d0, 0x082efa98ec4e6c89};
  const auto take = [&](const std::byte* block) {
    for (int i = 0; i < 4; ++i) {
      Word a, b;
      std::memcpy(&a, block + 16 * i, 8);
      std::memcpy(&b, block + 16 * i + 8, 8);
      lanes[i] = absorb(lanes[i], a, b);
    }
  };
  std::size_t done = 0;
  for (; done + 64 <= bytes.size(); done += 64) take(&bytes[done]);
  std::byte rest[64] = {};
  std::ranges::copy(bytes.subspan(done), rest);
  take(rest);
  Word result = 0x452821e638d01377;
  for (Word lane : lanes) result = absorb(result, lane, bytes.size());
  return result;
}

}  // namespace

std::uint64_t fingerprint(ThreadPool& pool, std::span<const std::span<const std::byte>> arrays) {
  constexpr std::size_t kPiece = 64 << 10;
  std::vector<std::span<const std::byte>> pieces;
  Word result = 0xbe5466cf34e90c6c;
  std::size_t total = 0;
  for (std::span<const std::byte> array : arrays) {
    for (std::size_t start = 0; start < array.size(); start += kPiece)
      pieces.push_back(array.subspan(start, std::min(kPiece, array.size() - start)));
    result = absorb(result, array.size(), 0);
    total += array.size();
  }
  std::vector<Word> hashes(pieces.size());
  pool.split(std::ssize(pieces), static_cast<Index>(total / 2 / (pieces.size() + 1)),
             [&](int, Index begin, Index end) {
               for (Index i = begin; i < end; ++i) hashes[i] = hash(pieces[i]);
             });
  for (Word piece : hashes) result = absorb(result, piece, 0);
  return result;
}

}  // namespace bigru
