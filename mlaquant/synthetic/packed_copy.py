"""A 4-bit copy of a model for the runtime, made in memory as its weights are read."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from mlaquant.algorithms.data_free import quantize_batch
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import Weight
from mlaquant.formats.nvfp4 import BLOCK
from mlaquant.formats.registry import named_scheme
from mlaquant.kernels.decode.operands import Matrix
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.layerwise.loader import Loader
from mlaquant.models import split_layer
from mlaquant.runtime.weights import Weights
from mlaquant.synthetic.sizes import needs_packing

_CHUNK_WEIGHTS = {"cpu": 2**24, "cuda": 2**28}


class PackedCopy(Weights):
    """Rounds the routed experts to NVFP4, a few at a time. As in calibration, no activation is quantized."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(checkpoint, TensorIO(device), ActivationQuantizer(checkpoint, enabled=False))
        self._loader = Loader(checkpoint, device, self.dtype, checked=True)
        self._layer: int | None = None

    def stack(self, prefixes: Sequence[str], rows: Mapping[str, int], columns: int) -> Matrix:
        groups = [[prefix + name for name in rows] for prefix in prefixes]
        found = [
            self._find(f"{prefix}{x}.weight", (count, columns)) for prefix in prefixes for x, count in rows.items()
        ]
        if not needs_packing(self.checkpoint.architecture, groups[0][0], found[0]):
            return super().stack(prefixes, rows, columns)
        shape, scheme = (len(groups), sum(rows.values())), named_scheme("nvfp4a16", None, None)
        codes = torch.empty(*shape, columns // 2, dtype=torch.uint8, device=self.device)
        scales, global_scales = codes.new_empty(*shape, columns // BLOCK), torch.empty(len(groups), device=self.device)
        step = max(1, _CHUNK_WEIGHTS[self.device.type] // (shape[1] * columns))
        for some in (slice(start, start + step) for start in range(0, len(groups), step)):
            weight = self._loader.stack(groups[some])
            amax = torch.maximum(weight.amax((1, 2)), -weight.amin((1, 2))).float().cpu()
            packed = quantize_batch(weight, amax, None, scheme, "rtn", Counter())
            codes[some], scales[some] = packed.codes, packed.scales.view(torch.uint8)
            global_scales[some] = packed.global_scales
        return Matrix("nvfp4", codes.view(torch.int32), scales, BLOCK, global_scales)

    def _find(self, name: str, shape: Sequence[int] | None = None) -> Weight:
        """It also tells a streamed source which layer is being read."""
        if (layer := split_layer(name)[0]) not in (None, self._layer):
            self._layer = layer
            self.checkpoint.location.prefetch(layer)
        return super()._find(name, shape)
