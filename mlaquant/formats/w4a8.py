"""W4A8: INT4 in groups of 128, whose inputs the engines round to FP8 as they run.

Only the config says so. The tensors are INT4's, and are read as that.
"""

from typing import Any

from mlaquant.formats.encoding import QuantizationArgs
from mlaquant.formats.int4 import Int4
from mlaquant.formats.scheme import Scheme


class W4a8(Int4):
    group_sizes = (128,)

    def __init__(self) -> None:
        super().__init__()
        self.name, self.options = "w4a8", ("w4a8",)

    def config_args(self, scheme: Scheme) -> tuple[dict[str, Any], dict[str, Any] | None]:
        weights, _ = super().config_args(scheme)
        return weights, {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True, "symmetric": True}

    def declared(self, args: QuantizationArgs) -> None:
        return None


W4A8 = W4a8()
