"""The numbers that shape a model's computation. They come from the config's fields, never from its name."""

from dataclasses import dataclass
from typing import NamedTuple

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.errors import InputError
from mlaquant.kernels.decode.operands import Routing
from mlaquant.runtime.rotary import Frequencies
from mlaquant.stream.config import build_config


class Latent(NamedTuple):
    """MLA's widths."""

    query_rank: int | None
    rank: int
    plain: int
    """The part of a query's head that is not turned."""
    value: int


class Sparse(NamedTuple):
    """The indexer's sizes."""

    heads: int
    width: int
    top: int
    interleaved: bool


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    vocabulary: int
    context: int
    hidden: int
    epsilon: float
    heads: int
    cached_heads: int
    key_width: int
    """Of a cached key: all of a head, or MLA's turned part."""
    latent: Latent | None
    sparse: Sparse | None
    softmax_scale: float
    frequencies: Frequencies
    interleaved: bool
    routing: Routing
    dense_width: int
    shared_width: int
    tied: bool
    embedding_factor: float
    residual_factor: float
    logit_divisor: float

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Blueprint":
        """transformers supplies the defaults, and brings the several spellings of rotary settings to one."""
        config, architecture = build_config(checkpoint), checkpoint.architecture
        fields = {"rope_interleave": architecture.family.is_mla, **architecture.family.routing}
        fields |= {key: x for key, x in (checkpoint.config | config.to_dict()).items() if x is not None}
        for key, known in (("hidden_act", ["silu"]), ("scoring_func", ["sigmoid", "softmax"])):
            if fields[key] not in known:
                raise InputError(f"{checkpoint.location.name}: the runtime has no '{key}' called {fields[key]!r}.")
        if getattr(config, "sliding_window", None) and fields.get("use_sliding_window"):
            raise InputError(f"{checkpoint.location.name}: the runtime has no sliding window ('use_sliding_window').")

        heads, rope, context = architecture.heads, fields["rope_parameters"], fields["max_position_embeddings"]
        latent = sparse = None
        if architecture.family.is_mla:
            rank = getattr(config, "q_lora_rank", None)
            latent = Latent(rank, fields["kv_lora_rank"], fields["qk_nope_head_dim"], fields["v_head_dim"])
            frequencies = Frequencies.of(rope, key_width := fields["qk_rope_head_dim"], context)
            scale = (latent.plain + key_width) ** -0.5 * frequencies.sharpening
            if fields.get("index_topk"):
                sizes = fields["index_n_heads"], fields["index_head_dim"], fields["index_topk"]
                sparse = Sparse(*sizes, fields.get("indexer_rope_interleave", False))
        else:
            key_width = fields.get("head_dim", architecture.hidden // heads)
            frequencies = Frequencies.of(rope, int(key_width * rope.get("partial_rotary_factor", 1)), context)
            scale = fields.get("attention_multiplier", key_width**-0.5)

        groups = 1 if fields.get("topk_method") == "greedy" else fields.get("n_group") or 1
        routing = Routing(
            fields["num_experts_per_tok"], fields["scoring_func"] == "sigmoid", groups, fields.get("topk_group") or 1,
            bool(fields.get("norm_topk_prob")), fields.get("routed_scaling_factor", 1.0),
        )  # fmt: skip
        allowed = architecture.experts // groups * min(groups, routing.top_groups)
        if architecture.experts % groups or not 0 < routing.top <= allowed:
            raise InputError(
                f"{checkpoint.location.name}: 'num_experts_per_tok', 'n_group' and 'topk_group' do not fit "
                f"{architecture.experts} experts."
            )
        return cls(
            vocabulary=fields["vocab_size"],
            context=context,
            hidden=architecture.hidden,
            epsilon=fields["rms_norm_eps"],
            heads=heads,
            cached_heads=1 if latent else fields["num_key_value_heads"],
            key_width=key_width,
            latent=latent,
            sparse=sparse,
            softmax_scale=scale,
            frequencies=frequencies,
            interleaved=fields["rope_interleave"],
            routing=routing,
            dense_width=fields["intermediate_size"],
            shared_width=fields.get("n_shared_experts", 0) * architecture.expert_width,
            tied=fields["tie_word_embeddings"],
            embedding_factor=fields.get("embedding_multiplier", 1.0),
            residual_factor=fields.get("residual_multiplier", 1.0),
            logit_divisor=fields.get("logits_scaling", 1.0),
        )
