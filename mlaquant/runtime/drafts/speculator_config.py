"""The config of a draft in the `speculators` format.

That package writes every key. Where one is missing all the same, the default is vLLM's, which would serve the draft.
"""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.runtime.model_config import Limits
from mlaquant.runtime.rope import RoPEConfig
from mlaquant.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """The keys of transformers' Llama or Qwen3 config that shape a draft's layers."""

    model_type: Literal["llama", "qwen3"] = "llama"
    hidden_act: Literal["silu"] = "silu"
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("'num_key_value_heads' must divide 'num_attention_heads'")
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("'layer_types' is shorter than 'num_hidden_layers'")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        slides = self.layer_types and self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides and (self.use_sliding_window or self.model_type != "qwen3") else None

    def rope(self, name: str) -> RoPEConfig:
        """One for all layers. Where each kind of layer has its own, the package takes the sliding one's."""
        given = self.rope_scaling or self.rope_parameters or {}
        older = {"rope_theta": self.rope_theta or 1e4, "partial_rotary_factor": self.partial_rotary_factor or 1}
        try:
            parameters = older | {"rope_type": given.get("type", "default")} | given.get("sliding_attention", given)
            if not 2 <= (size := int(self.head_size * parameters["partial_rotary_factor"])) <= self.head_size:
                raise ValueError("partial_rotary_factor")
            return RoPEConfig.of(parameters, size // 2 * 2, self.max_position_embeddings)
        except InputError as error:
            raise InputError(f"The draft {name}: {error}") from error
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The draft {name} has 'rope_parameters' that make no sense ({error}).") from error


@dataclass(frozen=True)
class _ProposalMethod:
    speculative_tokens: PositiveInt


@dataclass(frozen=True)
class _Speculation:
    proposal_methods: list[_ProposalMethod]

    def __post_init__(self) -> None:
        if not self.proposal_methods:
            raise ValueError("'proposal_methods' is empty")


@dataclass(frozen=True, kw_only=True)
class SpeculatorConfig:
    """What all kinds share."""

    transformer_layer_config: LayerConfig
    speculators_config: _Speculation
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None

    @property
    def vocab_size(self) -> int:
        """Of the draft's head."""
        return self.draft_vocab_size or self.transformer_layer_config.vocab_size

    @property
    def target_size(self) -> int:
        return self.target_hidden_size or self.transformer_layer_config.hidden_size

    @property
    def most_tokens(self) -> int | None:
        """How many it can propose at a time, if there is a limit."""
        return None

    def layer_ids(self, layers: int) -> list[int]:
        """The layers whose inputs it reads, of a model that has so many."""
        raise NotImplementedError

    def require_suits(self, name: str, model: Checkpoint) -> None:
        own, layers, hidden_size = model.location.name, model.architecture.layers, model.architecture.hidden
        advice = "It was trained for another model."
        if (size := self.transformer_layer_config.vocab_size) != (vocab_size := Limits.of(model).vocab_size):
            raise InputError(f"The draft {name} has a 'vocab_size' of {size}, and {own} of {vocab_size}. {advice}")
        if self.target_size != hidden_size:
            raise InputError(
                f"The draft {name} reads states of size {self.target_size}, and {own} has a 'hidden_size' of "
                f"{hidden_size}. {advice}"
            )
        ids = self.layer_ids(layers)
        if not ids or len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) <= layers:
            raise InputError(
                f"The draft {name} reads the states before layers {ids}. These ids must be distinct, and from 0 to "
                f"{layers}, which is the number of layers in {own}."
            )
