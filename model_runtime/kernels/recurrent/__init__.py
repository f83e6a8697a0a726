"""Triton kernels of the layers that keep a state instead of KV."""
