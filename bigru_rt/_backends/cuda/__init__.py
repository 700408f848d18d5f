"""Runs a plan on an NVIDIA GPU: the PyTorch backend, with fused kernels and CUDA graphs."""

from .device import cuda_info
from .engine import CudaEngine, resident_kernel, sample

__all__ = ["CudaEngine", "cuda_info", "resident_kernel", "sample"]
