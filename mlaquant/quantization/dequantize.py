"""Back to BF16, under the names and shapes that transformers loads."""

from dataclasses import dataclass
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.output.folder import check_destination
from mlaquant.checkpoint.params import with_params
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.options import File
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.layouts import Packed
from mlaquant.quantization.conversion import Conversion, convert
from mlaquant.quantization.ngram import table_steps
from mlaquant.quantization.plan import staged
from mlaquant.quantization.steps import plain_steps
from mlaquant.utils.devices import Memory, resolve_device
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress


@dataclass(frozen=True)
class DequantizeResult:
    output: str
    source_bytes: int
    output_bytes: int
    decoded_matrices: int
    dropped_scales: int
    """Input and KV cache scales, which an unquantized model has no place for."""
    files_left_out: dict[str, str]
    resumed_layers: int
    nothing_to_do: bool


def dequantize(
    checkpoint: File, output: File, *, device: str = "auto", overwrite: bool = False, progress: Progress | None = None
) -> DequantizeResult:
    """Decode every quantized matrix to BF16, and copy the other tensors bit for bit."""
    folder, where, location = Path(output).expanduser(), resolve_device(device), locate(checkpoint)
    check_destination(folder, location.folder)
    source = open_checkpoint(location)
    decoded = sum(isinstance(weight, Packed) for weight in source.weights.values())
    tables, others, config = table_steps(source.weights, source.plain_config, BF16.name)
    if not decoded and not tables:
        raise InputError(f"{location.name} holds no quantized tensor, so there is nothing to dequantize.")

    stages = staged([*tables, *plain_steps(source, others)], source.architecture)
    # The engines build V4's experts in the format that this key names.
    config = {key: value for key, value in config.items() if key != "expert_dtype"}
    job = Conversion(
        "dequantize", {}, source, stages, with_params({CONFIG: config}, source.architecture, location.folder)
    )
    done = convert(job, folder, Memory(where), overwrite, progress or Progress())
    return DequantizeResult(
        output=str(folder),
        source_bytes=source.nbytes,
        output_bytes=done.output_bytes,
        decoded_matrices=decoded,
        dropped_scales=len(source.activation_scales),
        files_left_out=done.left_out,
        resumed_layers=done.resumed_layers,
        nothing_to_do=done.nothing_to_do,
    )
