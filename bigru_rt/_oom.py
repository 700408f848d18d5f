"""Tell a device that has run out of memory from every other error."""

import re
import sys

_DEVICE_ALLOCATION_FAILED = re.compile(
    r"""
    (?<![\w/\\'"]) (?i:out\ of\ memory) (?![\w/\\]|\.\w)  # The phrase, unless it is part of a path.
    | \b CU(?:BLAS|DNN|FFT|RAND|SOLVER|SPARSE)_ (?:STATUS_)? ALLOC(?:ATION)?_FAILED \b
    | \b CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED \b
    | \b CUDA_ERROR_OUT_OF_MEMORY \b
    | \b cudaErrorMemoryAllocation \b
    """,
    re.VERBOSE,
)
_HOST_ALLOCATION_FAILED = re.compile(r"DefaultCPUAllocator|\bCPU out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that a device's memory ran out, so that the CPU may succeed instead.

    Running out of host memory does not count: moving to the CPU would only make that worse.
    """
    if not isinstance(error, RuntimeError) or _HOST_ALLOCATION_FAILED.search(str(error)):
        return False
    # If torch was never imported, the error cannot be one of its own.
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
        return True
    # The driver, cuBLAS, cuDNN and Triton report theirs as plain RuntimeErrors.
    return _DEVICE_ALLOCATION_FAILED.search(str(error)) is not None


def raise_if_host_memory(error: Exception) -> None:
    """PyTorch reports a failed allocation on the CPU as a plain RuntimeError."""
    if isinstance(error, RuntimeError) and re.search("DefaultCPUAllocator|std::bad_alloc", str(error)):
        raise MemoryError("there is not enough memory for this request") from error
