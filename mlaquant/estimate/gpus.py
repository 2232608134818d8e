"""How many GPUs serve a result: its weights and a KV cache must fit, in a layout that the engines' rules allow."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from mlaquant.checkpoint.ngram import is_table_part
from mlaquant.checkpoint.weights import module_of
from mlaquant.config.recipe import Recipe
from mlaquant.engines import Deployment, deployment_verdicts
from mlaquant.estimate.result import GpuFit
from mlaquant.models import EMBEDDING, Role
from mlaquant.quantization.cost.sample import Sample
from mlaquant.utils.engine_names import SERVERS

GPUS = {"RTX 4090": 24, "RTX 5090": 32, "L40S": 45, "A100 or H100": 80, "RTX PRO 6000": 95, "H200": 140, "B200": 179}
"""The GiB that each offers."""
COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
USABLE, WORKSPACE_BYTES, CACHED_TOKENS = 0.9, 2 * 2**30, 32768


def fitting_gpus(sample: Sample, output: Mapping[str, int], deployment: Deployment, recipe: Recipe) -> list[GpuFit]:
    """`output` has the bytes of each tensor, by its common name. A GPU that no count suits is left out."""
    architecture = deployment.architecture
    routed = divided = whole = 0
    for name, size in output.items():
        module = module_of(name)
        linear, role = architecture.linear(module), architecture.role(module)
        if architecture.mtp_prefix(module):  # engines load it only to speculate
            continue
        if is_table_part(name):  # and keep these in the host's memory
            continue
        if role is Role.EXPERT:
            routed += size
        elif linear.split if linear else module == EMBEDDING or _is_mixer(module, role):
            divided += size
        else:
            whole += size

    @cache
    def loading(tp: int, ep: int) -> list[str]:
        found = deployment_verdicts(replace(deployment, tp=tp, ep=ep))
        engines = [engine for engine in SERVERS if found[engine].loads is not False]
        return engines if set(SERVERS).intersection(recipe.engine) <= set(engines) else []

    fitting = []
    for gpu, gib in GPUS.items():
        for count, tp, ep in _layouts(recipe):
            weights = whole + divided // tp + routed // count
            fits = weights + _cache_bytes(sample, tp, bool(recipe.kv_cache)) + WORKSPACE_BYTES <= USABLE * gib * 2**30
            if fits and (engines := loading(tp, ep)):
                fitting.append(GpuFit(gpu, gib, count, tp, ep, engines, weights))
                break
    return fitting


def _is_mixer(module: str, role: Role) -> bool:
    """Attention that mlaquant never quantizes, and engines divide by heads all the same."""
    return role in (Role.RECURRENT, Role.FIXED) and "attn." in module and "indexer" not in module


def _layouts(recipe: Recipe) -> Iterator[tuple[int, int, int]]:
    """The GPUs, --tp and --ep. With fewer ranks in --tp than GPUs, attention runs in several replicas."""
    counts = sorted({*COUNTS, recipe.tp or 1, recipe.ep or 1})
    for count in counts:
        ways = [] if recipe.eplb and count > 1 else [(count, 1)]
        ways += [(tp, count) for tp in reversed(counts) if count % tp == 0]
        ways += [(count, recipe.ep)] if recipe.ep and recipe.tp == count else []
        yield from ((count, tp, ep) for tp, ep in ways if recipe.tp in (None, tp) and recipe.ep in (None, ep))


def _cache_bytes(sample: Sample, tp: int, in_fp8: bool) -> int:
    """On one GPU. MLA's latents lie whole on every rank. Sliding windows and compression count as full attention."""
    architecture, number = sample.source.architecture, sample.source.architecture.config.number
    if architecture.family.is_mla:
        width = number("kv_lora_rank") + number("qk_rope_head_dim")
    else:
        size = number("head_dim") or architecture.hidden // architecture.heads
        width = 2 * size * -(-number("num_key_value_heads", architecture.heads) // tp)
    return CACHED_TOKENS * len(architecture.cached_layers) * width * (1 if in_fp8 else 2)
