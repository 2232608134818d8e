# Routed experts in NVFP4, in the layout that llm-compressor writes.
version: 1
format: nvfp4a16
layout: compressed-tensors
scope: experts
