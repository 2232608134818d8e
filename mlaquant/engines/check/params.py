"""Rules for a family that the servers load only from Mistral's own files."""

from collections.abc import Iterator

from mlaquant.checkpoint.files import CONSOLIDATED, PARAMS
from mlaquant.engines.check.configs import ReadConfig
from mlaquant.engines.check.shards import Contents
from mlaquant.utils.engine_names import SERVING
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault


def params_faults(read: ReadConfig, contents: Contents, is_split: bool) -> Iterator[Fault]:
    fix = "run 'mlaquant quantize' on it again, or 'mlaquant merge' on a split"
    try:
        params, detail = read(PARAMS) or {}, ""
    except InputError as error:
        params, detail = {}, str(error)
    if not (params.get("quantization_config") or params.get("quantization")):
        effect = f"it builds this family from {PARAMS}, which is missing or declares no quantization"
        yield Fault("family-class", PARAMS, effect, fix, SERVING, detail=detail)
    shards = {tensor.path.name for tensor in contents.tensors.values()} - {""}  # a plan's have no files yet
    if is_split or not all(name.startswith(CONSOLIDATED) for name in shards):
        effect = f"it reads {PARAMS} only if the shards are named {CONSOLIDATED}*, as those of a split are not"
        yield Fault("family-class", PARAMS, effect, fix, SERVING)
