"""DeepSeek V4.1: V4 with n-gram tables (Engram), layers that share their compressed cache, and a DSpark draft."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import Config, LenientConfig
from mlaquant.models.families.deepseek import DEEPSEEK_TOKENIZER
from mlaquant.models.families.deepseek_v4 import V4, DeepseekV4
from mlaquant.models.family import StaleKey
from mlaquant.models.names import layer_prefix
from mlaquant.models.parsers import Parser
from mlaquant.models.shapes import Shapes, layer_tensors, prefixed, weights_of

_TABLE_GROUP = 32


class DeepseekV41(DeepseekV4):
    def compression_modules(self, model: Architecture, layer: int) -> Shapes:
        config, shapes = model.config, Shapes()
        head_dim, index_heads, index_dim = map(config.number, ("head_dim", "index_n_heads", "index_head_dim"))
        if layer in _listed(config, "index_source_layer_ids"):
            shapes["indexer.wq_b"] = (index_heads * index_dim, config.number("q_lora_rank"))
            shapes["indexer.weights_proj"] = (index_heads, model.hidden)
        if layer in _listed(config, "kv_source_layer_ids"):
            shapes |= {"indexer.k_proj": (index_dim, head_dim), "indexer.k_norm": (index_dim,)} if shapes else {}
            shapes |= {"compressor.kv_proj": (head_dim, model.hidden), "compressor.kv_norm": (head_dim,)}
            if config.entry("compress_ratios", layer) != 1:
                shapes["compressor.gate_proj"] = (head_dim, model.hidden)
        return shapes

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        config, layers = model.config, _listed(model.config, "engram_layer_ids")
        shapes = {name: x for name, x in super().layer_parameters(model, layer).items() if "position_bias" not in name}
        if layer in layers:
            rows, width = config.entry("engram_num_embeddings", layers.index(layer)), config.number("engram_head_dim")
            rows = rows if type(rows) is int else 0
            lookups = (config.number("engram_max_ngram_size") - 1) * config.number("engram_n_heads")
            shapes |= {"engram.embed.codes": (rows, width), "engram.embed.exponents": (rows, width // _TABLE_GROUP)}
            shapes |= dict.fromkeys(("engram.q_weight", "engram.k_weight"), (model.streams, model.hidden))
            shapes["engram.wkv.weight"] = ((model.streams + 1) * model.hidden, lookups * width)
        return shapes

    def outer_parameters(self, model: Architecture) -> Shapes:
        return {}

    def mtp_tensors(self, model: Architecture, experts: Sequence[int]) -> Shapes:
        """The draft's large tensors. They have only the disk's names."""
        hidden, targets = model.hidden, len(_listed(model.config, "dspark_target_layer_ids"))
        markov = model.config.number("vocab_size"), model.config.number("dspark_markov_rank")
        own: Shapes = {"0.main_proj": (hidden, targets * hidden)}
        own |= {f"{model.mtp_layers - 1}.markov_head.{name}": markov for name in ("embed", "head")}
        tensors = prefixed("mtp.", weights_of(own)) if model.mtp_layers else {}
        for index in range(model.mtp_layers):
            for name, shape in layer_tensors(model, model.layers + index, experts).items():
                tensors[self.naming.on_disk(layer_prefix(0) + name).replace("layers.0.", f"mtp.{index}.")] = shape
        return tensors

    def _from_transformers(self, saved: Config) -> Config:
        return {}

    def per_layer_keys(self, model: Architecture, layers: Sequence[Shapes]) -> dict[str, list[object]]:
        return {}

    def stale_keys(self, model: Architecture, layers: Sequence[Shapes]) -> Iterator[StaleKey]:
        return iter(())


def _listed(config: LenientConfig, key: str) -> list[object]:
    return found if isinstance(found := config.get(key), list) else []


_LOCAL = {common: disk for common, disk in V4.naming.local.items() if "indexer" not in common} | {
    "self_attn.indexer.k_proj": "attn.indexer.wk",
    # A table has 100 GB, and engines take it only in FP8. Under these names it is no matrix, and is copied in pieces.
    "engram.embed.codes": "engram.embed.weight",
    "engram.embed.exponents": "engram.embed.scale",
}

FAMILIES = {
    "deepseek_v41": replace(
        DeepseekV41(**vars(V4)),
        title="DeepSeek V4.1",
        classes=("DeepseekV41ForCausalLM",),
        fixed=(*V4.fixed, "engram", "image_start", "image_end", "image_newline"),
        towers=("vision", "aligner"),
        naming=replace(V4.naming, local=_LOCAL),
        respellings={},
        mtp_names={},
        draft_count_key="dspark_n_routed_experts",
        runs=False,
        tool_parsers=(Parser(DEEPSEEK_TOKENIZER, "deepseek_v41", "deepseekv41"),),
        reasoning_parsers=(Parser(DEEPSEEK_TOKENIZER, "deepseek_v41", "deepseek-v41"),),
        quirks=replace(V4.quirks, fp8_block=32, in_sglang_kt=False),
    )
}
