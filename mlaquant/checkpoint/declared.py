"""A checkpoint's quantization configs, and the refusal of weights that would be misread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlaquant.checkpoint.files import MODELOPT_CONFIG, read_json
from mlaquant.checkpoint.finetuned.stale import BITSANDBYTES
from mlaquant.formats.gptq import Gptq, declared_layout
from mlaquant.formats.quant_config import Config, UnknownFormat, declare, inline_config
from mlaquant.formats.registry import readable_formats
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.models import text_config
from mlaquant.utils.errors import InputError, explained


def read_side_config(folder: Path, config: Config) -> Config:
    """hf_quant_config.json, or nothing. Damage to it is no matter where config.json has a quantization config."""
    path = folder / MODELOPT_CONFIG
    try:
        with explained(f"reading {path}"):
            return read_json(path) if path.is_file() else {}
    except InputError:
        if not inline_config(text_config(config)):
            raise
        return {}


def qweight_layout(config: Config) -> Gptq | None:
    """GPTQ's or AWQ's, if a model's config declares it. The engines' rules know neither, so `declare` raises."""
    with suppress(InputError):
        return declared_layout(inline_config(text_config(config)))
    return None


@contextmanager
def naming_unread_formats(folder: Path, config: Config, tensors: Mapping[str, TensorRef]) -> Iterator[None]:
    """Wrap the reading of the tensors, to refuse by name a declared format that we do not read.

    The tensors tell their own format, since an unquantized copy may have kept any config.
    """
    unread, suspected = [], []
    try:
        unread = declare(text_config(config), read_side_config(folder, config)).unread
    except InputError:  # a malformed config matters only to running the model
        pass
    except UnknownFormat as error:
        quantized = any(x.dtype not in (*FLOATS, "I64") or x.name.endswith("weight_scale") for x in tensors.values())
        if quantized and not (qweight_layout(config) and any(name.endswith(".qweight") for name in tensors)):
            suspected = [str(error)]
        if any(x.dtype == "I32" and x.name.endswith("weight_packed") for x in tensors.values()):
            unread = suspected  # integers of any width look like INT4
    try:
        if not unread:
            yield
            return
    except InputError:
        if not suspected or any(name.endswith(BITSANDBYTES) for name in tensors):  # that error says how to merge
            raise
    raise InputError(
        f"it declares {(unread + suspected)[0]}, which mlaquant does not read. "
        f"It reads {readable_formats()}, and the layouts of GPTQ and of AWQ's GEMM. Start from the unquantized model."
    )
