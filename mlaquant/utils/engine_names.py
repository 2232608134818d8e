"""The engines, as flags and results spell them."""

VLLM, SGLANG, KTRANSFORMERS, TRANSFORMERS = "vllm", "sglang", "ktransformers", "transformers"
LLAMA_CPP = "llama.cpp"
ENGINES = (VLLM, SGLANG, KTRANSFORMERS, TRANSFORMERS, LLAMA_CPP)
"""Each has a file in engines/named/."""
SERVERS = (VLLM, SGLANG)
ON_SGLANG = (SGLANG, KTRANSFORMERS)
"""KTransformers loads all but the routed experts through SGLang."""
SERVING = (VLLM, *ON_SGLANG)
