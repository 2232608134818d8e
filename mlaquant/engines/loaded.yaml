# Written by scripts/test-engines --record. See evidence.py.
DeepseekV2ForCausalLM:
  ktransformers: []
  sglang: []
  transformers: []
  vllm: []
DeepseekV32ForCausalLM:
  ktransformers: []
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
DeepseekV3ForCausalLM:
  ktransformers: []
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
DeepseekV4ForCausalLM:
  sglang: []
  vllm: []
Glm4MoeForCausalLM:
  ktransformers: []
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
Glm4MoeLiteForCausalLM:
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
GlmMoeDsaForCausalLM:
  ktransformers: []
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
GraniteMoeForCausalLM:
  llama.cpp: []
  sglang: []
  vllm: []
KimiK25ForConditionalGeneration:
  ktransformers: []
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
KimiK3ForConditionalGeneration:
  sglang: []
  vllm: []
KimiLinearForCausalLM:
  sglang: []
  vllm: []
MiMoV2FlashForCausalLM:
  sglang: []
  transformers: []
  vllm: []
Qwen3MoeForCausalLM:
  ktransformers: []
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
Qwen3_5MoeForConditionalGeneration:
  sglang: []
  transformers: []
  vllm: []
