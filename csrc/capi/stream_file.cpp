#include "capi/stream_file.h"

#include "capi/container.h"
#include "capi/json.h"

namespace bigru::capi {

std::string write_stream_file(const SavedStream& stream) {
  const Json description = {{"model", stream.model}, {"fed", stream.fed}, {"torch", false}};
  const std::string_view bytes(reinterpret_cast<const char*>(stream.floats.data()),
                               stream.floats.size() * sizeof(float));
  return write_container("stream",
                         {description.dump(), {{"state", {"F32", {std::ssize(stream.floats)}, bytes}}}});
}

SavedStream read_stream_file(std::string_view file) {
  const std::string name = "the saved stream";
  const Contents contents = read_container("stream", file, name);
  return blaming_the_file(name + " is malformed", [&] {
    const Json description = Json::parse(contents.description);
    return SavedStream{text(description.at("model")), integer(description.at("fed")),
                       values_of<float>(contents.bytes_of("state", "F32"))};
  });
}

}  // namespace bigru::capi
