#include <pybind11/pybind11.h>

#include "device.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda, module) {
  module.doc() = "bigru_rt's CUDA kernels. It imports without a driver.";
  module.def("launch", &bigru::cuda::launch_on_stream, py::arg("kernel"), py::arg("arguments"),
             py::arg("stream"), py::call_guard<py::gil_scoped_release>());
  module.def("launch_and_wait", &bigru::cuda::launch_and_wait, py::call_guard<py::gil_scoped_release>());
  module.def("allow_shared_memory", &bigru::cuda::allow_shared_memory);
  module.def("create_stream", &bigru::cuda::create_stream);
}
