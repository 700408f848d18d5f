"""Triton kernels. Importing one needs Triton; importing this package does not."""
