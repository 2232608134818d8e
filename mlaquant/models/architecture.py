"""A family with one model's sizes, and the role of each of its modules."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mlaquant.models.config import LenientConfig
from mlaquant.models.linears import Linear, Role
from mlaquant.models.names import EMBEDDING, HEAD, layer_prefix, split_layer
from mlaquant.utils.errors import InputError

if TYPE_CHECKING:
    from mlaquant.models.family import Family

MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
MTP_TREE = re.compile(r"(model\.)?(mtp|mtp_layers|dfly_layers)\.")
_MOST_MTP_LAYERS = 16


def _recurrent_layers(config: Mapping[str, Any], layers: int, origin: str) -> frozenset[int]:
    if isinstance(kinds := config.get("layer_types"), list):
        return frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")
    if isinstance(linear := config.get("linear_attn_config"), dict):
        numbers = linear.get("kda_layers")
        if not isinstance(numbers, list) or any(type(number) is not int for number in numbers):
            raise InputError(f"{origin}: 'kda_layers' in 'linear_attn_config' must be a list of layer numbers.")
        return frozenset(number - 1 for number in numbers)  # Kimi counts from 1
    step = config.get("full_attention_interval")
    if type(step) is int and step:
        return frozenset(layer for layer in range(min(layers, 2**16)) if (layer + 1) % step)
    return frozenset()


def _shares_indices(config: Mapping[str, Any]) -> bool:
    if isinstance(kinds := config.get("indexer_types") or config.get("index_topk_pattern"), list | str):
        return "shared" in kinds or "S" in kinds
    return config.get("index_topk_freq") not in (None, 0, 1)


def _inside(name: str, trees: tuple[str, ...]) -> bool:
    return any(name == tree or name.startswith(f"{tree}.") for tree in trees)


@dataclass(frozen=True)
class Architecture:
    """A family with one model's sizes."""

    family: "Family"
    config: LenientConfig = field(compare=False, repr=False)
    """That of the language model."""
    layers: int
    hidden: int
    heads: int
    experts: int
    expert_width: int
    expert_inputs: int
    """The inputs of a routed expert, which need not be the hidden state."""
    mtp_layers: int
    tied_head: bool
    open_mtp: bool = False
    """Whether the linears of MTP layers have roles like any other layer's."""
    recurrent_layers: frozenset[int] = frozenset()
    """Those with linear attention, which has no KV cache."""
    streams: int = 1
    """How many copies of the hidden state pass from layer to layer."""
    shared_indices: int = 0
    """The positions that a sparse layer picks for each token, if later layers reuse its choice."""
    key_head_size: int | None = None
    """Set where FP8 blocks may start anew at each head of the keys."""
    expert_key: str = field(default="n_routed_experts", compare=False)
    """The config's key for `experts`."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], origin: str) -> "Architecture":
        from mlaquant.models.families import family_of  # they import this class

        return family_of(config, origin).architecture(config, origin)

    @classmethod
    def from_keys(cls, family: "Family", config: LenientConfig, origin: str) -> "Architecture":
        """With the sizes under the keys that the family names."""

        def size(*keys: str) -> int:
            key = next((key for key in keys if config.get(key)), keys[0])
            value = config.get(key)
            if type(value) is not int or value <= 0:
                raise InputError(f"{origin}: '{key}' must be a positive whole number, not {value!r}.")
            if value >= 2**63:
                raise InputError(f"{origin}: '{key}' is past the limit of 2^63, which no model comes near.")
            return value

        return cls(
            family,
            config,
            layers=(layers := size("num_hidden_layers")),
            hidden=size("hidden_size"),
            heads=size("num_attention_heads"),
            experts=size(*family.expert_count_keys),
            expert_width=size(family.expert_width_key),
            mtp_layers=size(*MTP_KEYS) if any(config.get(key) for key in MTP_KEYS) else 0,
            tied_head=bool(config.get("tie_word_embeddings")),
            expert_inputs=size(family.expert_input_key),
            recurrent_layers=_recurrent_layers(config, layers, origin),
            streams=size(family.streams_key) if family.streams_key else 1,
            shared_indices=size("index_topk") if _shares_indices(config) else 0,
            key_head_size=size("head_dim") if family.fp8_by_heads else None,
            expert_key=next(key for key in family.expert_count_keys if config.get(key)),
        )

    def with_mtp_names(self) -> "Architecture":
        """With common names for the MTP layers of a tree like `mtp.*`, as further layers. Only quantizing needs it."""
        family, counted = self.family, replace(self, mtp_layers=self.mtp_layers or 1)  # engines draft with the first
        if not family.mtp_names or not family.speculates(counted):
            return self
        outer = {
            (layer_prefix(self.layers + index) + local).rstrip("."): disk.format(index)
            for index in reversed(range(_MOST_MTP_LAYERS))  # so that what they share belongs to the first
            for local, disk in family.mtp_names.items()
        }
        naming = replace(family.naming, outer={**family.naming.outer, **outer})
        return replace(counted, family=replace(family, naming=naming))

    @property
    def cached_layers(self) -> list[int]:
        return [layer for layer in range(self.layers) if self.attentions(layer)]

    def attentions(self, layer: int) -> list[str]:
        """A layer's modules that have a KV cache."""
        return [layer_prefix(layer) + name for name in self.family.attentions(self, layer)]

    @property
    def experts_per_token(self) -> int:
        count = self.config.number("num_experts_per_tok") or self.config.number("num_experts_per_token") or 1
        if count >= 2**63:
            raise InputError("The config's 'num_experts_per_tok' is past the limit of 2^63, which no model comes near.")
        return count

    @property
    def kda_channels(self) -> int:
        """The width of Kimi's kind of linear attention, in which each channel decays at its own rate. 0 for others."""
        own, config = self.config.section("linear_attn_config"), self.config
        width = own.number("num_heads") * own.number("head_dim")
        return width or (config.number("linear_num_heads") or self.heads) * config.number("linear_head_dim")

    @property
    def router_groups(self) -> int:
        """The groups of experts that the router chooses among first."""
        groups = self.config.number("n_group" if "n_group" in self.config else "num_expert_group")
        return groups if groups > 0 and self.experts % groups == 0 else 1

    def expert_shape(self, projection: str) -> tuple[int, int]:
        width, inputs = self.expert_width, self.expert_inputs
        return (inputs, width) if projection == "down_proj" else (width, inputs)

    def is_moe(self, layer: int) -> bool | None:
        """Whether vLLM and SGLang give a layer experts. None if the config does not settle that."""
        if layer >= self.layers:
            return True
        return None if self.family.described else self.family.is_moe(self, layer)

    def mtp_prefix(self, name: str) -> str | None:
        """The start of the names of the draft layer that `name` belongs to, if it does."""
        layer, _ = split_layer(name)
        if layer is not None:
            return layer_prefix(layer) if layer >= self.layers else None
        tree = MTP_TREE.match(name)
        return tree[0] if tree else None

    def linear(self, module: str) -> Linear | None:
        """What kind of linear layer a module is, if it is one that can be quantized."""
        if module not in self._linears:
            self._linears[module] = self._linear(module)
        return self._linears[module]

    @cached_property
    def _linears(self) -> dict[str, Linear | None]:
        return {}

    def _linear(self, module: str) -> Linear | None:
        layer, local = split_layer(module)
        if layer is None:
            return Linear(Role.HEAD, "outputs") if module == HEAD and not self.tied_head else None
        owner, _, projection = local.rpartition(".")
        experts, _, number = owner.rpartition(".")
        if experts == self.family.experts and number.isdigit():
            return self.family.expert_linears.get(projection)
        if owner == "self_attn" and (layer in self.recurrent_layers or not self.family.quantizes_attention):
            return None  # engines fuse these matrices each in its own way
        return None if layer >= self.layers and local in self.family.mtp_fixed else self.family.linears.get(local)

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return {}

    def role(self, module: str) -> Role:
        if module not in self._roles:  # the engines' rules ask again for each layout
            self._roles[module] = self._role(module)
        return self._roles[module]

    def _role(self, module: str) -> Role:
        linear = self.linear(module)
        if self.mtp_prefix(module) and not (linear and self.open_mtp):
            return Role.MTP
        if linear:
            return linear.role
        layer, local = split_layer(module)
        if local in self.family.routers:
            return Role.ROUTER
        if module in (EMBEDDING, HEAD):  # engines ignore a tied head's tensor
            return Role.EMBEDDING
        if _inside(module, self.family.towers):
            return Role.VISION
        if layer in self.recurrent_layers and _inside(local, ("self_attn", "linear_attn", "mamba", "mixer")):
            return Role.RECURRENT
        if module.endswith("norm"):
            return Role.NORM
        return Role.FIXED if _inside(local, self.family.fixed) or local == "self_attn" else Role.UNKNOWN

    def fused_group(self, module: str) -> str:
        """A name shared by the modules that engines merge, which need one scheme and one global scale."""
        linear = self.linear(module)
        return f"{module.rpartition('.')[0]}.{linear.fused[0]}" if linear and linear.fused else module

    def input_place(self, module: str) -> str:
        """A name shared by the modules whose inputs get one scale: a fused group, across all of a layer's experts."""
        module = self.fused_group(module)
        if (linear := self.linear(module.replace("gate_up_proj", "gate_proj"))) and linear.role is Role.EXPERT:
            experts, _, projection = module.rsplit(".", 2)
            return f"{experts}.{projection}"
        return module

    def scheme_group(self, module: str) -> str:
        """A name shared by the modules that engines load only if all or none of them are quantized."""
        return module.rsplit(".", 2)[0] if self.role(module) is Role.EXPERT else self.fused_group(module)
