"""Configs at the sizes of released models."""

from tests.helpers.releases import RELEASES

V3 = RELEASES["deepseek_v32"] | {
    **{"model_type": "deepseek_v3", "index_topk": None, "vocab_size": 129280, "hidden_size": 7168},
    **{"num_hidden_layers": 61, "first_k_dense_replace": 3, "intermediate_size": 18432, "q_lora_rank": 1536},
    **{"n_routed_experts": 256, "moe_intermediate_size": 2048, "num_experts_per_tok": 8, "kv_lora_rank": 512},
    **{"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 163840},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}
