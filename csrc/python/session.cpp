// `_native.Session`. Each method returns what the same one of `interface.Session` does, as plain tuples.
#include <pybind11/stl.h>

#include "python/model.h"

namespace bigru::bindings {
namespace {

class BoundSession {
 public:
  BoundSession(std::shared_ptr<const Model> model, py::handle source, bool keep_tokens)
      : model_(std::move(model)), session_(started(*model_, source)) {
    for (Sequence& sequence : session_.sequences()) sequence.history.caller_needs_all = keep_tokens;
  }

  BoundSession(const BoundSession& other, const std::vector<Index>& rows)
      : model_(other.model_), session_(other.session_, rows) {}

  Index size() { return std::ssize(session_.sequences()); }

  py::list take_faults() {
    std::vector<RowFault> faults;
    idle().take_faults(faults);
    return write_faults(faults);
  }

  std::unique_ptr<BoundSession> fork(py::handle rows) {
    std::vector<Index> chosen = read_vector<Index>(rows);
    for (Index row = 0; rows.is_none() && row < size(); ++row) chosen.push_back(row);
    idle();
    return std::make_unique<BoundSession>(*this, chosen);
  }

  void append(py::handle tokens, std::optional<Index> bos_id) {
    idle().append(read_tokens(tokens), bos_id.value_or(-1));
  }

  py::list feed(Index spared) {
    run([&](Executor& executor) { session_.feed(executor, spared); });
    return take_faults();
  }

  py::tuple scores() {
    Array<float> scores({size(), model_->program().vocabulary});
    const std::span<float> out(scores.mutable_data(), scores.size());
    run([&](Executor& executor) { session_.scores(executor, out); });
    return py::make_tuple(scores, take_faults());
  }

  py::tuple score(py::handle wanted) {
    const Ragged<Index> targets = read_tokens(wanted);
    Array<float> logprobs(std::ssize(targets.data));
    float* out = logprobs.mutable_data();
    run([&](Executor& executor) { session_.score(executor, targets, out); });
    return py::make_tuple(logprobs, take_faults());
  }

  void begin(py::handle source) {
    Held held;
    Request request = read_request(source, held);
    check_request(model_->program(), request, size());
    idle();
    held_ = std::move(held);
    request_ = std::move(request);
    session_.begin(model_->program(), request_);
  }

  py::tuple decode(Index steps) {
    std::vector<Output> outputs;
    run([&](Executor& executor) { outputs = session_.decode(executor, steps); });
    std::vector<RowFault> faults;
    session_.take_faults(faults);
    return write_decoded(outputs, request_, faults);
  }

  py::tuple beam_search() {
    std::vector<std::vector<Hypothesis>> found;
    run([&](Executor& executor) { found = session_.beam_search(executor); });
    return py::make_tuple(write_hypotheses(found), take_faults());
  }

  py::list histories(const py::dtype& seen) {
    py::list all;
    for (const Sequence& sequence : idle().sequences()) {
      const History& history = sequence.history;
      all.append(py::make_tuple(to_array(history.tokens().data(), {std::ssize(history.tokens())}),
                                history.unfed, write_records(history.counts(), seen), history.position,
                                history.prompted_at, static_cast<int>(history.finish), history.is_whole,
                                history.rule_needs_all));
    }
    return all;
  }

  py::list slots() {
    py::list all;
    for (const Sequence& sequence : idle().sequences()) {
      const Row& row = sequence.row;
      if (!row.alive() || !row.fed) {
        all.append(py::none());
        continue;
      }
      py::list slots;
      for (const View& view : slots_of(row))
        slots.append(to_array<float>(row.at(view), {view.shape().begin(), view.shape().end()}));
      all.append(slots);
    }
    return all;
  }

  void restore(const std::vector<py::object>& histories,
               const std::vector<std::optional<std::vector<Array<float>>>>& slots) {
    const std::span<Sequence> sequences = idle().sequences();
    require(histories.size() == sequences.size() && slots.size() == sequences.size(),
            "the saved state has another number of rows");
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      sequences[i].history = read_history(histories[i], sequences[i].history.caller_needs_all);
      if (slots[i] && sequences[i].row.alive()) write_slots(sequences[i].row, *slots[i]);
    }
  }

 private:
  static Session started(const Model& model, py::handle source) {
    Held held;
    Batch batch = read_batch(model.program(), source, held);
    return model.run([&](Executor& executor) { return Session(executor, batch, batch.rows); });
  }

  static History read_history(py::handle source, bool caller_needs_all) {
    History history(read_vector<Index>(source.attr("tokens")), read_vector<Seen>(source.attr("counts")));
    history.unfed = source.attr("unfed").cast<Index>();
    history.position = source.attr("position").cast<Index>();
    history.prompted_at = source.attr("prompted_at").cast<Index>();
    history.finish = Finish(source.attr("finish").cast<int>());
    history.is_whole = source.attr("is_whole").cast<bool>();
    history.rule_needs_all = source.attr("rule_needs_all").cast<bool>();
    history.caller_needs_all = caller_needs_all;
    require(history.unfed >= 0 && history.unfed <= std::ssize(history.tokens()) && history.prompted_at >= 0 &&
                history.prompted_at <= history.position && history.position < Index{1} << 62,
            "the saved history contradicts itself");
    return history;
  }

  const std::vector<View>& slots_of(const Row& row) const {
    return row.layout->exposed(model_->program().section(Phase::Start), Role::Slots);
  }

  void write_slots(Row& row, const std::vector<Array<float>>& slots) const {
    const std::vector<View>& views = slots_of(row);
    require(slots.size() == views.size(), "the saved state has another number of tensors");
    for (std::size_t k = 0; k < views.size(); ++k) {
      require(std::ranges::equal(std::span(slots[k].shape(), slots[k].ndim()), views[k].shape()),
              "the tensors of the saved state have the wrong shapes");
      std::copy_n(slots[k].data(), slots[k].size(), row.at(views[k]));
    }
    row.fed = true;
  }

  // The session, for one caller at a time. The GIL guards the flag.
  Session& idle() {
    if (is_busy_) throw std::runtime_error("this session is in use by another call");
    return session_;
  }

  template <class Work>
  void run(Work work) {
    idle();
    is_busy_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> release(&is_busy_, [](bool* flag) { *flag = false; });
    model_->run(work);
  }

  std::shared_ptr<const Model> model_;
  Session session_;
  Held held_;
  Request request_;
  bool is_busy_ = false;
};

}  // namespace

void bind_session(py::module_& module) {
  py::class_<BoundSession>(module, "Session")
      .def(py::init<std::shared_ptr<Model>, py::handle, bool>())
      .def("__len__", &BoundSession::size)
      .def("take_faults", &BoundSession::take_faults)
      .def("fork", &BoundSession::fork)
      .def("append", &BoundSession::append)
      .def("feed", &BoundSession::feed)
      .def("scores", &BoundSession::scores)
      .def("score", &BoundSession::score)
      .def("begin", &BoundSession::begin)
      .def("decode", &BoundSession::decode)
      .def("beam_search", &BoundSession::beam_search)
      .def("histories", &BoundSession::histories)
      .def("slots", &BoundSession::slots)
      .def("restore", &BoundSession::restore);
}

}  // namespace bigru::bindings
