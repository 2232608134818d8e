"""The decode runtime's kernels: `gpu.TritonKernels`, and `twin.Kernels`, which defines what they compute."""
