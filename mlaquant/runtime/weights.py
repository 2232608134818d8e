"""A checkpoint's tensors on a device, fused and stacked as engines hold them, and still packed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import Weight
from mlaquant.formats.base import Stack
from mlaquant.formats.layouts import Packed
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.kernels.decode.operands import Matrix, Norm
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.models import Role
from mlaquant.utils.devices import working_dtype
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import InputError


class Weights:
    """Loads the kernels' matrices. Every shape is checked against the config, since the kernels trust them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        io: TensorIO,
        activation_quantizer: ActivationQuantizer | None = None,
        ranks: Ranks = ALONE,
    ):
        """`ranks` share the experts, if the checkpoint is one rank's view of a split."""
        self.ranks = ranks if checkpoint.split else ALONE
        self.checkpoint, self.device, self.io = checkpoint, io.device, io
        self.dtype = working_dtype(self.device)
        """The type of activations."""
        self.activation_quantizer = activation_quantizer or ActivationQuantizer(checkpoint)

    def has(self, name: str) -> bool:
        return name in self.checkpoint.weights

    def values(self, name: str, *shape: int) -> Tensor:
        """Load a tensor in its type on disk, or in float32 if it is packed."""
        return self.io.values(self._find(name, shape))

    def leading(self, name: str, count: int) -> Tensor:
        """Load a vector that may have more dimensions on disk or, if the family pads it, more values."""
        weight, family = self._find(name), self.checkpoint.architecture.family
        fits = weight.numel == count or (weight.numel > count and name.endswith(family.padded))
        return self.values(name, *weight.shape if fits else (count,)).flatten()[:count]

    def integers(self, name: str, *shape: int) -> Tensor:
        return self.io.values(self.checkpoint.require_weight(name, shape)).long()

    def norm(self, module: str, size: int, eps: float) -> Norm:
        weight, offset = self.values(f"{module}.weight", size), self.checkpoint.architecture.family.norm_offset
        return Norm(weight.float() + offset if offset else weight, eps)

    def kind(self, module: str) -> tuple[object, ...]:
        """Describe how a matrix is stored. Only those of one kind can be fused or stacked."""
        weight = self._find(f"{module}.weight")
        if isinstance(weight, TensorRef):
            return ("plain",)
        return (weight.format, weight.group_size, *sorted(weight.others)) if weight.packs_codes else (weight.format,)

    def linear(self, prefix: str, rows: Mapping[str, int], columns: int) -> Matrix:
        """Load one module, or a fused group. `rows` gives each one's name after the prefix, and its outputs."""
        matrix = self.stack([prefix], rows, columns)
        if not any(self.has(f"{prefix}{name}.bias") for name in rows):
            return matrix
        return replace(matrix, bias=torch.cat([self.values(f"{prefix}{x}.bias", n) for x, n in rows.items()]).float())

    def stack(self, prefixes: Sequence[str], rows: Mapping[str, int], columns: int) -> Matrix:
        """Load the same fused group under each prefix, as a stack."""
        modules = {prefix + name: count for prefix in prefixes for name, count in rows.items()}
        weights = [self._find(f"{module}.weight", (count, columns)) for module, count in modules.items()]
        first, shape = next(iter(modules)), (len(prefixes), sum(rows.values()), -1)
        if odd := next((module for module in modules if self.kind(module) != self.kind(first)), None):
            raise InputError(f"{first} and {odd} are stored in different formats, but engines hold them as one.")
        packed = [weight for weight in weights if isinstance(weight, Packed)]
        if not packed:
            return Matrix("plain", self.io.load_flat([x for x in weights if isinstance(x, TensorRef)]).view(shape))
        if packed[0].has_zero_points or columns % 8:
            raise InputError(
                f"{first} has zero points or an odd width, which the runtime does not run. "
                "Use 'mlaquant dequantize' first."
            )

        linear = self.checkpoint.architecture.linear(first)
        routed = linear is not None and linear.role is Role.EXPERT
        if operands := packed[0].format.operands(Stack(packed, len(prefixes), self.io), routed):
            if operands.group % 8:
                raise InputError(f"{first} has groups of {operands.group}, and the runtime needs a multiple of 8.")
            return Matrix(*operands, inputs=self.activation_quantizer.rule(first))
        decoded = torch.cat([self.io.values(weight).to(self.dtype) for weight in packed])  # no kernel has this format
        return Matrix("plain", decoded.view(shape), inputs=self.activation_quantizer.rule(first))

    def _find(self, name: str, shape: Sequence[int] | None = None) -> Weight:
        source, weight = self.checkpoint.location.name, self.checkpoint.require_weight(name, shape)
        if isinstance(weight, TensorRef) and weight.dtype not in FLOATS:
            raise InputError(f"{source}: {name} has the type {weight.dtype}, which the runtime does not run.")
        return weight
