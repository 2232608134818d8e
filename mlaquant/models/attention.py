"""The modules of each common kind of attention, with the shapes of their weights."""

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import LenientConfig
from mlaquant.models.shapes import Shapes, prefixed


def gqa(config: LenientConfig, hidden: int, v_head_dim: int = 0, gated: bool = False, qk_norm: bool = False) -> Shapes:
    """Grouped-query attention. If it is `gated`, q_proj also has the rows of a gate on the output."""
    heads, kv_heads = config.number("num_attention_heads"), config.number("num_key_value_heads")
    head_dim = config.number("head_dim") or hidden // heads
    v_head_dim = v_head_dim or head_dim
    shapes: Shapes = {
        "q_proj": (heads * head_dim * (2 if gated else 1), hidden),
        "k_proj": (kv_heads * head_dim, hidden),
        "v_proj": (kv_heads * v_head_dim, hidden),
        "o_proj": (hidden, heads * v_head_dim),
    }
    if qk_norm or config.get("use_qk_norm"):
        shapes |= {"q_norm": (head_dim,), "k_norm": (head_dim,)}
    return prefixed("self_attn.", shapes)


def mla(model: Architecture, layer: int) -> Shapes:
    """Multi-head latent attention, with DeepSeek V3.2's indexer where the config asks for one."""

    def total(*keys: str) -> int:
        sizes = [config.number(key) for key in keys]
        return sum(sizes) if all(sizes) else 0

    config, hidden, heads = model.config, model.hidden, model.heads
    q_lora_rank, kv_lora_rank, v_head_dim = map(config.number, ("q_lora_rank", "kv_lora_rank", "v_head_dim"))
    queries = heads * total("qk_nope_head_dim", "qk_rope_head_dim")
    shapes: Shapes = {
        "kv_a_proj_with_mqa": (total("kv_lora_rank", "qk_rope_head_dim"), hidden),
        "kv_a_layernorm": (kv_lora_rank,),
        "kv_b_proj": (heads * total("qk_nope_head_dim", "v_head_dim"), kv_lora_rank),
        "o_proj": (hidden, heads * v_head_dim),
    }
    if q_lora_rank:
        shapes["q_a_proj"] = (q_lora_rank, hidden)
        shapes["q_a_layernorm"] = (q_lora_rank,)
        shapes["q_b_proj"] = (queries, q_lora_rank)
    else:
        shapes["q_proj"] = (queries, hidden)
    if config.get("mla_use_output_gate"):
        shapes["g_proj"] = (heads * v_head_dim, hidden)
    # Where layers share their top-k indices, only some have an indexer.
    if config.number("index_topk") and (not model.shared_indices or config.entry("indexer_types", layer) == "full"):
        index_dim = config.number("index_head_dim")
        shapes |= indexer_queries(model) | {"indexer.wk": (index_dim, hidden), "indexer.k_norm": (index_dim,)}
    return prefixed("self_attn.", shapes)


def indexer_queries(model: Architecture, queries: str = "wq_b", weights: str = "weights_proj") -> Shapes:
    """The matrices by which an indexer of sparse attention makes its queries, and weighs their heads."""
    heads, head_dim, q_lora_rank = map(model.config.number, ("index_n_heads", "index_head_dim", "q_lora_rank"))
    return prefixed("indexer.", {queries: (heads * head_dim, q_lora_rank), weights: (heads, model.hidden)})


def kda(model: Architecture) -> Shapes:
    """Kimi's delta attention, a kind of linear attention."""
    config, hidden = model.config.section("linear_attn_config"), model.hidden
    heads, head_dim = config.number("num_heads"), config.number("head_dim")
    kernel = model.config.number("linear_conv_kernel_dim") or config.number("short_conv_kernel_size", 4)
    width = heads * head_dim
    shapes: Shapes = {f"{x}_proj": (width, hidden) for x in "qkv"}
    shapes |= {f"{x}_conv1d": (width, 1, kernel) for x in "qkv"}
    shapes["forget_gate.f_a_proj"] = (head_dim, hidden)
    shapes["forget_gate.f_b_proj"] = (width, head_dim)
    shapes["b_proj"] = (heads, hidden)
    if config.get("use_full_rank_gate"):
        shapes["g_proj"] = (width, hidden)
    else:
        shapes |= {"g_a_proj": (head_dim, hidden), "g_b_proj": (width, head_dim)}
    return prefixed("self_attn.", shapes | {"o_proj": (hidden, width), "o_norm": (head_dim,)})
