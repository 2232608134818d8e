"""Packing kernels for the CPU and the GPU, and their plain PyTorch twin."""
