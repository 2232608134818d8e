"""The modules that an engine builds from a config, each with the shape of its weight."""

from mlaquant.deploy.check.modules import Model
from mlaquant.families import EMBEDDING, HEAD, Architecture, Role

Shapes = dict[str, tuple[int, ...]]
"""A size of 0 is one that the config does not give."""


def outer_shapes(model: Model, architecture: Architecture) -> Shapes:
    table = (model.number("vocab_size"), architecture.hidden)
    return {EMBEDDING: table, "model.norm": table[1:]} | ({} if architecture.tied_head else {HEAD: table})


def draft_shapes(architecture: Architecture) -> Shapes:
    """What an MTP layer has beyond a decoder layer. Its embedding and head may be left to the model's."""
    hidden = architecture.hidden
    return {"eh_proj": (hidden, 2 * hidden), "enorm": (hidden,), "hnorm": (hidden,), "shared_head.norm": (hidden,)}


def routed_in_config(model: Model, architecture: Architecture, layer: int) -> bool | None:
    """Whether vLLM and SGLang give a layer experts. None if that rests on a default of the family's code."""
    config = model.config
    if layer >= architecture.layers or all(x.role is not Role.DENSE for x in architecture.family.linears.values()):
        return True
    if "first_k_dense_replace" in config:
        step = model.number("moe_layer_freq", 1) or 1
        return layer >= model.number("first_k_dense_replace") and layer % step == 0
    if isinstance(dense := config.get("mlp_only_layers"), list):
        return layer not in dense and (layer + 1) % (model.number("decoder_sparse_step") or 1) == 0
    return None


def layer_shapes(model: Model, architecture: Architecture, routed: bool) -> Shapes:
    """All but the routed experts and their router."""
    hidden = architecture.hidden
    attention = _latent(model, architecture) if architecture.family.is_mla else _grouped(model, architecture)
    shapes: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    if not routed:
        return shapes | _mlp("mlp.", model.number("intermediate_size"), hidden)
    shared = _mlp("mlp.shared_experts.", model.number("n_shared_experts") * architecture.expert_width, hidden)
    return shapes | shared if model.number("n_shared_experts") else shapes


def _mlp(prefix: str, width: int, hidden: int) -> Shapes:
    return {f"{prefix}{x}_proj": (width, hidden) for x in ("gate", "up")} | {f"{prefix}down_proj": (hidden, width)}


def _grouped(model: Model, architecture: Architecture) -> Shapes:
    hidden, heads = architecture.hidden, architecture.heads
    size = model.number("head_dim") or hidden // heads
    keys = (model.number("num_key_value_heads") * size, hidden)
    return {"q_proj": (heads * size, hidden), "k_proj": keys, "v_proj": keys, "o_proj": (hidden, heads * size)}


def _latent(model: Model, architecture: Architecture) -> Shapes:
    def total(*sizes: int) -> int:
        return sum(sizes) if all(sizes) else 0

    hidden, heads = architecture.hidden, architecture.heads
    keys = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    q_rank, kv_rank, nope, rope, value = map(model.number, keys)
    queries = heads * total(nope, rope)
    shapes: Shapes = {
        "kv_a_proj_with_mqa": (total(kv_rank, rope), hidden),
        "kv_a_layernorm": (kv_rank,),
        "kv_b_proj": (heads * total(nope, value), kv_rank),
        "o_proj": (hidden, heads * value),
    }
    if q_rank:
        shapes |= {"q_a_proj": (q_rank, hidden), "q_a_layernorm": (q_rank,), "q_b_proj": (queries, q_rank)}
    else:
        shapes["q_proj"] = (queries, hidden)
    # With either of these two keys, only some layers have an indexer.
    if model.number("index_topk") and not {"index_topk_freq", "index_topk_pattern"} & model.config.keys():
        count, size = model.number("index_n_heads"), model.number("index_head_dim")
        indexer = {"wq_b": (count * size, q_rank), "wk": (size, hidden), "weights_proj": (count, hidden)}
        shapes |= {f"indexer.{name}": shape for name, shape in indexer.items()} | {"indexer.k_norm": (size,)}
    return shapes
