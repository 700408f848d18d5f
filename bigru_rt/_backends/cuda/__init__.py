"""Runs a plan on an NVIDIA GPU: the PyTorch backend, with fused kernels and CUDA graphs."""

from .device import cuda_info
from .engine import CudaEngine, sample

__all__ = ["CudaEngine", "cuda_info", "sample"]
