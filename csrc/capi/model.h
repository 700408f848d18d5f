// A loaded model, which its handle shares with its states and streams.
#pragma once

#include <deque>

#include "capi/errors.h"
#include "capi/model_file.h"
#include "cpu/engine.h"
#include "session/request.h"

namespace bigru::capi {

class Model {
 public:
  Model(ModelFile file, const bigru_load_options& options);
  Model(const Model&) = delete;

  // One for each of the file's programs.
  const std::deque<Engine>& engines() const { return engines_; }
  bool draws_noise() const { return file_.draws_noise; }
  const bigru_model_info& info() const { return info_; }
  const std::vector<InputSpec>& inputs() const { return file_.inputs; }
  const std::vector<OutputSpec>& outputs() const { return file_.outputs; }
  // Only of a streamer.
  const StreamModel& streams() const { return *streams_; }
  const std::string& fingerprint() const { return file_.stream->fingerprint; }
  // Each throws if the file has no such tokenizer.
  Spellings spellings() const;
  Spellings source_spellings() const;

 private:
  void describe();
  void prepare_streams(const StreamSpec& spec);

  ModelFile file_;  // without its programs' code, which the engines have
  std::deque<Engine> engines_;
  std::vector<const char*> input_names_, output_names_;
  std::vector<bigru_tensor> input_shapes_;
  std::optional<StreamModel> streams_;
  bigru_stream_info stream_info_{};
  bigru_model_info info_{};
};

// The dtype in C of one that PyTorch names.
int32_t dtype_for(const std::string& name);

// Throws unless the handle is that of a model of this kind.
const std::shared_ptr<const Model>& model_of(const bigru_model* handle, int32_t kind);

}  // namespace bigru::capi

struct bigru_model {
  std::shared_ptr<const bigru::capi::Model> model;
};
