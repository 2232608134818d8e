# Written by scripts/test-engines --record. See evidence.py.
DeepseekV2ForCausalLM:
  sglang: []
  transformers: []
  vllm: []
DeepseekV32ForCausalLM:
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
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
GraniteMoeForCausalLM:
  llama.cpp: []
  sglang: []
  vllm: []
KimiK25ForConditionalGeneration:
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
  llama.cpp: []
  sglang: []
  transformers: []
  vllm: []
Qwen3_5MoeForConditionalGeneration:
  sglang: []
  transformers: []
  vllm: []
