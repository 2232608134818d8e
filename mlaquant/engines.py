"""The one table of what each engine needs in order to load a checkpoint.

The rules were read in vLLM 0.35, SGLang 1.0.1, kt-kernel 0.7.2 and transformers 5.17 to 5.27.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from mlaquant.errors import InputError, first_of
from mlaquant.families import Architecture, Role, split_layer
from mlaquant.recipe import CHOICES
from mlaquant.scheme import MODELOPT, SCHEMES, Scheme

VLLM, SGLANG, KTRANSFORMERS, TRANSFORMERS = ENGINES = CHOICES["engine"]
SERVERS = (VLLM, SGLANG)


@dataclass(frozen=True)
class Deployment:
    """A checkpoint's quantization, and how an engine is to spread it over ranks."""

    architecture: Architecture
    scheme: Scheme
    quantized: Mapping[str, tuple[int, ...]]
    """Module name to (outputs, inputs). Expert 0 may stand for its layer."""
    plain_experts: tuple[str, ...]
    """The `....experts` modules of the decoder that stay unquantized."""
    tp: int = 1
    ep: int = 1
    eplb: bool = False
    in_fp8: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    kv_cache: bool = False

    def having(self, role: Role) -> list[str]:
        return [module for module in self.quantized if self.architecture.role(module) is role]

    @property
    def expert_tp(self) -> int:
        """The ranks that share one expert. Expert parallelism leaves experts whole."""
        return 1 if self.ep > 1 else self.tp


@dataclass(frozen=True)
class Finding:
    engines: tuple[str, ...]
    message: str
    blocks: bool = True
    """False for advice on launching a checkpoint that does load."""


@dataclass
class Verdict:
    """Whether one engine loads the checkpoint, why not, and how to launch it."""

    loads: bool = True
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _tensor_parallel(d: Deployment) -> Iterator[Finding]:
    if d.architecture.heads % d.tp:
        yield Finding(SERVERS, f"--tp {d.tp} does not divide the {d.architecture.heads} attention heads")
    uneven = []
    for module, (_, inputs) in d.quantized.items():
        linear = d.architecture.linear(module)
        ranks = d.expert_tp if linear and linear.role is Role.EXPERT else d.tp
        if linear and linear.split == "inputs" and inputs % (ranks * d.scheme.group_size):
            uneven.append(f"{module} has {inputs / ranks:g} inputs on each of {ranks} ranks")
    if uneven:
        yield Finding(SERVERS, f"{first_of(uneven)}, which groups of {d.scheme.group_size} do not divide")


def _expert_parallel(d: Deployment) -> Iterator[Finding]:
    if spare := -d.architecture.experts % d.ep:
        uneven = f"--ep {d.ep} does not divide the {d.architecture.experts} experts"
        yield Finding((SGLANG,), f"{uneven}: launch with --ep-num-redundant-experts {spare}", blocks=False)
    if d.eplb and d.having(Role.EXPERT) and d.scheme.layout != MODELOPT:
        if d.scheme.rounds_inputs:
            yield Finding((VLLM,), "EPLB needs the FlashInfer TRT-LLM or CuteDSL MoE backend", blocks=False)
        elif d.scheme.is_nvfp4:
            yield Finding((VLLM,), "EPLB does not run on weight-only NVFP4 in the compressed-tensors layout")
        else:
            yield Finding((VLLM,), "EPLB on INT4 needs the Triton MoE backend, not Marlin", blocks=False)


def _moe_kernels(d: Deployment) -> Iterator[Finding]:
    if not d.having(Role.EXPERT):
        return
    hidden, width = d.architecture.hidden, d.architecture.expert_width / d.expert_tp
    tile = 64 if d.scheme.is_nvfp4 else 128
    if hidden % tile:
        yield Finding((VLLM,), f"the Marlin MoE kernel needs a hidden size divisible by {tile}, not {hidden}")
    if d.scheme.is_nvfp4 and width % 64:
        yield Finding(
            (SGLANG,),
            f"the NVFP4 MoE kernels need an expert width per rank divisible by 64, not {width:g}"
            + (" (--ep leaves experts whole)" if d.expert_tp > 1 else ""),
        )
    if d.scheme.layout == MODELOPT and not d.scheme.rounds_inputs:
        advice = "launch with --moe-runner-backend marlin; most other backends round the activations too"
        yield Finding((SGLANG,), advice, blocks=False)


def _shared_experts(d: Deployment) -> Iterator[Finding]:
    plain_layers = {split_layer(module)[0] for module in d.plain_experts}
    if any(split_layer(module)[0] in plain_layers for module in d.having(Role.SHARED)):
        advice = "launch with --disable-shared-experts-fusion: a layer's shared and routed experts differ in format"
        yield Finding((SGLANG,), advice, blocks=False)


def _absorbed_attention(d: Deployment) -> Iterator[Finding]:
    if d.scheme.is_nvfp4 and (modules := d.having(Role.KV_B)):
        problem = f"MLA cannot absorb {first_of(modules)} in NVFP4 (use --exclude '*kv_b_proj')"
        yield Finding((SGLANG,), problem)


def _fp8_blocks(d: Deployment) -> Iterator[Finding]:
    uneven = []
    for module, shape in d.in_fp8.items() if d.scheme.layout != MODELOPT else ():
        linear = d.architecture.linear(module)
        if d.tp > 1 and linear and linear.split and (size := shape[linear.split == "inputs"]) % (128 * d.tp):
            uneven.append(f"{module} has {size / d.tp:g} {linear.split} on each of {d.tp} ranks")
    if uneven:
        yield Finding(
            SERVERS, f"{first_of(uneven)}, which FP8 blocks of 128 do not divide (use --exclude, or drop --rest)"
        )
    if d.in_fp8 and d.scheme.layout != MODELOPT:
        yield Finding((SGLANG,), "block FP8 needs a GPU of compute capability 8.9 or later", blocks=False)


def _kv_cache(d: Deployment) -> Iterator[Finding]:
    if d.kv_cache and d.architecture.family.is_mla:
        if d.in_fp8 and d.scheme.layout == MODELOPT:
            yield Finding(
                (VLLM,), "it drops MLA's KV scales from a mixed modelopt file (use --layout compressed-tensors)"
            )
        yield Finding((TRANSFORMERS,), "it does not read MLA's KV scales under the engines' names")


def _drafts(d: Deployment) -> Iterator[Finding]:
    if d.scheme.layout == MODELOPT and not d.in_fp8 and any(map(d.architecture.mtp_prefix, d.quantized)):
        yield Finding((SGLANG,), "under the modelopt layout it builds MTP layers unquantized, so speculation fails")


def _ktransformers(d: Deployment) -> Iterator[Finding]:
    experts = d.architecture.family.experts
    if experts != "mlp.experts":
        yield Finding((KTRANSFORMERS,), f"its loaders look for experts under mlp.experts, not {experts}")
    if d.scheme.is_nvfp4 and d.scheme.layout != MODELOPT:
        yield Finding((KTRANSFORMERS,), "it reads NVFP4 in the modelopt layout only")
    if d.plain_experts:
        yield Finding((KTRANSFORMERS,), f"it needs {first_of(d.plain_experts)} quantized like the rest")


def _transformers(d: Deployment) -> Iterator[Finding]:
    family, only = d.architecture.family, (TRANSFORMERS,)
    if d.scheme.layout == MODELOPT:
        yield Finding(only, "it cannot load the modelopt layout")
    elif d.plain_experts:
        yield Finding(only, f"it cannot load unquantized {first_of(d.plain_experts)} beside packed weights")
    elif family.stacked:
        yield Finding(only, f"it does not map per-expert tensors for {family.title}")
    elif d.scheme.is_nvfp4:
        yield Finding(only, "it drops the global scale of NVFP4 experts, without a warning")
    if family.build_as:
        yield Finding(only, f"build it as {family.build_as}, or trust its remote code", blocks=False)


RULES: tuple[Callable[[Deployment], Iterator[Finding]], ...] = (
    _tensor_parallel,
    _expert_parallel,
    _moe_kernels,
    _shared_experts,
    _absorbed_attention,
    _fp8_blocks,
    _kv_cache,
    _drafts,
    _ktransformers,
    _transformers,
)
# KTransformers runs the experts itself, and the rest of the model in SGLang.
_INHERITED_FROM_SGLANG = (_tensor_parallel, _absorbed_attention, _fp8_blocks)


def verdicts(deployment: Deployment) -> dict[str, Verdict]:
    result = {engine: Verdict() for engine in ENGINES}
    for rule in RULES:
        for finding in rule(deployment):
            heirs = (KTRANSFORMERS,) if rule in _INHERITED_FROM_SGLANG else ()
            for verdict in (result[engine] for engine in finding.engines + heirs):
                verdict.loads &= not finding.blocks
                (verdict.problems if finding.blocks else verdict.notes).append(finding.message)
    return result


def _obstacles(deployment: Deployment, engines: tuple[str, ...]) -> list[str]:
    """Why the named engines cannot all load it or, with none named, why neither server can."""
    found = verdicts(deployment)
    if not engines and any(found[engine].loads for engine in SERVERS):
        return []
    return [f"{engine}: {problem}" for engine in engines or SERVERS for problem in found[engine].problems]


def require_target(deployment: Deployment, engines: tuple[str, ...]) -> None:
    """Refuse a deployment that its target cannot load, and name the schemes that it could."""
    obstacles = _obstacles(deployment, engines)
    if not obstacles:
        return
    own = deployment.scheme
    fitting = [
        scheme.flags
        for scheme in (replace(x, format=own.format) if x.is_nvfp4 and own.is_nvfp4 else x for x in SCHEMES)
        if all(shape[1] % scheme.group_size == 0 for shape in deployment.quantized.values())
        and not _obstacles(replace(deployment, scheme=scheme), engines)
    ]
    way_out = (
        f"These settings fit: {'; '.join(fitting)}."
        if fitting
        else "No other format fits: change --scope, --exclude, --tp, --ep or --engine."
    )
    raise InputError("\n  ".join(["The result would not load.", *obstacles]) + f"\n{way_out}")
