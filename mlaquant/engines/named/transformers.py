"""transformers 5.17 to 5.27, with compressed-tensors installed."""

from collections.abc import Iterator

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.engine import Engine
from mlaquant.engines.launch import Launch
from mlaquant.engines.rules import DEQUANTIZE
from mlaquant.formats.int4 import INT4
from mlaquant.formats.scheme import MODELOPT
from mlaquant.utils.engine_names import TRANSFORMERS
from mlaquant.utils.errors import first_of
from mlaquant.utils.faults import Fault


def _faults(d: Deployment) -> Iterator[Fault]:
    family = d.architecture.family
    if not family.runs or family.own_model:
        yield Fault(TRANSFORMERS, "model_type", f"it has no {family.title}", "use another engine")
    elif d.scheme.layout == MODELOPT:
        yield Fault(TRANSFORMERS, "quant_method", "it cannot load the modelopt layout", DEQUANTIZE)
    elif d.plain_experts:
        problem = f"it cannot load unquantized {first_of(d.plain_experts)} beside packed weights"
        yield Fault(TRANSFORMERS, d.plain_experts[0], problem, DEQUANTIZE)
    elif d.quantized and not family.quirks.transformers_maps_experts:
        yield Fault(TRANSFORMERS, family.experts, f"it does not map per-expert tensors for {family.title}", DEQUANTIZE)
    elif d.quantized and family.naming.projections:
        problem = f"it does not map packed experts under the names of {family.title}"
        yield Fault(TRANSFORMERS, family.experts, problem, DEQUANTIZE)
    elif scaled := [part.scheme.format for part in d.parts if part.scheme.format.has_global_scale]:
        problem = f"it drops the global scale of {scaled[0].title} experts, and answers wrongly"
        yield Fault(TRANSFORMERS, "weight_global_scale", problem, DEQUANTIZE)
    elif d.is_mix or d.only_fp8 or (d.quantized and d.scheme.format is not INT4):
        advice = f"it has not loaded {'a mix of formats' if d.is_mix else d.scheme.format.title} in the tests"
        yield Fault(TRANSFORMERS, "quantization_config", advice, DEQUANTIZE, blocks=False, unknown=True)
    if d.kv_cache and family.is_mla:
        yield Fault("kv-cache", "k_scale", "it has no FP8 cache for MLA's latents", DEQUANTIZE)
    if family.build_as and not family.naming:
        advice = f"it maps the experts only as {family.build_as}, and the checkpoint's own code was not run"
        fix = f"run 'mlaquant rename --to {family.build_as}'"
        yield Fault(TRANSFORMERS, "model_type", advice, fix, blocks=False, unknown=True)
    if d.ranks > 1 or d.eplb:
        advice = "its server is one process, so its command has no --tp, --ep or --eplb"
        yield Fault(TRANSFORMERS, "--tp", advice, "use another engine for these", blocks=False)


def _command(launch: Launch) -> str:
    return launch.line("transformers serve", launch.model)


ENGINE = Engine("transformers", _faults, _command)
