# Routed experts in NVFP4, for vLLM and SGLang. The same as giving no flags.
version: 1
format: nvfp4a16
scope: experts
