# Routed experts in NVFP4, for vLLM, SGLang and KTransformers. The same as giving no flags.
version: 1
format: nvfp4a16
layout: modelopt
scope: experts
