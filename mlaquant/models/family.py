"""What a model family states about itself. The defaults are those of DeepSeek V3 and its like.

A near relative of a known family is a row: `replace(V3, title=...)`. One with other tensors or keys is a subclass.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from mlaquant.models import attention, shapes
from mlaquant.models.architecture import Architecture
from mlaquant.models.config import Config, LenientConfig, text_config
from mlaquant.models.linears import EXPERT_LINEARS, STACKS, Linear, Role, Stack
from mlaquant.models.names import EMBEDDING, Naming, layer_prefix
from mlaquant.models.parsers import Parsers
from mlaquant.models.quirks import QuantizedModules, Quirks
from mlaquant.models.rewrites import Rewrite
from mlaquant.models.shapes import Shapes
from mlaquant.utils.engine_names import SERVERS
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault

if TYPE_CHECKING:
    from mlaquant.models.derived.disk import Conversion

StaleKey = tuple[str, object, tuple[str, ...]]
"""A config key, the value that the tensors call for, and the engines that fail with another."""


def layer_kinds(layers: Sequence[Shapes], prefix: str, having: object, lacking: object) -> list[object]:
    """For each layer, `having` if the name of one of its tensors starts with the prefix, and otherwise `lacking`."""
    return [having if any(name.startswith(prefix) for name in layer) else lacking for layer in layers]


@dataclass(frozen=True)
class Family:
    """Module names are the common ones, relative to a decoder layer, unless said otherwise."""

    title: str
    linears: Mapping[str, Linear]
    """Those that can be quantized, apart from the routed experts."""
    classes: tuple[str, ...]
    """The `architectures` under which the engines build these tensors."""
    described: bool = False
    """Whether a recipe describes it, so that neither its config's keys nor the engines' code for it are known."""
    derived: ClassVar[bool] = False

    # Modules and tensors
    experts: str = "mlp.experts"
    expert_linears: Mapping[str, Linear] = field(default_factory=EXPERT_LINEARS.copy)
    routers: tuple[str, ...] = ("mlp.gate",)
    fixed: tuple[str, ...] = ("self_attn.indexer",)
    """Trees of modules that are known, and are never quantized."""
    quantizes_attention: bool = True
    """False if the engines fuse its matrices in different ways, so that no one grouping fits both."""
    towers: tuple[str, ...] = ()
    """The trees beside the decoder, as on disk. They are copied."""
    stacked: tuple[str, ...] | None = None
    """The 3-D gate/up and down tensors, where unquantized experts load under no other names."""
    linear_attention: str | None = None
    """The module with the `A_log` and `dt_bias` of a layer of linear attention, if the family has such layers."""
    qk_norm: bool = False
    """Whether attention norms each head's queries and keys, even without `use_qk_norm`."""
    sinks: bool = False
    """Whether attention has a learned sink, which PyTorch's fused kernels lack."""
    norm_offset: float = 0.0
    """What a norm adds to its stored weight."""
    routes_by_token: bool = False
    """Whether some layers choose experts by token id."""
    fp32_router_bias: bool = True
    """Whether the release stores it so."""
    fp8_by_heads: bool = False
    """Whether the FP8 blocks of keys and values may start anew at each head."""
    mtp_has_head: bool = True
    """Whether an MTP layer among the decoder's stores its own copies of the embedding and the head."""
    uncounted_mtp_layers: int = 0
    """The MTP layers of a release whose config does not count them."""

    # Names
    naming: Naming = field(default_factory=Naming)
    mtp_names: Mapping[str, str] = field(default_factory=dict)
    """Where MTP layers lie in a tree of their own: the disk's name for layer {}, and for modules that it renames."""
    draft_names: Mapping[str, str] = field(default_factory=dict)
    """What only the runtime needs of the first such layer, by common names, where {} is that layer's.

    What joins the layer's streams takes the name of the model's own.
    """
    renames: Mapping[str, str] = field(default_factory=dict)
    """Tensors that transformers' modules know by another name than the disk's."""
    respellings: Mapping[str, str] = field(default_factory=dict)
    """Patterns for what transformers saves under neither the common name nor the release's, and the release's."""
    joined: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Tensors of transformers' modules that are several on disk, in the order of their rows."""
    padded: tuple[str, ...] = ()
    """Vectors that may be longer on disk, or have more dimensions. The first values count."""
    conversions: Mapping[str, "Conversion"] = field(default_factory=dict)
    """By their full names, those that transformers makes from the disk's in another way. They are never quantized."""

    # Config keys
    expert_count_keys: tuple[str, ...] = ("n_routed_experts", "num_experts", "num_local_experts")
    engine_count_keys: tuple[str, ...] = ()
    """Those of them that the engines go by, where that does not depend on the config."""
    draft_count_key: str = ""
    """It counts the routed experts of a draft layer, where that may have fewer."""
    expert_width_key: str = "moe_intermediate_size"
    expert_input_key: str = "hidden_size"
    shared_count_keys: tuple[str, ...] = ("num_shared_experts", "n_shared_experts")
    streams_key: str | None = None
    """It counts the copies of the hidden state that pass from layer to layer."""
    residual_key: str | None = None
    """It multiplies the MLP's output before that joins the hidden state."""
    routing: Mapping[str, Any] = field(default_factory=lambda: {"scoring_func": "sigmoid"})
    """What the family's code assumes of the keys of its router and indexer, where its config lacks them."""

    # Running it
    runs: bool = True
    """Whether transformers, or `own_model`, can build it without the checkpoint's code."""
    own_model: str | None = None
    """The file of layerwise/ that adds `build_as` to transformers."""
    build_as: str | None = None
    """The transformers model type to build, where the family's own needs remote code."""
    mtp_kinds: Mapping[str, str] = field(default_factory=dict)
    """An MTP layer's entries in transformers' lists of layers, where they may not be the last layer's."""
    mtp_fixed: tuple[str, ...] = ()
    """An MTP layer's linears that are never quantized, since vLLM builds them in BF16 whatever the config says."""
    text_model: str | None = None
    """The model type of a multimodal family's language model, saved by itself."""
    native_attention: bool = True
    """Whether the runtime has kernels for its attention. Otherwise that runs in transformers' layers."""

    # The engines
    ties_head: bool = False
    """Whether all engines' classes take the head from the embedding where the config ties them."""
    moves_experts: tuple[str, ...] = SERVERS
    """The engines whose code for it can replicate experts and move them between ranks."""
    fuses_experts: bool = False
    """Whether vLLM takes its INT4 experts only with the gate and up rows alternating in one matrix."""
    has_draft_class: bool = False
    """Whether vLLM and SGLang both have a class for its MTP layer. `mtp_names` says so too."""
    parsers: Parsers = field(default_factory=Parsers)
    quirks: Quirks = field(default_factory=Quirks)
    rewrites: Mapping[str, Rewrite] = field(default_factory=dict)
    """How `rename` makes it another model type, for each that is sound."""
    why_no_rewrite: str | None = None

    def require_runnable(self) -> None:
        if not self.runs:
            raise InputError(
                f"{self.title} cannot be run here: transformers has no such model, and mlaquant never runs a "
                "checkpoint's model code. So it has no calibration, 'validate' or 'generate'. These work: 'plan', "
                "'quantize' without --calibration and --validate, 'check', 'split' and 'dequantize'."
            )

    @property
    def built_in(self) -> bool:
        return not self.described and not self.derived

    @property
    def has_dense_layers(self) -> bool:
        return any(linear.role is Role.DENSE for linear in self.linears.values())

    @property
    def adds_experts(self) -> bool:
        """Whether a layer is known to just add its experts' output to the state. Calibration then runs it less."""
        return not self.streams_key and not self.derived

    def variant(self, config: Mapping[str, Any]) -> "Family":
        """The family of one config, where several share a model type."""
        return self

    def architecture(self, config: Mapping[str, Any], origin: str) -> Architecture:
        return Architecture.from_keys(self, LenientConfig(text_config(config)), origin)

    @property
    def stacks(self) -> Mapping[str, Stack]:
        """The 3-D tensors of all experts, in each spelling."""
        names = (f"{self.experts}.gate_up_proj", f"{self.experts}.down_proj", *(self.stacked or ()))
        return dict(zip(names, (STACKS["gate_up_proj"], STACKS["down_proj"]) * 2, strict=False))

    def respelled(self, name: str) -> str:
        """The release's name for a tensor that transformers saved under another."""
        for pattern, released in self.respellings.items():
            name = re.sub(pattern, released, name)
        for released, own in self.renames.items():
            name = name.removesuffix(own) + released if name.endswith(f".{own}") else name
        return name

    @property
    def is_mla(self) -> bool:
        return any(linear.role is Role.KV_B for linear in self.linears.values())

    @property
    def vllm_naming(self) -> Naming:
        return self.naming if self.quirks.vllm_naming is None else self.quirks.vllm_naming

    @property
    def sglang_naming(self) -> Naming:
        return self.naming if self.quirks.sglang_naming is None else self.quirks.sglang_naming

    # The tensors that a config calls for

    def is_moe(self, model: Architecture, layer: int) -> bool | None:
        """Whether vLLM and SGLang give a layer experts. None if that rests on a default of their code."""
        config = model.config
        if not self.has_dense_layers:
            return True
        if "first_k_dense_replace" in config:
            return (
                layer >= config.number("first_k_dense_replace") and layer % (config.number("moe_layer_freq") or 1) == 0
            )
        if isinstance(dense := config.get("mlp_only_layers"), list):
            return layer not in dense and (layer + 1) % (config.number("decoder_sparse_step") or 1) == 0
        return None

    def attentions(self, model: Architecture, layer: int) -> tuple[str, ...]:
        return () if layer in model.recurrent_layers else ("self_attn",)

    def model_tensors(self, model: Architecture, experts: Sequence[int], vision: LenientConfig) -> Shapes:
        return shapes.model_tensors(model, experts, vision)

    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        if layer in model.recurrent_layers:
            return attention.kda(model)
        if self.is_mla:
            return attention.mla(model, layer)
        return attention.gqa(model.config, model.hidden, qk_norm=self.qk_norm)

    def shared_modules(self, model: Architecture) -> Shapes:
        """What a MoE block has beside the routed experts and their router."""
        count = max(map(model.config.number, self.shared_count_keys))
        return shapes.mlp("mlp.shared_experts.", count * model.expert_width, model.hidden) if count else {}

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        """A layer's tensors that are no module's weight. `check` looks only for their names."""
        if self.linear_attention and layer in model.recurrent_layers:
            return {f"{self.linear_attention}.{name}": (model.heads,) for name in ("A_log", "dt_bias")}
        if self.is_mla or layer in model.recurrent_layers or not model.config.get("attention_bias"):
            return {}
        modules = self.attention_modules(model, layer)
        return {f"self_attn.{x}_proj.bias": modules[f"self_attn.{x}_proj"][:1] for x in "qkv"}

    def outer_parameters(self, model: Architecture) -> Shapes:
        """The tensors outside the layers that are no module's weight."""
        return {}

    def mtp_modules(self, model: Architecture, index: int) -> Shapes:
        """What one of the MTP layers has beyond a decoder layer."""
        tables = ("embed_tokens", "shared_head.head") if self.mtp_has_head and not self.mtp_names else ()
        return shapes.mtp_modules(model) | dict.fromkeys(tables, shapes.outer_modules(model)[EMBEDDING])

    def mtp_tensors(self, model: Architecture, experts: Sequence[int]) -> Shapes:
        """Every tensor of the MTP layers, by its full name. Those in a tree of their own have only the disk's."""
        tree, tensors = self.mtp_names.get(""), Shapes()
        routed = () if self.mtp_kinds.get("mlp_layer_types") == "dense" else experts
        for index in range(model.mtp_layers or self.uncounted_mtp_layers):
            prefix = layer_prefix(layer := model.layers + index)
            held = shapes.layer_tensors(model, layer if tree else 0, routed)  # with an indexer, if the first has one
            held = shapes.prefixed(prefix, held | shapes.weights_of(self.mtp_modules(model, index)))
            naming = replace(self.naming, outer={prefix.rstrip("."): tree.format(index)}) if tree else Naming()
            tensors |= {naming.on_disk(name): shape for name, shape in held.items()}
        return tensors

    # Config keys that differ between the release, transformers and the engines

    def release_keys(self, saved: Config) -> Config:
        """The keys of the release's config, from those that transformers saves in their place. None removes one."""
        try:
            return {key: value for key, value in self._from_transformers(saved).items() if saved.get(key) != value}
        except (KeyError, TypeError, AttributeError):  # transformers did not write it
            return {}

    def _from_transformers(self, saved: Config) -> Config:
        return {}

    def transformers_keys(self, release: Config) -> Config:
        """The keys that transformers reads in the place of the release's."""
        return {}

    def transformers_type(self, config: Config) -> str:
        """The model type that transformers builds it as."""
        model_type: str = self.build_as or config["model_type"]
        if model_type == "deepseek_v3" and config.get("index_topk"):  # engines go by this key, whatever the name
            return "deepseek_v32"
        return model_type

    def assumed_keys(self, saved: Config) -> Config:
        """What transformers' code does whatever the config says, while the engines' code asks the config."""
        return {}

    def engine_class(self, saved: Config) -> str | None:
        """The class for `architectures`, where that is absent, or names a wrapper or a model without its head."""
        named = json.dumps(saved.get("architectures") or "").strip('[]"').replace("Kimi_K25", "KimiK25")
        if known := [name for name in self.classes if name in named]:
            return known[0] if [known[0]] != saved["architectures"][:1] else None
        if named and not named.endswith(("Model", "ValueHead", "ForConditionalGeneration")):
            return None
        own = f"{saved['model_type'].replace('_', '')}for"
        return next((name for name in self.classes if name.lower().startswith(own)), self.classes[0])

    # Config keys that a pruning left stale

    def expert_keys_read(self, config: Config) -> tuple[str, ...]:
        """Those of `expert_count_keys` that the engines go by."""
        first = "n_routed_experts" if "n_shared_experts" in config else "num_experts"
        return self.engine_count_keys or (first, "num_local_experts")

    def per_layer_keys(self, model: Architecture, layers: Sequence[Shapes]) -> dict[str, list[object]]:
        """The keys that have an entry for each layer, as the layers' tensors show them."""
        keys = {
            "indexer_types": layer_kinds(layers, "self_attn.indexer.", "full", "shared"),
            "mlp_layer_types": layer_kinds(layers, "mlp.up_proj.", "dense", "sparse"),
        }
        if self.linear_attention:
            keys["layer_types"] = layer_kinds(layers, f"{self.linear_attention}.", "linear_attention", "full_attention")
        return keys

    def stale_keys(self, model: Architecture, layers: Sequence[Shapes]) -> Iterator[StaleKey]:
        """Other keys that still describe the layers of before."""
        return iter(())

    # The family's own engine rules

    def speculates(self, model: Architecture) -> bool:
        """Whether the servers would draft with the MTP layer, given its tensors. A DSpark draft may take its place."""
        has_class = self.has_draft_class or bool(self.mtp_names)
        has_layers = bool(model.mtp_layers or self.uncounted_mtp_layers)
        return has_class and has_layers and not (self.mtp_names and "dspark_block_size" in model.config)

    def config_faults(self, model: Architecture) -> Iterator[Fault]:
        """What the engines' classes for it demand of config.json."""
        return iter(())

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        """What they demand of a checkpoint with 4-bit matrices, beyond what their quantization code does."""
        return iter(())
