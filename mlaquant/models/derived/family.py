"""A family whose facts were read from transformers' model for one config."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import Config, LenientConfig, text_config
from mlaquant.models.family import Family
from mlaquant.models.linears import Role, Stack
from mlaquant.models.names import layer_prefix, split_layer
from mlaquant.models.quirks import QuantizedModules
from mlaquant.models.shapes import Shapes, prefixed
from mlaquant.utils.faults import Fault

if TYPE_CHECKING:
    from mlaquant.models.derived.disk import DiskLayout


@dataclass(frozen=True, kw_only=True, eq=False)
class Derived(Family):
    derived: ClassVar[bool] = True

    config: Mapping[str, Any]
    """The keys that it was built from."""
    sizes: Mapping[str, Any]
    """The fields of its `Architecture`."""
    settings: Mapping[str, Any]
    """The language model's config as transformers reads it, with its defaults, and under its aliases too."""
    tensors: Shapes
    """Every tensor of the language model on disk, by its full name, but for the routed experts' matrices."""
    moe_layers: frozenset[int]
    attention_names: Sequence[tuple[str, ...]]
    """For each layer."""
    layouts: Mapping[str, Stack]
    """Every spelling of the stacks of experts."""
    disk: "DiskLayout" = field(repr=False)
    faults: Sequence[Fault] = ()
    """What the engines' classes demand of this config."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def architecture(self, config: Mapping[str, Any], origin: str) -> Architecture:
        settings = LenientConfig({**self.settings, **text_config(config)})
        return Architecture(self, settings, **self.sizes)

    @property
    def stacks(self) -> Mapping[str, Stack]:
        return self.layouts

    def is_moe(self, model: Architecture, layer: int) -> bool:
        return layer in self.moe_layers

    def attentions(self, model: Architecture, layer: int) -> tuple[str, ...]:
        return self.attention_names[layer] if layer < model.layers else super().attentions(model, layer)

    def shared_modules(self, model: Architecture) -> Shapes:
        shapes = {split_layer(name)[1].removesuffix(".weight"): shape for name, shape in self.tensors.items()}
        return {name: shapes[name] for name, x in self.linears.items() if x.role is Role.SHARED and name in shapes}

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        return iter(self.faults)

    def model_tensors(self, model: Architecture, experts: Sequence[int], vision: LenientConfig) -> Shapes:
        routed = (f"{layer_prefix(layer)}{self.experts}.{e}" for layer in sorted(self.moe_layers) for e in experts)
        matrices = {f"{start}.{x}.weight": model.expert_shape(x) for start in routed for x in self.expert_linears}
        tensors = self.tensors | matrices
        # transformers has no MTP layer. It is taken to be like the last with attention and experts, or with each.
        both = self.moe_layers.intersection(model.cached_layers)
        last = {max(both)} if both else {max(model.cached_layers, default=0), max(self.moe_layers)}
        draft = {split_layer(name)[1]: x for name, x in tensors.items() if split_layer(name)[0] in last}
        draft["eh_proj.weight"] = model.hidden, 2 * model.hidden
        for index in range(model.mtp_layers or self.uncounted_mtp_layers):
            tensors |= prefixed(layer_prefix(model.layers + index), draft)
        return tensors | self.disk.others

    def respelled(self, name: str) -> str:
        """transformers loads several spellings. The output gets the one that it saves."""
        name = super().respelled(name)
        if self._has(self.naming.common(name)):
            return name
        module, _, part = name.rpartition(".")
        if not (common := self.disk.common(name)) and (weight := self.disk.common(f"{module}.weight")):
            common = weight.removesuffix("weight") + part  # a quantized matrix's scales go with it
        return self.naming.on_disk(common) if common and self._has(common) else name

    def engine_class(self, saved: Config) -> str | None:
        """A release may name a multimodal class of its own, which the engines know and transformers does not."""
        named = str(saved.get("architectures"))
        return (
            None
            if "ForConditionalGeneration" in named and self.classes[0] not in named
            else super().engine_class(saved)
        )

    def _has(self, name: str) -> bool:
        layer, local = split_layer(name)
        of_experts = layer in self.moe_layers and (local in self.layouts or local.startswith(f"{self.experts}."))
        return of_experts or name in self.tensors or f"{name.rpartition('.')[0]}.weight" in self.tensors
