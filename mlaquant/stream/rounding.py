"""The rounding of activations and of the KV cache that a checkpoint declares, as the engines do it."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mlaquant.checkpoint.layouts import Packed
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.transfer import Lane
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.errors import CheckFailed, InputError, first_of
from mlaquant.formats.activations import Rule


class Rounding:
    """Call it with the name of a place and the values there. Most places leave them as they are.

    Engines keep the largest input scale of a fused group, and of a layer's experts.
    """

    def __init__(self, checkpoint: Checkpoint, as_reference: bool = False, enabled: bool = True) -> None:
        """As a reference, an FP8 release stands for its decoded weights."""
        self._place = checkpoint.architecture.input_place
        self._rules: dict[str, Rule] = {}
        self.caveats: list[str] = []
        if not enabled:
            return
        config = {
            key: x for key, x in checkpoint.quantization.items() if not (as_reference and key == "activation_scheme")
        }
        scales, lane = defaultdict[str, list[float]](list), Lane(torch.device("cpu"))
        for stored in checkpoint.activation_scales:
            module, _, part = checkpoint.architecture.family.naming.common(stored.name).rpartition(".")
            values = lane.load(stored).float()
            if part != "input_zero_point" and not ((values > 0) & values.isfinite()).all():
                raise CheckFailed(f"{stored.name} is not a positive finite number, so engines would give NaN.")
            if part in ("k_scale", "v_scale"):
                scales[f"{module.rpartition('self_attn')[0]}self_attn.{part[0]}"] += values.flatten().tolist()
            elif part != "input_zero_point":
                scales[self._place(module)] += (
                    (1 / values if part == "input_global_scale" else values).flatten().tolist()
                )

        try:
            unknown = self._add_inputs(config, scales, checkpoint.weights)
        except (AttributeError, TypeError) as error:
            raise InputError(
                f"The 'quantization_config' of {checkpoint.location.name} is malformed ({error}). "
                "Correct it in config.json."
            ) from error
        if unknown:
            self.caveats.append(
                f"The inputs of {first_of(unknown)} are declared quantized, but lack a scale or are in a form "
                "that is not simulated; only their weights are measured"
            )
        self._add_cache(config, scales, checkpoint.architecture.cached_layers)

    def __call__(self, name: str, values: Tensor) -> Tensor:
        rule = self.rule(name)
        return rule(values) if rule else values

    def rule(self, name: str) -> Rule | None:
        return self._rules.get(self._place(name)) if self._rules else None

    @property
    def simulated(self) -> list[str]:
        kinds = ("kv_cache" if place.endswith((".k", ".v")) else "activations" for place in self._rules)
        return sorted(set(kinds))

    def _add_inputs(
        self, config: Mapping[str, Any], scales: Mapping[str, list[float]], weights: Mapping[str, Weight]
    ) -> list[str]:
        """It gives the modules whose inputs are not simulated."""
        unknown = []
        for name, weight in weights.items():
            if isinstance(weight, Packed) and (declared := _declared_inputs(config, weight.format)) is not None:
                place = self._place(module_of(name))
                if rule := _input_rule(declared, weight.format, scales.get(place)):
                    self._rules[place] = rule
                else:
                    unknown.append(module_of(name))
        return unknown

    def _add_cache(self, config: Mapping[str, Any], scales: Mapping[str, list[float]], layers: list[int]) -> None:
        declared = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
        if not declared:
            return
        places = [f"model.layers.{layer}.self_attn.{part}" for layer in layers for part in "kv"]
        eight_bits = _is_float(declared, 8) if isinstance(declared, dict) else declared == "FP8"
        if not eight_bits or any(len(scales.get(place, ())) > 1 for place in places):
            self.caveats.append("The KV cache is declared quantized in a form that is not simulated")
            return
        if missing := [place for place in places if place not in scales]:
            self.caveats.append(
                f"The FP8 KV cache has no scale for {first_of(missing)}; engines use 1, and so does this"
            )
        self._rules |= {place: Rule("fp8", scales.get(place, [1.0])[0]) for place in places}


def _is_float(arguments: Mapping[str, Any], bits: int) -> bool:
    return arguments.get("type") == "float" and arguments.get("num_bits") == bits


def _declared_inputs(config: Mapping[str, Any], weight_format: str) -> Mapping[str, Any] | None:
    """How the config quantizes the inputs of matrices of a format, in compressed-tensors' words."""
    if weight_format == "mxfp4":
        return None
    bits = 8 if weight_format == "fp8" else 4
    if config.get("quant_method") != "compressed-tensors":
        entries = [config, *(config.get("quantized_layers") or {}).values()]
        algorithms = {entry.get("quant_algo") for entry in entries if isinstance(entry, dict)}
        if weight_format.upper() in algorithms:
            return {"type": "float", "num_bits": bits}
        if weight_format == "fp8" and config.get("activation_scheme"):  # DeepSeek's own layout
            return {
                "type": "float",
                "num_bits": 8,
                "dynamic": config["activation_scheme"] == "dynamic",
                "group_size": 128,
            }
    for group in (config.get("config_groups") or {}).values():
        if isinstance(group, dict) and (group.get("weights") or {}).get("num_bits") == bits:
            return group.get("input_activations") or None
    return None


def _input_rule(declared: Mapping[str, Any], weight_format: str, scales: list[float] | None) -> Rule | None:
    if _is_float(declared, 8) and declared.get("dynamic") is True:
        size = operator.index(declared.get("group_size") or 0)
        return Rule("fp8", group=size if size > 0 else None)  # -1 stands for a whole row
    if scales and _is_float(declared, 8):
        return Rule("fp8", max(scales))
    if scales and _is_float(declared, 4) and weight_format == "nvfp4":
        return Rule("nvfp4", max(scales))
    return None
