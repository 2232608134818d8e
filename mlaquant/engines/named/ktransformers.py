"""KTransformers 0.7.2: kt-kernel runs the routed experts on the CPU, and sglang-kt, a fork of SGLang, the rest."""

from collections.abc import Iterator

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.engine import Engine
from mlaquant.engines.launch import Launch, flag
from mlaquant.engines.named.sglang import SERVER, absorbing_faults, linear_faults
from mlaquant.engines.rules import parallel_faults
from mlaquant.formats.scheme import MODELOPT
from mlaquant.models import layer_prefix
from mlaquant.utils.engine_names import KTRANSFORMERS
from mlaquant.utils.errors import first_of
from mlaquant.utils.faults import Fault, launch_with

_COUNT = "\"$(lscpu -p={} | grep -v '^#' | sort -u | wc -l)\""
"""Of physical cores or of NUMA nodes. A thread for each hyperthread would be slower."""
_OWN_CONFIG = "SGLANG_APPLY_CONFIG_BACKUP=none"
"""Otherwise sglang-kt puts a packaged config of DeepSeek V4 in the place of any DeepSeek model's."""
_PARSERS_LACKING = ("mimo",)


def _faults(d: Deployment) -> Iterator[Fault]:
    yield from parallel_faults(d, mlp_ranks=d.tp, expert_ranks=d.tp)
    for part in d.parts:
        yield from linear_faults(part, d.tp)
        yield from absorbing_faults(part)
    family = d.architecture.family
    experts = family.naming.on_disk(f"{layer_prefix(0)}{family.experts}.0").partition(".0.")[2].removesuffix(".0")
    if experts != "mlp.experts":
        problem = f"its loaders look for experts under mlp.experts, not {experts}"
        yield Fault(KTRANSFORMERS, experts, problem, "use another engine")
    elif not family.quirks.in_sglang_kt:
        problem = f"sglang-kt has no working class for {family.classes[0]}"
        yield Fault(KTRANSFORMERS, "architectures", problem, "use another engine")
    if len(d.parts) + any(not d.architecture.mtp_prefix(x) for x in d.fp8_experts) > 1:
        problem = "it needs one format throughout (drop --layer-format)"
        yield Fault(KTRANSFORMERS, "quantization_config", problem, "quantize with --format int4 alone")
    elif d.quantized:
        yield from _format_faults(d)
    elif d.only_fp8:
        advice = "it has not served FP8 in this layout in the tests"
        yield Fault(KTRANSFORMERS, "quantization_config", advice, "try it", blocks=False, unknown=True)
    if d.plain_experts:
        problem = f"it needs {first_of(d.plain_experts)} quantized like the rest"
        yield Fault(KTRANSFORMERS, d.plain_experts[0], problem, "quantize every layer's experts")
    if d.kv_cache and d.scheme.layout != MODELOPT:
        advice = "launch with {}, or the cache stays in 16 bits. In this layout it reads no scales for it, and uses 1"
        yield launch_with("kv-cache", "kv_cache_scheme", advice, KTRANSFORMERS, "--kv-cache-dtype fp8_e4m3")
    if d.ep > 1 or d.eplb:
        advice = "it keeps the experts on the CPU, so its command has neither --ep nor --eplb"
        yield Fault(KTRANSFORMERS, "--ep", advice, "use another engine for these", blocks=False)


def _format_faults(d: Deployment) -> Iterator[Fault]:
    support, scheme, title, to_int4 = d.support, d.scheme, d.scheme.format.title, "quantize with --format int4"
    if not support.kt_method:
        yield Fault(KTRANSFORMERS, "quantization_config", f"it does not read {title} (use --format int4)", to_int4)
    elif (scheme.layout, scheme.static_inputs) != (support.kt_layout, support.kt_static_inputs):
        problem = f"sglang-kt reads {title} only as W4A4 in the {support.kt_layout} layout (use --format int4)"
        yield Fault(KTRANSFORMERS, "quantization_config", problem, to_int4)
    elif d.in_fp8:
        problem = f"sglang-kt reads no FP8 linears beside {title} (use --rest bf16)"
        yield Fault(KTRANSFORMERS, next(iter(d.in_fp8)), problem, "store these in BF16")
    elif d.routed and support.kt_group_size not in (None, scheme.group_size):
        problem = f"its AVX-512 kernel computes {title} groups of {scheme.group_size} wrongly"
        yield Fault(KTRANSFORMERS, d.routed[0], problem, f"quantize with --group-size {support.kt_group_size}")
    elif not scheme.static_inputs and (latents := [x for x in d.quantized if x.endswith(".q_a_proj")]):
        problem = f"sglang-kt fails on packed {first_of(latents)} (use --scope mlp)"
        yield Fault(KTRANSFORMERS, latents[0], problem, "quantize again, leaving attention out")
    elif scheme.static_inputs:
        advice = "it needs a Blackwell GPU, and its CPU kernel does not round the activations"
        yield Fault(KTRANSFORMERS, "quant_algo", advice, f"on other GPUs, {to_int4}", blocks=False)
        advice = "launch with {}, or it takes the checkpoint for FP8"
        yield launch_with(KTRANSFORMERS, "quant_method", advice, KTRANSFORMERS, "--quantization modelopt_fp4")
        advice = "set {}: the kernel for AVX-512 BF16 refuses NVFP4"
        yield launch_with(KTRANSFORMERS, "quant_algo", advice, KTRANSFORMERS, variable="KT_MXFP4_BACKEND=avx2")


def _command(launch: Launch) -> str | None:
    d, reasoning = launch.deployment, launch.reasoning_parser.sglang
    if not d.routed:
        return None
    return launch.line(
        _OWN_CONFIG,
        SERVER,
        launch.model,
        flag("--tp-size", d.tp),
        f"--kt-weight-path {launch.model} --kt-method {d.support.kt_method} --kt-num-gpu-experts 0",
        f"--kt-cpuinfer {_COUNT.format('Core')} --kt-threadpool-count {_COUNT.format('Node')}",
        flag("--tool-call-parser", launch.tool_parser.sglang),
        flag("--reasoning-parser", "" if reasoning in _PARSERS_LACKING else reasoning),
    )


_REMARK = "Its server is the package `sglang-kt`, which takes the place of `sglang`. It needs a folder."
ENGINE = Engine("KTransformers", _faults, _command, _REMARK)
