"""A toy of DeepSeek V4.1 with the release's names, types and config keys. transformers has no such model."""

import json

import torch
from safetensors.torch import save_file

from tests.helpers.releases import YARN, to_mxfp4
from tests.helpers.toys import save_tokenizer

TEXT = {
    "model_type": "deepseek_v41_text", "vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 128,
    "o_groups": 2, "o_lora_rank": 128, "moe_intermediate_size": 128, "n_routed_experts": 4, "n_shared_experts": 1,
    "num_experts_per_tok": 2, "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 1.5, "hidden_act": "silu", "swiglu_limit": 10.0, "rms_norm_eps": 1e-20,
    "max_position_embeddings": 512, "rope_theta": 10000, "compress_rope_theta": 160000, "rope_scaling": YARN,
    "sliding_window": 128, "compress_ratios": [0, 2, 1, 1, 0], "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3], "index_n_heads": 32, "index_head_dim": 32, "index_topk": 512,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "engram_layer_ids": [1], "engram_num_embeddings": [120],
    "engram_max_ngram_size": 3, "engram_vocab_size": 20, "engram_n_heads": 2, "engram_head_dim": 64,
    "engram_pad_token_id": 2, "engram_compressed_vocab_size": 99, "num_nextn_predict_layers": 1,
    "dspark_block_size": 5, "dspark_target_layer_ids": [2, 3], "dspark_markov_rank": 32, "dspark_n_routed_experts": 2,
    "tie_word_embeddings": False,
}  # fmt: skip
QUANTIZATION = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
CONFIG = {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "quantization_config": QUANTIZATION | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    "vision_config": {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64},
}


def make_v41(folder, **sizes):
    torch.manual_seed(0)
    text, tensors = TEXT | sizes, {}
    hidden, head, index = text["hidden_size"], text["head_dim"], text["index_head_dim"]

    def plain(name, *shape, dtype=torch.bfloat16):
        tensors[name] = (torch.randn(shape) * 0.05 + name.endswith("norm.weight")).to(dtype)

    def fp8(module, rows, columns, block_rows=32):
        tensors[f"{module}.weight"] = torch.randn(rows, columns).mul(50).to(torch.float8_e4m3fn)
        exponents = torch.randint(115, 119, (rows // block_rows, columns // 32), dtype=torch.uint8)
        tensors[f"{module}.scale"] = exponents.view(torch.float8_e8m0fnu)

    def block(prefix, experts):
        for side in ("attn", "ffn"):
            plain(f"{prefix}{side}_norm.weight", hidden)
            for name, shape in {"fn": (24, 4 * hidden), "base": (24,), "scale": (3,)}.items():
                plain(f"{prefix}hc_{side}_{name}", *shape, dtype=torch.float32)
        shapes = {"wq_a": (128, hidden), "wq_b": (4 * head, 128), "wkv": (head, hidden), "wo_a": (256, 2 * head)}
        for name, shape in (shapes | {"wo_b": (hidden, 256)}).items():
            fp8(f"{prefix}attn.{name}", *shape)
        for name, shape in {"attn.q_norm": (128,), "attn.kv_norm": (head,), "ffn.gate": (experts, hidden)}.items():
            plain(f"{prefix}{name}.weight", *shape)
        for name, size in {"attn.attn_sink": 4, "ffn.gate.bias": experts, "ffn.gate.bias_vl": experts}.items():
            plain(prefix + name, size, dtype=torch.float32)
        for name, shape in {"w1": (128, hidden), "w2": (hidden, 128), "w3": (128, hidden)}.items():
            fp8(f"{prefix}ffn.shared_experts.{name}", *shape)
            for module in (f"{prefix}ffn.experts.{expert}.{name}" for expert in range(experts)):
                codes, exponents = to_mxfp4(torch.randn(shape) * 0.05)
                tensors[f"{module}.weight"] = codes.view(torch.int8)
                tensors[f"{module}.scale"] = exponents.view(torch.float8_e8m0fnu)

    for layer in range(4):
        block(f"layers.{layer}.", 4)
    for attention in (f"layers.{layer}.attn." for layer in text["index_source_layer_ids"]):
        fp8(f"{attention}indexer.wq_b", 32 * index, 128)
        plain(f"{attention}indexer.weights_proj.weight", 32, hidden)
    for attention in (f"layers.{layer}.attn." for layer in text["kv_source_layer_ids"]):
        own = {"indexer.wk": (index, head), "indexer.k_norm": (index,), "compressor.norm": (head,)}
        for name, shape in (own | {"compressor.wkv": (head, hidden)}).items():
            plain(f"{attention}{name}.weight", *shape)
    plain("layers.1.attn.compressor.wgate.weight", head, hidden)
    fp8("layers.1.engram.embed", 120, 64, block_rows=1)
    fp8("layers.1.engram.wkv", 5 * hidden, 256)
    block("mtp.0.", 2)
    fp8("mtp.0.main_proj", hidden, 2 * hidden)
    others = dict.fromkeys(("embed.weight", "head.weight"), (320, hidden))
    others |= dict.fromkeys(("norm.weight", "image_start", "image_end", "image_newline"), (hidden,))
    others |= dict.fromkeys(("layers.1.engram.q_weight", "layers.1.engram.k_weight"), (4, hidden))
    others |= dict.fromkeys(("mtp.0.markov_head.embed.weight", "mtp.0.markov_head.head.weight"), (320, 32))
    others |= {"vision.blocks.0.attn.qkv.weight": (96, 32), "aligner.w1.weight": (hidden, 288)}
    for name, shape in others.items():
        plain(name, *shape)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"text_config": text}))
    save_tokenizer(folder)
    return folder
