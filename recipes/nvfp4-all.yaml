# The smallest NVFP4 model that both vLLM and SGLang load: MLPs and attention too.
version: 1
format: nvfp4a16
scope: all
