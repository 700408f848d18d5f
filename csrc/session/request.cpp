#include "session/request.h"

#include "program/program.h"

namespace bigru {

std::span<const std::uint8_t> Spellings::of(Index token, bool opens_text) const {
  const Index vocabulary = (std::ssize(offsets) - 1) / 2;
  if (token < 0 || token >= vocabulary) return {};
  const Index line = opens_text ? vocabulary + token : token;
  const Index begin = offsets[line], end = offsets[line + 1];
  if (begin < 0 || begin > end || end > std::ssize(bytes)) return {};
  return bytes.subspan(begin, end - begin);
}

void Request::validate(Index rows, Index vocabulary) const {
  require(settings.size() == 1 || std::ssize(settings) == rows, "the settings do not match the rows");
  require(seen.fits(rows) && bias.fits(rows) && prompt.fits(rows),
          "a ragged argument does not match the rows");
  const Index biases = std::ssize(dense_bias);
  require(biases == 0 || biases == vocabulary || biases == rows * vocabulary,
          "the bias does not match the rows");
  const auto known = [&](Index token) { return token >= 0 && token < vocabulary; };
  require(std::ranges::all_of(seen.data, known, &Seen::token) &&
              std::ranges::all_of(bias.data, known, &Bias::token) && std::ranges::all_of(eos, known),
          "a token id is outside the vocabulary");
  require(beams >= 1, "there must be at least one beam");
}

SuffixSet suffixes_of(const Ragged<Index>& lists, bool last_is_value) {
  require(lists.fits(lists.rows()), "a ragged argument does not match its rows");
  std::vector<SuffixSet::Entry> entries;
  for (Index i = 0; i < lists.rows(); ++i) {
    const std::span<const Index> list = lists.row(i);
    if (!list.empty()) entries.push_back({{list.rbegin() + last_is_value, list.rend()}, list.back()});
  }
  return SuffixSet(std::move(entries));
}

}  // namespace bigru
