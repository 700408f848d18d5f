// Gives a CPU build of torch a device "cuda" whose memory is the host's. Its tensors are real ones, which
// refuse `numpy()` and mixing with CPU tensors. Each operation is the CPU's, on copies.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

const c10::Device kDevice(c10::kCUDA, 0);

struct HostMemory : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    void* data = c10::alloc_cpu(size);
    return {data, data, c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
} memory;

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &memory, keys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &memory, keys, c10::dtype_or_default(dtype));
}

at::Tensor on_host(const at::Tensor& x) {
  if (x.is_cpu()) return x;
  const at::Tensor same = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(c10::kCPU));
  same._set_conj(x.is_conj());
  same._set_neg(x.is_neg());
  return same;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

const at::Tensor& resize(const at::Tensor& x, c10::IntArrayRef size, std::optional<c10::MemoryFormat>) {
  if (x.sizes() == size) return x;
  const std::size_t bytes = (x.storage_offset() + c10::multiply_integers(size)) * x.itemsize();
  if (bytes > x.storage().nbytes()) {
    x.storage().set_data_ptr_noswap(memory.allocate(bytes));
    x.storage().set_nbytes(bytes);
  }
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return x;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to) {
  return resize(to, from.sizes(), {}).copy_(from);
}

at::Tensor& set(at::Tensor& x, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                c10::IntArrayRef stride) {
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (stride.data()) x.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return x;
}

at::Tensor& set_whole(at::Tensor& x, c10::Storage storage) {
  return set(x, storage, 0, {static_cast<int64_t>(storage.nbytes() / x.itemsize())}, {});
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto is_host_array = [](const at::Tensor& x) { return x.defined() && x.is_cpu() && x.dim() > 0; };
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    bool is_mixed = argument.isTensor() && is_host_array(argument.toTensor());
    if (argument.isTensorList())
      for (const at::Tensor& x : argument.toTensorVector()) is_mixed |= is_host_array(x);
    TORCH_CHECK(!is_mixed, "Expected all tensors to be on the same device in ", op.schema().name());
    TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<c10::kCUDA>);
REGISTER_ALLOCATOR(c10::kCUDA, &memory);

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy);
  m.impl("_copy_from_and_resize", copy_from);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage", set_whole);
  m.impl("set_.source_Storage_storage_offset", set);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_convolution", torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}
