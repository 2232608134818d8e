# Written by scripts/test-engines loaders --record. See evidence.py.
AXK1ForCausalLM:
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
AXK2ForCausalLM:
  vllm: [attention in int4 (compressed-tensors), attention in nvfp4a16 (compressed-tensors), attention
      in nvfp4a16 (modelopt), dense MLPs in int4 (compressed-tensors), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts
      alone in int8 (compressed-tensors), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in a mix of formats, routed experts in int4
      (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in int4 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt)]
BailingMoeV3ForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
Gemma4ForConditionalGeneration:
  sglang: [attention in int4 (compressed-tensors), attention in nvfp4a16 (compressed-tensors), attention
      in nvfp4a16 (modelopt), dense MLPs in int4 (compressed-tensors), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in int4 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in
      nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
Glm5NextForConditionalGeneration:
  sglang: [attention in int4 (compressed-tensors), attention in nvfp4a16 (compressed-tensors), attention
      in nvfp4a16 (modelopt), dense MLPs in int4 (compressed-tensors), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in int4 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in
      nvfp4a16 (modelopt), shared experts in int4 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
GptOssForCausalLM:
  vllm: [attention in int4 (compressed-tensors), routed experts alone in int4 (compressed-tensors), routed
      experts in int4 (compressed-tensors)]
HYV4ForCausalLM:
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
KimiLinearForCausalLM:
  vllm: []
Llama4ForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
LongcatFlashForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
MiniMaxM2ForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
  vllm: [attention in int4 (compressed-tensors), attention in nvfp4a16 (compressed-tensors), attention
      in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      int4 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt)]
MiniMaxM3SparseForConditionalGeneration:
  sglang: [dense MLPs in int4 (compressed-tensors), dense MLPs in nvfp4a16 (compressed-tensors), dense
      MLPs in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      int4 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in int4 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt)]
  vllm: [dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
Mistral3ForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
Mistral4ForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
MistralLarge4ForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone
      in nvfp4a16 (modelopt), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed
      experts in nvfp4a16 (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors),
    shared experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared
      experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone
      in nvfp4a16 (modelopt), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed
      experts in nvfp4a16 (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors),
    shared experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared
      experts in nvfp4a16 (modelopt)]
MixtralForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
NemotronHForCausalLM:
  sglang: [attention in int4 (compressed-tensors), attention in nvfp4a16 (compressed-tensors), attention
      in nvfp4a16 (modelopt), dense MLPs in int4 (compressed-tensors), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in int4 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in
      nvfp4a16 (modelopt), shared experts in int4 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense MLPs in a mix
      of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense
      MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in
      a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
Qwen3NextForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), quantized MTP layers,
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt),
    routed experts in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in
      int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared
      experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt)]
Qwen3VLMoeForConditionalGeneration:
  sglang: [attention in int4 (compressed-tensors), attention in nvfp4a16 (compressed-tensors), attention
      in nvfp4a16 (modelopt), routed experts alone in int4 (compressed-tensors), routed experts alone
      in int8 (compressed-tensors), routed experts alone in nvfp4a16 (compressed-tensors), routed experts
      alone in nvfp4a16 (modelopt), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt)]
Qwen3_5MoeForCausalLM:
  sglang: []
  vllm: []
Qwen4ExpForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), quantized MTP layers,
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt),
    routed experts in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in
      int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared
      experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), quantized MTP layers,
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt),
    routed experts in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in
      int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared
      experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt)]
Qwen4MoeForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), quantized MTP layers,
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt),
    routed experts in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in
      int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared
      experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt)]
  vllm: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), quantized MTP layers,
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt),
    routed experts in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in
      int8 (compressed-tensors), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared
      experts in int8 (compressed-tensors), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt)]
