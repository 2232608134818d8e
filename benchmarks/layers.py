"""Configs of one MoE layer at a release's size. What is not given is transformers' default, and the release's too."""

import torch
from shapes import VOCABULARY
from transformers import AutoConfig, PreTrainedConfig

DEFAULT = "deepseek_v3"
_GLM = {"mlp_layer_types": ["sparse"], "index_kpool": 4, "pad_token_id": None}
_QWEN4 = {"hidden_size": 2560, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
_QWEN4 |= {"num_attention_heads": 24, "linear_num_value_heads": 48, "partial_rotary_factor": 0.25}
_QWEN4 |= {"indexer_head_dim": 128, "output_gate_type": "sigmoid", "eos_token_id": 0}
# A tenth of the release's table, which would take 95 GiB of the disk twice. It is never in memory.
_TABLE = {"ple_layer_ids": [1], "ngram_vocab_size_base": 2_000_000, "split_ngram_parts": 128}
LAYERS = {
    DEFAULT: (DEFAULT, {"first_k_dense_replace": 0}),
    "glm5_next": ("glm5_next", _GLM | {"layer_types": ["indexed_attention"]}),
    "glm5_next-linear": ("glm5_next", _GLM | {"layer_types": ["linear_attention"]}),
    "qwen4": ("qwen4_moe", _QWEN4 | {"layer_types": ["full_attention"]}),
    "qwen4-linear": ("qwen4_moe", _QWEN4 | _TABLE | {"layer_types": ["linear_attention"]}),
}
_TOY = {"n_group": 1, "topk_group": 1, "ngram_vocab_size_base": 1000}
_TOY |= {"linear_num_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "projection_intermediate_size": 64}


def layer_config(name: str, toy: dict[str, int]) -> PreTrainedConfig:
    """`toy` has sizes in the place of the release's."""
    model_type, keys = LAYERS[name]
    keys = keys | {"num_hidden_layers": 1, "vocab_size": VOCABULARY} | toy
    if name == DEFAULT:
        return AutoConfig.for_model(model_type, **keys)
    tower = _TOWER | {"out_hidden_size": 64}
    keys |= _TOY | {"num_experts": toy["n_routed_experts"]} if toy else {}
    return AutoConfig.for_model(model_type, text_config=keys, vision_config=tower)


def index_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The whole numbers by which an n-gram is hashed to a table's rows, by the last part of their names."""
    if not (table := next((module for module in model.modules() if hasattr(module, "head_vocab_sizes")), None)):
        return {}
    return {
        "layer_multipliers": torch.randint(2**40, (table.ngram_size,)) | 1,
        "ngram_heads_vocab_sizes": torch.tensor(table.head_vocab_sizes),
        "ngram_heads_offsets": torch.tensor(table.head_offsets),
    }
