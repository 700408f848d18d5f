#include "capi/container.h"

#include <bit>
#include <charconv>
#include <cstring>

#include "capi/errors.h"
#include "capi/json.h"
#include "capi/sha256.h"

namespace bigru::capi {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kContainerVersion = 2;
constexpr std::size_t kLengthBytes = 8;

using StoredTensors = decltype(Contents::tensors);

struct Dtype {
  std::string_view name, in_numpy;
  Index bytes;
};

const Dtype& dtype_named(const std::string& name) {
  static constexpr Dtype kDtypes[] = {{"BOOL", "|b1", 1}, {"U8", "|u1", 1},  {"I32", "<i4", 4},
                                      {"I64", "<i8", 8},  {"F32", "<f4", 4}, {"F64", "<f8", 8}};
  const Dtype* found = std::ranges::find(kDtypes, name, &Dtype::name);
  require(found != std::end(kDtypes), "a tensor has an unknown dtype");
  return *found;
}

Error foreign(const std::string& kind, const std::string& name) {
  return Error(BIGRU_BAD_FILE, name + " is not a bigru_rt " + kind + " file");
}

void check_format(const std::string& kind, const Json& metadata, const std::string& name) {
  if (!metadata.is_object() || metadata.value("format", "") != "bigru_rt." + kind) throw foreign(kind, name);
  const std::string& written = text(metadata.at("version"));
  int version = 0;
  std::from_chars(written.data(), written.data() + written.size(), version);
  require(version >= 1, "it has no format version");
  const std::string has = name + " has format version " + std::to_string(version);
  if (version < kContainerVersion)
    throw Error(BIGRU_UNSUPPORTED, has + ", which only Python reads; " + kHowToConvert);
  if (version > kContainerVersion)
    throw Error(BIGRU_UNSUPPORTED, has + ", newer than this library's; upgrade the library to open it");
}

StoredTensors find_tensors(const Json& header, std::string_view data, const std::string& name) {
  StoredTensors tensors;
  Index total = 0;
  for (const auto& [key, entry] : header.get_ref<const Json::object_t&>()) {
    if (key == "__metadata__") continue;
    StoredTensor& tensor = tensors[key] = {text(entry.at("dtype")), integers(entry.at("shape")), {}};
    const Index size = element_count(tensor.shape) * dtype_named(tensor.dtype).bytes;
    const Index begin = integer(entry.at("data_offsets").at(0)),
                end = integer(entry.at("data_offsets").at(1));
    require(begin >= 0 && end >= begin && end - begin == size, "a tensor is not where its header says");
    if (end > std::ssize(data)) throw Error(BIGRU_BAD_FILE, name + " is truncated: it ends within " + key);
    tensor.bytes = data.substr(begin, size);
    total += size;
    require(total <= std::ssize(data), "its tensors overlap");
  }
  require(total == std::ssize(data), "it goes on after its last tensor");
  return tensors;
}

// First the text that Python's json.dumps makes of [format, version, description, layout], then the data.
std::string checksum(const Json& metadata, const StoredTensors& tensors) {
  const auto quoted = [](const std::string& string) { return Json(string).dump(-1, ' ', true); };
  std::string fields, layout;
  for (const char* key : {"format", "version", "description"})
    fields += quoted(text(metadata.at(key))) + ", ";
  for (const auto& [name, tensor] : tensors) {
    std::string shape;
    for (Index size : tensor.shape) shape += (shape.empty() ? "" : ", ") + std::to_string(size);
    layout += layout.empty() ? "[" : ", [";
    layout += quoted(name) + ", " + quoted(std::string(dtype_named(tensor.dtype).in_numpy));
    layout += ", [" + shape + "]]";
  }
  Sha256 hash;
  hash.add("[" + fields + "[" + layout + "]]");
  for (const auto& [name, tensor] : tensors) hash.add(tensor.bytes);
  return hash.finish();
}

// What lies between the length and the data.
std::string_view header_of(const std::string& kind, std::string_view file, const std::string& name) {
  std::uint64_t length = 0;
  if (file.size() > kLengthBytes) {
    if (file[kLengthBytes] != '{') throw foreign(kind, name);
    std::memcpy(&length, file.data(), kLengthBytes);
  }
  if (file.size() <= kLengthBytes || length > file.size() - kLengthBytes)
    throw Error(BIGRU_BAD_FILE, name + " is truncated: it ends within its header");
  return file.substr(kLengthBytes, length);
}

}  // namespace

std::string_view Contents::bytes_of(const std::string& name, std::string_view dtype) const {
  const auto found = tensors.find(name);
  require(found != tensors.end() && found->second.dtype == dtype, "a tensor is missing");
  return found->second.bytes;
}

Contents read_container(const std::string& kind, std::string_view file, const std::string& name) {
  const std::string_view header_text = header_of(kind, file, name);
  return blaming_the_file(name + " is damaged", [&] {
    // The parser would stop there.
    require(header_text.find('\0') == header_text.npos, "its header holds a zero byte");
    const Json header = Json::parse(header_text), none;
    const Json& metadata = header.contains("__metadata__") ? header.at("__metadata__") : none;
    check_format(kind, metadata, name);
    StoredTensors tensors = find_tensors(header, file.substr(kLengthBytes + header_text.size()), name);
    if (checksum(metadata, tensors) != text(metadata.at("sha256")))
      throw Error(BIGRU_BAD_FILE, name + " was altered or damaged: its checksum does not match");
    return Contents{text(metadata.at("description")), std::move(tensors)};
  });
}

std::string write_container(const std::string& kind, const Contents& contents) {
  Json metadata = {{"format", "bigru_rt." + kind},
                   {"version", std::to_string(kContainerVersion)},
                   {"description", contents.description}};
  metadata["sha256"] = checksum(metadata, contents.tensors);
  Json header = {{"__metadata__", metadata}};
  std::string data;
  for (const auto& [name, tensor] : contents.tensors) {
    const std::size_t begin = data.size();
    data += tensor.bytes;
    header[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {begin, data.size()}}};
  }
  std::string header_text = header.dump();
  header_text.append(-header_text.size() % kLengthBytes, ' ');
  const std::uint64_t length = header_text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + header_text + data;
}

}  // namespace bigru::capi
