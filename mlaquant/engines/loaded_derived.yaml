# Written by scripts/test-engines loaders --record. See evidence.py.
AXK1ForCausalLM:
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj in FP8 (compressed-tensors),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in FP8 (compressed-tensors), self_attn.q_b_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
AXK2ForCausalLM:
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj in FP8 (compressed-tensors),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in FP8 (compressed-tensors), self_attn.q_gate_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
BailingMoeV3ForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors),
    shared experts in int8 (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in
      nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt), unquantized experts among
      quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_b_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_b_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
DeepseekV32ForCausalLM:
  sglang: []
  vllm: []
Gemma4ForConditionalGeneration:
  sglang: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in a mix of formats,
    attention in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4
      (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense
      MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors),
    mlp.up_proj in FP8 (compressed-tensors), routed experts alone in int4 (compressed-tensors), routed
      experts alone in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts
      in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4 (modelopt), routed experts in
      nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), self_attn.k_proj in FP8 (compressed-tensors),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj in FP8 (compressed-tensors), self_attn.v_proj
      in FP8 (compressed-tensors), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), 'attention in 2, 3, 5 or 6
      bits (compressed-tensors)', attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3, 5 or 6 bits (compressed-tensors)', dense MLPs
      in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors),
    mlp.up_proj in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj
      in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized experts among
      quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
Glm4MoeForCausalLM:
  sglang: []
  vllm: []
Glm4MoeLiteForCausalLM:
  sglang: []
  vllm: []
Glm5NextForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj in FP8 (compressed-tensors), routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.kv_b_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8
      (compressed-tensors), self_attn.q_b_proj in FP8 (compressed-tensors), shared experts in a mix of
      formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_b_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_b_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
GlmMoeDsaForCausalLM:
  sglang: []
  vllm: []
GptOssForCausalLM:
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in int4 (compressed-tensors),
    'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts alone in int4 (compressed-tensors),
    'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts in int4 (compressed-tensors),
    self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj
      in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors)]
GraniteMoeForCausalLM:
  sglang: []
  vllm: []
HYV4ForCausalLM:
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj in FP8 (compressed-tensors),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in FP8 (compressed-tensors), self_attn.q_b_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
KimiLinearForCausalLM:
  vllm: []
Llama4ForConditionalGeneration:
  sglang: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in a mix of formats,
    attention in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4
      (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense
      MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), feed_forward.down_proj in FP8 (compressed-tensors), feed_forward.gate_proj in FP8 (compressed-tensors),
    feed_forward.shared_expert.down_proj in FP8 (compressed-tensors), feed_forward.shared_expert.gate_proj
      in FP8 (compressed-tensors), feed_forward.shared_expert.up_proj in FP8 (compressed-tensors), feed_forward.up_proj
      in FP8 (compressed-tensors), routed experts alone in int4 (compressed-tensors), routed experts alone
      in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed experts alone in
      nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in FP8
      (compressed-tensors), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4 (modelopt), routed experts in
      nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), self_attn.o_proj in FP8 (compressed-tensors),
    shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in
      int8 (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in a mix of formats,
    attention in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4
      (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense
      MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), feed_forward.down_proj in FP8 (compressed-tensors), feed_forward.gate_proj in FP8 (compressed-tensors),
    feed_forward.shared_expert.down_proj in FP8 (compressed-tensors), feed_forward.shared_expert.gate_proj
      in FP8 (compressed-tensors), feed_forward.shared_expert.up_proj in FP8 (compressed-tensors), feed_forward.up_proj
      in FP8 (compressed-tensors), routed experts alone in int4 (compressed-tensors), routed experts alone
      in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed experts alone in
      nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in FP8
      (compressed-tensors), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4 (modelopt), routed experts in
      nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), self_attn.o_proj in FP8 (compressed-tensors),
    shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in
      int8 (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
LongcatFlashForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlps.0.down_proj in FP8 (compressed-tensors), mlps.0.gate_proj in FP8 (compressed-tensors),
    mlps.0.up_proj in FP8 (compressed-tensors), mlps.1.down_proj in FP8 (compressed-tensors), mlps.1.gate_proj
      in FP8 (compressed-tensors), mlps.1.up_proj in FP8 (compressed-tensors), routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone
      in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts in a mix of formats,
    routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts
      in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), self_attn.0.o_proj in FP8 (compressed-tensors), self_attn.0.q_b_proj in FP8 (compressed-tensors),
    self_attn.1.o_proj in FP8 (compressed-tensors), self_attn.1.q_b_proj in FP8 (compressed-tensors),
    unquantized experts among quantized ones (compressed-tensors), unquantized experts among quantized
      ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlps.0.down_proj in FP8 (compressed-tensors), mlps.0.gate_proj
      in FP8 (compressed-tensors), mlps.0.up_proj in FP8 (compressed-tensors), mlps.1.down_proj in FP8
      (compressed-tensors), mlps.1.gate_proj in FP8 (compressed-tensors), mlps.1.up_proj in FP8 (compressed-tensors),
    'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts alone in int4 (compressed-tensors),
    routed experts alone in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed
      experts alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), 'routed
      experts in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts in FP8 (compressed-tensors),
    routed experts in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in
      int8 (compressed-tensors), routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors),
    routed experts in nvfp4a16 (modelopt), self_attn.0.kv_b_proj in FP8 (compressed-tensors), self_attn.0.o_proj
      in FP8 (compressed-tensors), self_attn.0.q_b_proj in FP8 (compressed-tensors), self_attn.1.kv_b_proj
      in FP8 (compressed-tensors), self_attn.1.o_proj in FP8 (compressed-tensors), self_attn.1.q_b_proj
      in FP8 (compressed-tensors), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
MiMoV2FlashForCausalLM:
  sglang: []
  vllm: []
MiniMaxM2ForCausalLM:
  sglang: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in a mix of formats,
    attention in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4
      (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors),
    self_attn.q_proj in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized
      experts among quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), 'attention in 2, 3, 5 or 6
      bits (compressed-tensors)', attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj
      in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized experts among
      quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
MiniMaxM3SparseForConditionalGeneration:
  sglang: [dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8
      (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), routed experts alone in int4 (compressed-tensors), routed experts alone
      in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed experts alone in
      nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), routed experts in FP8
      (compressed-tensors), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4 (modelopt), routed experts in
      nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), shared experts in a mix of
      formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: ['dense MLPs in 2, 3, 5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense
      MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4
      (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16 (modelopt), mlp.down_proj
      in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors), mlp.shared_experts.down_proj
      in FP8 (compressed-tensors), mlp.shared_experts.gate_proj in FP8 (compressed-tensors), mlp.shared_experts.up_proj
      in FP8 (compressed-tensors), mlp.up_proj in FP8 (compressed-tensors), 'routed experts alone in 2,
      3, 5 or 6 bits (compressed-tensors)', routed experts alone in int4 (compressed-tensors), routed
      experts alone in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), 'routed experts
      in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
Mistral3ForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj in FP8 (compressed-tensors), routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj
      in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in
      FP8 (compressed-tensors), self_attn.q_b_proj in FP8 (compressed-tensors), shared experts in a mix
      of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj in FP8 (compressed-tensors),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in FP8 (compressed-tensors), self_attn.q_b_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
Mistral4ForCausalLM:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj in FP8 (compressed-tensors), routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj
      in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in
      FP8 (compressed-tensors), self_attn.q_b_proj in FP8 (compressed-tensors), shared experts in a mix
      of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.kv_a_proj_with_mqa in FP8 (compressed-tensors), self_attn.kv_b_proj in FP8 (compressed-tensors),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_a_proj in FP8 (compressed-tensors), self_attn.q_b_proj
      in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared
      experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8
      (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
MistralLarge4ForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj in FP8 (compressed-tensors),
    mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj in FP8 (compressed-tensors), routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.kv_b_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8
      (compressed-tensors), self_attn.q_proj in FP8 (compressed-tensors), shared experts in a mix of formats,
    shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors), shared experts
      in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16
      (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized experts among
      quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3,
      5 or 6 bits (compressed-tensors)', dense MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors),
    dense MLPs in int8 (compressed-tensors), dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors),
    dense MLPs in nvfp4a16 (modelopt), mlp.down_proj in FP8 (compressed-tensors), mlp.gate_proj in FP8
      (compressed-tensors), mlp.shared_experts.down_proj in FP8 (compressed-tensors), mlp.shared_experts.gate_proj
      in FP8 (compressed-tensors), mlp.shared_experts.up_proj in FP8 (compressed-tensors), mlp.up_proj
      in FP8 (compressed-tensors), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj in FP8 (compressed-tensors), 'shared
      experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared experts in a mix of formats, shared experts
      in int4 (compressed-tensors), shared experts in int8 (compressed-tensors), shared experts in nvfp4
      (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16 (modelopt),
    unquantized experts among quantized ones (compressed-tensors), unquantized experts among quantized
      ones (modelopt)]
MixtralForCausalLM:
  sglang: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in a mix of formats,
    attention in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4
      (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), routed
      experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed
      experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors),
    self_attn.q_proj in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized
      experts among quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), 'attention in 2, 3, 5 or 6
      bits (compressed-tensors)', attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj
      in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized experts among
      quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
NemotronHForCausalLM:
  sglang: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in a mix of formats,
    attention in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4
      (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), dense
      MLPs in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mixer.down_proj in FP8 (compressed-tensors), mixer.k_proj in FP8 (compressed-tensors),
    mixer.o_proj in FP8 (compressed-tensors), mixer.q_proj in FP8 (compressed-tensors), mixer.shared_experts.down_proj
      in FP8 (compressed-tensors), mixer.shared_experts.up_proj in FP8 (compressed-tensors), mixer.up_proj
      in FP8 (compressed-tensors), mixer.v_proj in FP8 (compressed-tensors), routed experts alone in int4
      (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone in
      nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone in
      nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts in a mix of formats,
    routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts
      in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16
      (modelopt), shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared
      experts in int8 (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16
      (compressed-tensors), shared experts in nvfp4a16 (modelopt), unquantized experts among quantized
      ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), 'attention in 2, 3, 5 or 6
      bits (compressed-tensors)', attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), 'dense MLPs in 2, 3, 5 or 6 bits (compressed-tensors)', dense MLPs
      in a mix of formats, dense MLPs in int4 (compressed-tensors), dense MLPs in int8 (compressed-tensors),
    dense MLPs in nvfp4 (modelopt), dense MLPs in nvfp4a16 (compressed-tensors), dense MLPs in nvfp4a16
      (modelopt), mixer.down_proj in FP8 (compressed-tensors), mixer.k_proj in FP8 (compressed-tensors),
    mixer.o_proj in FP8 (compressed-tensors), mixer.q_proj in FP8 (compressed-tensors), mixer.shared_experts.down_proj
      in FP8 (compressed-tensors), mixer.shared_experts.up_proj in FP8 (compressed-tensors), mixer.up_proj
      in FP8 (compressed-tensors), mixer.v_proj in FP8 (compressed-tensors), 'routed experts alone in
      2, 3, 5 or 6 bits (compressed-tensors)', routed experts alone in int4 (compressed-tensors), routed
      experts alone in int8 (compressed-tensors), routed experts alone in nvfp4 (modelopt), routed experts
      alone in nvfp4a16 (compressed-tensors), routed experts alone in nvfp4a16 (modelopt), 'routed experts
      in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared experts
      in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
Qwen3MoeForCausalLM:
  sglang: []
  vllm: []
Qwen3NextForCausalLM:
  sglang: [an FP8 KV cache (modelopt), attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), mlp.shared_expert.down_proj in FP8 (compressed-tensors), mlp.shared_expert.gate_proj
      in FP8 (compressed-tensors), mlp.shared_expert.up_proj in FP8 (compressed-tensors), routed experts
      alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts
      alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts in a mix
      of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.o_proj in FP8 (compressed-tensors), shared experts in a mix of
      formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), 'attention in 2, 3, 5 or 6
      bits (compressed-tensors)', attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), mlp.shared_expert.down_proj in FP8 (compressed-tensors), mlp.shared_expert.gate_proj
      in FP8 (compressed-tensors), mlp.shared_expert.up_proj in FP8 (compressed-tensors), quantized MTP
      layers, 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts alone in
      int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts alone
      in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts alone
      in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)', routed experts
      in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in int4 (compressed-tensors),
    routed experts in int8 (compressed-tensors), routed experts in nvfp4 (modelopt), routed experts in
      nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), self_attn.o_proj in FP8 (compressed-tensors),
    'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)', shared experts in a mix of formats, shared
      experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors), shared experts
      in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts in nvfp4a16
      (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized experts among
      quantized ones (modelopt)]
Qwen3VLMoeForConditionalGeneration:
  sglang: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), attention in int4 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts
      in a mix of formats, routed experts in int4 (compressed-tensors), routed experts in nvfp4 (modelopt),
    routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt), self_attn.k_proj
      in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj in FP8
      (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized experts among quantized
      ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
  vllm: [an FP8 KV cache (compressed-tensors), an FP8 KV cache (modelopt), 'attention in 2, 3, 5 or 6
      bits (compressed-tensors)', attention in a mix of formats, attention in int4 (compressed-tensors),
    attention in int8 (compressed-tensors), attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors),
    attention in nvfp4a16 (modelopt), 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.k_proj in FP8 (compressed-tensors), self_attn.o_proj in FP8 (compressed-tensors), self_attn.q_proj
      in FP8 (compressed-tensors), self_attn.v_proj in FP8 (compressed-tensors), unquantized experts among
      quantized ones (compressed-tensors), unquantized experts among quantized ones (modelopt)]
Qwen3_5MoeForCausalLM:
  sglang: []
  vllm: []
Qwen3_5MoeForConditionalGeneration:
  sglang: []
  vllm: []
Qwen4ExpForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    mlp.shared_expert.down_proj in FP8 (compressed-tensors), mlp.shared_expert.gate_proj in FP8 (compressed-tensors),
    mlp.shared_expert.up_proj in FP8 (compressed-tensors), quantized MTP layers, routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts
      alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts in a mix
      of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.o_proj in FP8 (compressed-tensors), shared experts in a mix of
      formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), mlp.shared_expert.down_proj
      in FP8 (compressed-tensors), mlp.shared_expert.gate_proj in FP8 (compressed-tensors), mlp.shared_expert.up_proj
      in FP8 (compressed-tensors), quantized MTP layers, 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.o_proj in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in
      int8 (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
Qwen4MoeForConditionalGeneration:
  sglang: [attention in a mix of formats, attention in int4 (compressed-tensors), attention in int8 (compressed-tensors),
    attention in nvfp4 (modelopt), attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt),
    mlp.shared_expert.down_proj in FP8 (compressed-tensors), mlp.shared_expert.gate_proj in FP8 (compressed-tensors),
    mlp.shared_expert.up_proj in FP8 (compressed-tensors), quantized MTP layers, routed experts alone
      in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors), routed experts
      alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed experts
      alone in nvfp4a16 (modelopt), routed experts in FP8 (compressed-tensors), routed experts in a mix
      of formats, routed experts in int4 (compressed-tensors), routed experts in int8 (compressed-tensors),
    routed experts in nvfp4 (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts
      in nvfp4a16 (modelopt), self_attn.o_proj in FP8 (compressed-tensors), shared experts in a mix of
      formats, shared experts in int4 (compressed-tensors), shared experts in int8 (compressed-tensors),
    shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors), shared experts
      in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors), unquantized
      experts among quantized ones (modelopt)]
  vllm: ['attention in 2, 3, 5 or 6 bits (compressed-tensors)', attention in a mix of formats, attention
      in int4 (compressed-tensors), attention in int8 (compressed-tensors), attention in nvfp4 (modelopt),
    attention in nvfp4a16 (compressed-tensors), attention in nvfp4a16 (modelopt), mlp.shared_expert.down_proj
      in FP8 (compressed-tensors), mlp.shared_expert.gate_proj in FP8 (compressed-tensors), mlp.shared_expert.up_proj
      in FP8 (compressed-tensors), quantized MTP layers, 'routed experts alone in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts alone in int4 (compressed-tensors), routed experts alone in int8 (compressed-tensors),
    routed experts alone in nvfp4 (modelopt), routed experts alone in nvfp4a16 (compressed-tensors), routed
      experts alone in nvfp4a16 (modelopt), 'routed experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    routed experts in FP8 (compressed-tensors), routed experts in a mix of formats, routed experts in
      int4 (compressed-tensors), routed experts in int8 (compressed-tensors), routed experts in nvfp4
      (modelopt), routed experts in nvfp4a16 (compressed-tensors), routed experts in nvfp4a16 (modelopt),
    self_attn.o_proj in FP8 (compressed-tensors), 'shared experts in 2, 3, 5 or 6 bits (compressed-tensors)',
    shared experts in a mix of formats, shared experts in int4 (compressed-tensors), shared experts in
      int8 (compressed-tensors), shared experts in nvfp4 (modelopt), shared experts in nvfp4a16 (compressed-tensors),
    shared experts in nvfp4a16 (modelopt), unquantized experts among quantized ones (compressed-tensors),
    unquantized experts among quantized ones (modelopt)]
