"""Fake quantization of activations and of the KV cache, as a checkpoint declares it and the engines do it."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mlaquant.checkpoint.declared import qweight_layout, read_side_config
from mlaquant.checkpoint.files import CONFIG, MODELOPT_CONFIG
from mlaquant.checkpoint.matching import encodings_of
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.activations import Rule
from mlaquant.formats.layouts import Packed
from mlaquant.formats.quant_config import KEYS, Config, Declared, UnknownFormat, declare
from mlaquant.models import Role
from mlaquant.utils.engine_names import SERVERS
from mlaquant.utils.errors import CheckFailed, InputError, first_of


class ActivationQuantizer:
    """Call it with a module's name and its inputs, or with `….self_attn.k` and keys. Most come back unchanged.

    It raises for whatever an engine would do to the checkpoint and this cannot.
    """

    def __init__(self, checkpoint: Checkpoint, as_reference: bool = False, enabled: bool = True) -> None:
        """As a reference, an FP8 release stands for its decoded weights, and so does a copy that kept its config."""
        self._place = checkpoint.architecture.input_place
        self._rules: dict[str, Rule] = {}
        self.caveats: list[str] = []
        if not enabled or (as_reference and not any(isinstance(x, Packed) for x in checkpoint.weights.values())):
            return
        name, config = checkpoint.location.name, checkpoint.text_config
        side = read_side_config(checkpoint.location.folder, config)
        try:
            by_engine = {engine: declare(config, side, engine) for engine in SERVERS}
        except UnknownFormat as error:
            if as_reference or qweight_layout(config):  # those are for weights alone
                return
            by_engine = {SERVERS[0]: Declared(unsimulated=[str(error)])}
        except InputError as error:
            origin = repr(KEYS[0]) if any(map(config.get, KEYS)) else MODELOPT_CONFIG
            raise InputError(f"The {origin} of {name} is malformed: {error}. Correct it.") from error
        declared = by_engine[SERVERS[0]]
        if as_reference and declared.is_release:
            return
        affine = ["a KV cache with offsets ('k_bias')" for x in checkpoint.weights if x.endswith("k_proj.k_bias")]
        if causes := declared.unsimulated + affine:
            raise InputError(
                f"{name} declares {causes[0]}, which mlaquant does not simulate. To measure the weights alone, use "
                "'mlaquant dequantize' first; if they are unquantized already, remove the quantization config."
            )
        if side:
            self.caveats += _overruled(declared, side)

        scales = _scales(checkpoint)
        for module, encoding in encodings_of(checkpoint.weights, checkpoint.architecture, by_engine).items():
            if rule := encoding.inputs:
                self._add_inputs(checkpoint, module, rule, encoding.input_scale, scales)
        if declared.kv_cache:
            self._add_cache(checkpoint, scales)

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
        self, checkpoint: Checkpoint, module: str, rule: Rule, part: str | None, scales: Mapping[str, float]
    ) -> None:
        """Engines keep the widest range of a layer's experts, and the largest stored scale of other fused matrices."""
        architecture, place = checkpoint.architecture, self._place(module)
        if part:
            if (scale := scales.get(f"{module}.{part}")) is None:
                if architecture.mtp_prefix(module):  # a draft changes no answer
                    return
                raise InputError(
                    f"{checkpoint.location.name} declares quantized activations, but lacks "
                    f"{architecture.family.naming.on_disk(module)}.{part}, which engines would leave uninitialised."
                )
            inverse, linear = part == "input_global_scale", architecture.linear(module)
            kept = min if inverse and not (linear and linear.role is Role.EXPERT) else max
            scale = 1 / scale if inverse else scale
            rule = replace(rule, scale=kept(scale, self._rules.get(place, rule).scale or scale))
        self._rules[place] = rule

    def _add_cache(self, checkpoint: Checkpoint, scales: Mapping[str, float]) -> None:
        family, missing = checkpoint.architecture.family, []
        if family.is_mla and not family.quirks.vllm_reads_mla_scales:
            if any(scale != 1 for place, scale in scales.items() if place.endswith((".k", ".v"))):
                self.caveats.append("vLLM drops the scales of MLA's FP8 cache and uses 1, and so does this")
            scales = {}
        for layer in checkpoint.architecture.cached_layers:
            for place in (f"{name}.{part}" for name in checkpoint.architecture.attentions(layer) for part in "kv"):
                if place not in scales:
                    missing.append(place)
                self._rules[place] = Rule("fp8", scales.get(place, 1.0))
        if missing and not family.is_mla:
            self.caveats.append(
                f"The FP8 KV cache has no scale for {first_of(missing)}; engines use 1, and so does this"
            )


def _overruled(declared: Declared, side: Config) -> list[str]:
    """A caveat if the engines pass over the side file, and it would round something else."""
    try:
        both = declared, declare({}, side)
    except (InputError, UnknownFormat):
        return []
    ours, theirs = ((x.kv_cache, any(y.input_scale for y in x.encodings)) for x in both)
    caveat = f"{MODELOPT_CONFIG} declares other activations or another KV cache. Engines follow {CONFIG}, as this does"
    return [caveat] if ours != theirs else []


def _scales(checkpoint: Checkpoint) -> dict[str, float]:
    """The activation scales by their common names, and the cache's by their places."""
    scales, io, common = {}, TensorIO(torch.device("cpu")), checkpoint.architecture.family.naming.common
    for stored in (x for x in checkpoint.activation_scales if x.name.endswith("_scale")):
        values = io.load(stored).float()
        if not ((values > 0) & values.isfinite()).all():
            raise CheckFailed(f"{stored.name} is not a positive finite number, so engines would give NaN.")
        if values.numel() != 1:
            raise InputError(f"{stored.name} holds {values.numel()} scales, but the config calls for one.")
        scales[re.sub(r"(?<=\.)(?:(?:[kv]_proj|attn)\.)?([kv])_scale$", r"\1", common(stored.name))] = float(values)
    return scales
