// `_native.Batcher`. Its threads are Python's, and wait here without the GIL.
#include "session/batcher.h"

#include <pybind11/stl.h>
#include <unistd.h>

#include "python/model.h"

namespace bigru::bindings {
namespace {

struct BoundJob : Job {
  Held held;
};

class BoundBatcher {
 public:
  BoundBatcher(std::shared_ptr<const Model> model, Index max_rows, std::vector<double> bounds)
      : model_(std::move(model)), batcher_(new Batcher(*model_->engine, max_rows, std::move(bounds))) {}

  // In a forked child the batcher's locks belong to threads that are gone, and cannot be destroyed.
  ~BoundBatcher() {
    if (getpid() != process_) static_cast<void>(batcher_.release());
  }

  Batcher& batcher() { return *batcher_; }

  void run_batch() {
    PythonHost host(model_->functions);
    batcher_->run_batch(host);
  }

  void run_long_starts() {
    PythonHost host(model_->functions);
    batcher_->run_long_starts(host);
  }

  bool submit(Index id, py::handle batch, py::handle request, std::optional<Index> credit,
              Index max_waiting) {
    auto bound = std::make_unique<BoundJob>();
    bound->id = id;
    bound->credit = credit;
    bound->batch = read_batch(model_->program(), batch, bound->held);
    if (!request.is_none()) bound->request = read_request(request, bound->held);
    if (model_->program().has(Phase::Step))
      check_request(model_->program(), bound->request, bound->batch.rows);
    std::unique_ptr<Job> job = std::move(bound);
    return batcher_->submit(job, max_waiting);
  }

  // Tuples of the job's id, its outcome or None if it goes on, and the result or a stream's next tokens.
  py::list collect(double seconds) {
    std::vector<Update> updates;
    {
      const PythonHost without_gil;
      updates =
          batcher_->collect(std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds)));
    }
    py::list list;
    for (Update& update : updates) {
      if (update.ended) {
        list.append(ended(*update.ended));
      } else {
        Request padding;
        padding.pad_id = update.pad_id;
        list.append(py::make_tuple(update.id, py::none(), write_decoded(update.drawn, padding, {})));
      }
    }
    return list;
  }

  py::tuple metrics() {
    const Batcher::Metrics now = batcher_->metrics();
    py::list histograms;
    for (const Batcher::Histogram* each : {&now.queue_time, &now.first_token, &now.between_tokens})
      histograms.append(py::make_tuple(each->counts, each->sum));
    return py::make_tuple(now.waiting, now.running_rows, now.steps, now.stepped_rows, histograms);
  }

 private:
  py::tuple ended(Job& job) const try {
    const bool has_result = job.outcome == Job::Outcome::Done && !job.credit;
    return py::make_tuple(job.id, static_cast<int>(job.outcome), has_result ? result_of(job) : py::none());
  } catch (const std::exception&) {  // no memory for the result, which must not cost the others theirs
    return py::make_tuple(job.id, static_cast<int>(Job::Outcome::Failed), py::none());
  }

  py::object result_of(Job& job) const {
    if (!model_->program().has(Phase::Step)) return write_outputs(model_->program(), job.sequences);
    std::vector<std::vector<Hypothesis>> found;
    for (BeamSearch& search : job.searches) found.push_back(std::move(search.found));
    if (!found.empty()) return write_hypotheses(found);
    std::vector<Output> outputs;
    for (Sequence& sequence : job.sequences) outputs.push_back(std::move(sequence.output));
    return write_decoded(outputs, job.request, {});
  }

  std::shared_ptr<const Model> model_;
  std::unique_ptr<Batcher> batcher_;
  const pid_t process_ = getpid();
};

}  // namespace

void bind_batcher(py::module_& module) {
  py::class_<BoundBatcher>(module, "Batcher")
      .def(py::init<std::shared_ptr<Model>, Index, std::vector<double>>())
      .def("run_batch", &BoundBatcher::run_batch)
      .def("run_long_starts", &BoundBatcher::run_long_starts)
      .def("submit", &BoundBatcher::submit)
      .def("collect", &BoundBatcher::collect)
      .def("metrics", &BoundBatcher::metrics)
      .def("cancel", [](BoundBatcher& self, Index id) { self.batcher().cancel(id); })
      .def("grant", [](BoundBatcher& self, Index id, Index steps) { self.batcher().grant(id, steps); })
      .def("wake", [](BoundBatcher& self) { self.batcher().wake(); })
      .def("stop", [](BoundBatcher& self) { self.batcher().stop(); });
}

}  // namespace bigru::bindings
