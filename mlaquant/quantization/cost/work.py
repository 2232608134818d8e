"""The work that a plan holds, as amounts for the whole model."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from mlaquant.calibrate.budget import Shape, Sizes
from mlaquant.calibrate.tokens import FIRST_TOKEN_SHARE
from mlaquant.checkpoint.ngram import is_looked_up
from mlaquant.checkpoint.tensor_io import CHUNK_BYTES
from mlaquant.checkpoint.weights import module_of
from mlaquant.config.quantization import SOLVERS
from mlaquant.formats.layouts import Packed
from mlaquant.formats.tensors import TensorSpec
from mlaquant.models import EMBEDDING, HEAD, Role, split_layer
from mlaquant.quantization.batching import BATCH_WEIGHTS
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.passthrough import Convert, Copy
from mlaquant.quantization.plan import Plan
from mlaquant.quantization.steps import Encode, Plain, Quantize, Step

_DECODING_BYTES = 11
"""What a weight takes while its matrix is decoded, or encoded as FP8."""
_HEAD_SIZE = 128
"""For the cost of attention's scores, which is a small share of the whole."""


@dataclass(frozen=True)
class Work:
    sample: Sample
    plan: Plan
    samples: int = 0
    length: int = 0
    """The tokens in a calibration sequence."""
    measures: bool = False
    """Whether the measuring pass runs first."""

    @property
    def guided(self) -> bool:
        return self.plan.recipe.chosen_method == "guided"

    @property
    def writes_text(self) -> bool:
        """Beside other data, the model is taken to write all of it."""
        return self.plan.recipe.self_calibrates

    @property
    def prunes(self) -> bool:
        return self.sample.source.parent is not None

    @property
    def tokens(self) -> int:
        first_tokens = FIRST_TOKEN_SHARE if self.plan.recipe.chosen_method in SOLVERS else 0
        return int(self.samples * self.length * (1 + first_tokens))

    @cached_property
    def steps(self) -> list[Step]:
        return [step for stage in self.plan.conversion.stages for step in stage.steps]

    @cached_property
    def written(self) -> dict[str, TensorSpec]:
        """The output's tensors, by their common names."""
        common = self.sample.source.architecture.family.naming.common
        return {common(spec.name): spec for step in self.steps for spec in step.writes}

    @cached_property
    def source_bytes(self) -> int:
        return round(sum(self.sample.source_copies(name) * x.nbytes for name, x in self.sample.source.weights.items()))

    @cached_property
    def output_bytes(self) -> int:
        """The output's size with the shards' headers, which matter only in a toy."""
        total, stacked = 0.0, self.sample.source.architecture.family.stacked or ()
        for stage in self.plan.conversion.stages:
            for spec in (spec for step in stage.steps for spec in step.writes):
                entry = f'"{spec.name}":{{"dtype":"{spec.dtype}","shape":{spec.shape},"data_offsets":[,]}}'
                copies, header = self.sample.copies(spec.name), len(entry) + 2 * len(str(stage.written_bytes))
                total += copies * spec.nbytes + header * (1 if spec.name.endswith(stacked) else copies)
        return round(total)

    @cached_property
    def weight_bytes(self) -> dict[str, int]:
        """For each weight of the sample, what it and those that it stands for take in the output, with their scales."""
        weights, written = self.sample.source.weights, Counter[str]()
        for name, spec in self.written.items():
            written[name if name in weights else f"{module_of(name)}.weight"] += spec.nbytes
        for step in (step for step in self.steps if isinstance(step, Quantize) and step.fused):
            share = sum(spec.nbytes for spec in step.writes) // len(step.matrices)
            written.update(dict.fromkeys((f"{module}.weight" for module in step.matrices), share))
        sizes = {}
        for name, weight in weights.items():  # unquantized experts may be written under their stack's name
            size = written.get(name, 2 * weight.numel if isinstance(weight, Packed) else weight.nbytes)
            sizes[name] = round(size * self.sample.copies(name))
        return sizes

    @cached_property
    def layer_bytes(self) -> Counter[int | None]:
        """The source's bytes in each layer."""
        sizes = Counter[int | None]()
        for name, weight in self.sample.source.weights.items():
            sizes[split_layer(name)[0]] += round(self.sample.source_copies(name) * weight.nbytes)
        return sizes

    @cached_property
    def rounded_weights(self) -> int:
        """The weights that a method without data quantizes."""
        steps = (x for x in self.plan.quantized if type(x) is Quantize and not x.needs_calibration)
        return self.sample.numel(item for step in steps for item in step.matrices.items())

    @cached_property
    def converted_weights(self) -> int:
        """The weights whose codes stay, and whose scales are rewritten."""
        steps = (x for x in self.plan.quantized if isinstance(x, Convert))
        return self.sample.numel(item for step in steps for item in step.matrices.items())

    @cached_property
    def decoded_weights(self) -> int:
        """Quantized weights of the source that become numbers on their way."""
        steps = (x for x in self.plan.quantized if isinstance(x, Copy | Convert))
        passed = {module for step in steps for module in step.matrices}
        weights = self.sample.source.weights.items()
        return self.sample.numel((n, x) for n, x in weights if isinstance(x, Packed) and module_of(n) not in passed)

    @cached_property
    def solved(self) -> list[tuple[str, Shape]]:
        """The first module and the shape of each fused group that gets a solver."""
        groups = (
            group for x in self.plan.quantized if isinstance(x, Quantize) and x.needs_calibration for group in x.groups
        )
        shapes = ((next(iter(group)), [matrix.shape for matrix in group.values()]) for group in groups)
        return [(module, (sum(rows for rows, _ in of_group), of_group[0][1])) for module, of_group in shapes]

    @cached_property
    def sizes(self) -> Sizes:
        layers, role = defaultdict(list), self.sample.source.architecture.role
        for module, shape in self.solved:
            if module != HEAD and role(module) is not Role.EXPERT:
                layers[split_layer(module)[0]].append(shape)
        return Sizes.of(self.sample.source, list(layers.values()), self.length)

    @cached_property
    def active_weights(self) -> dict[Role, int]:
        """How many weights of each role a token passes through."""
        active, role = defaultdict[Role, float](float), self.sample.source.architecture.role
        for name, weight in self.sample.source.weights.items():
            if not self.sample.source.architecture.mtp_prefix(name) and not is_looked_up(name):
                active[role(module_of(name))] += weight.numel * self._uses(name)
        return {kind: round(count) for kind, count in active.items() if kind is not Role.VISION}

    @property
    def forward_operations(self) -> float:
        """The FLOPs of one pass over the sequences, up to their logits."""
        return 2 * self.samples * self.length * (self._layer_products + self._head_products)

    @property
    def token_operations(self) -> float:
        """The FLOPs of calibration: two forward passes, or with guided two and a backward one, and the Hessians."""
        operations = 2 * self._layer_products + sum(self._uses(module) * k * k for module, (_, k) in self.solved)
        if self.guided:
            operations += self._layer_products + 2 * self._head_products
            operations += 0 if self.sample.source.architecture.family.adds_experts else self._layer_products
            operations += sum(self._uses(module) * n * n for module, (n, _) in self.solved)
        return 2 * self.tokens * operations

    @property
    def solver_operations(self) -> float:
        """Factoring the Hessians, and spreading each weight's error along its row, and with guided its column."""
        operations = 0.0
        for module, (n, k) in self.solved:
            along_columns = n**3 + k * n * n if self.guided else 0
            operations += self.sample.copies(module) * (k**3 + n * k * k + along_columns)
        return operations

    @cached_property
    def step_bytes(self) -> list[int]:
        """What a worker holds for each step that needs no data, largest first."""
        held = []
        for step in self.steps:
            if isinstance(step, Quantize) and not step.needs_calibration:
                held += self._batch_bytes(step)
            elif isinstance(step, Encode):
                held.append(_DECODING_BYTES * sum(x.numel for x in step.group.values()))
            elif isinstance(step, Plain):
                part = next(iter(step.parts.values()))
                held.append(_DECODING_BYTES * part.numel if isinstance(part, Packed) else min(part.nbytes, CHUNK_BYTES))
        return sorted(held, reverse=True)

    @property
    def _layer_products(self) -> int:
        """The multiplications for a token in all layers."""
        architecture = self.sample.source.architecture
        inside = sum(count for role, count in self.active_weights.items() if role not in (Role.EMBEDDING, Role.HEAD))
        return inside + len(architecture.cached_layers) * architecture.heads * self.length * _HEAD_SIZE

    @property
    def _head_products(self) -> int:
        return self.sample.source.weights[f"{EMBEDDING}.weight"].numel

    def _batch_bytes(self, step: Quantize) -> list[int]:
        """What a worker holds for each of the batches that a step of the sample stands for."""
        group = list(step.groups[0].values())
        weights, packed = sum(x.numel for x in group), isinstance(group[0], Packed)
        groups = round(len(step.groups) * self.sample.copies(next(iter(step.matrices))))
        batch = min(groups, max(1, BATCH_WEIGHTS // (2 * weights if packed else weights)))
        held = batch * weights * 5 // 8  # the codes and their scales
        if isinstance(step, Convert):
            held *= 3
        elif packed:
            held += 4 * batch * weights + _DECODING_BYTES * group[0].numel
        else:
            held += batch * sum(x.nbytes for x in group)
        return [held] * math.ceil(groups / batch)

    def _uses(self, name: str) -> float:
        """How often a token meets what a tensor of the sample stands for."""
        routed = self.sample.source.architecture.role(name.removesuffix(".weight")) is Role.EXPERT
        return self.sample.source.architecture.experts_per_token / len(self.sample.experts) if routed else 1
