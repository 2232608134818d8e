"""Decode speed on the full GLM-4.7-Flash or Qwen3.5-35B shape, with random weights, beside the bandwidth limit.

The limit is the bytes that a step must move over the rate of a large copy, measured in the same run.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, Glm4MoeLiteConfig, PreTrainedConfig, Qwen3_5MoeTextConfig

from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.checkpoint.weights import gather_weights, module_of
from mlaquant.config.recipe import Recipe
from mlaquant.formats.layouts import packed_specs
from mlaquant.formats.tensors import DTYPES, TensorRef, TensorSpec
from mlaquant.kernels.decode.operands import KVCache
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.models import EMBEDDING, Architecture, Role
from mlaquant.quantization.selection import SCOPES
from mlaquant.runtime.batching import Session
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.model import Model
from mlaquant.runtime.native_runner import NativeRunner
from mlaquant.runtime.weights import Weights
from mlaquant.utils.devices import resolve_device
from mlaquant.utils.distributed import Ranks

SHAPES = {"glm-4.7-flash": Glm4MoeLiteConfig, "qwen3.5-35b": Qwen3_5MoeTextConfig}
"""Each class has that model's sizes as its defaults."""
CONTEXT, LONG_CONTEXT, STEPS = 512, 8192, 64
PROMPTS = 512, 2048, 32768
COPY_BYTES = 2**31
HEADER = "| Job | Tokens/s | ms a step | GB read a step | Of the limit |\n|---|---|---|---|---|"


class RandomIO(TensorIO):
    """It makes up what it is asked to read, at the size that weights have after initialisation."""

    def load_flat(self, tensors: Sequence[TensorRef]) -> torch.Tensor:
        first, count = tensors[0], sum(x.numel for x in tensors)
        values = torch.empty(count, dtype=DTYPES[first.dtype], device=self.device)
        if first.dtype in ("U8", "I32", "F8_E4M3"):
            values.view(torch.uint8).random_(*((0x70, 0x7F) if first.dtype == "F8_E4M3" else (0, 256)))
            return values
        if "scale" in first.name:
            return values.fill_(2e-5 if first.dtype == "F32" else 4e-3)
        return values.fill_("norm" in first.name) if len(first.shape) == 1 else values.normal_(0, 0.02)


def make_checkpoint(config: PreTrainedConfig, recipe: Recipe) -> Checkpoint:
    """The headers that `quantize` would write."""
    architecture = Architecture.from_config(config.to_dict(), config.model_type)
    with torch.device("meta"):
        shapes = {name: tuple(x.shape) for name, x in AutoModelForCausalLM.from_config(config).state_dict().items()}
    plain, _ = gather_weights({name: TensorRef(name, "BF16", x, Path(), 0) for name, x in shapes.items()}, architecture)
    specs = []
    for name, weight in plain.items():
        chosen = architecture.role(module_of(name)) in SCOPES[recipe.scope]
        specs += (
            packed_specs(module_of(name), weight.shape, recipe.scheme)
            if chosen
            else [TensorSpec(name, "BF16", weight.shape)]
        )
    weights, _ = gather_weights({x.name: TensorRef(x.name, x.dtype, x.shape, Path(), 0) for x in specs}, architecture)
    return Checkpoint(Location(config.model_type, Path()), config.to_dict(), architecture, [], weights, [])


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def median_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 1):
        synchronize()
        began = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def decode(runner: NativeRunner, prompts: list[list[int]], steps: int) -> tuple[float, list[list[int]]]:
    """The mean time from one token to the next, the host's work and sampling included, and the whole texts."""
    times = []

    def note(index: int, _: list[int]) -> bool:
        if index == 0:
            times.append(time.perf_counter())
        return False

    answers = Session(runner).generate(prompts, steps + 4, finished=note)
    return (times[-1] - times[3]) / steps, [x + y for x, y in zip(prompts, answers, strict=True)]


def middle_step(runner: NativeRunner, texts: list[list[int]]) -> list[SequenceChunk]:
    """Fill the cache again, up to a step halfway through the timed ones."""
    position = len(texts[0]) - STEPS // 2
    runner.prefill([SequenceChunk(row, 0, text[:position]) for row, text in enumerate(texts)])
    return [SequenceChunk(row, position, [text[position]]) for row, text in enumerate(texts)]


def bytes_read(checkpoint: Checkpoint, runner: NativeRunner, chunks: list[SequenceChunk]) -> int:
    """Each weight that a step uses, once, its sequences' KV cache, and their states, which it writes too."""
    architecture, route, used, sizes = checkpoint.architecture, runner.kernels.route, [], Counter()
    for name, weight in checkpoint.weights.items():
        if module_of(name) != EMBEDDING:
            sizes[architecture.role(module_of(name)) is Role.EXPERT] += weight.nbytes

    def noting(*arguments: object) -> object:
        routes = route(*arguments)
        used.append(len(set(routes.experts.flatten().tolist()) & set(range(architecture.experts))))
        return routes

    use_graphs = runner.use_graphs
    runner.kernels.route, runner.use_graphs = noting, False
    runner.step(chunks)
    del runner.kernels.route
    runner.use_graphs = use_graphs
    tokens = sum(chunk.start for chunk in chunks)
    cache = sum(
        x.entries[0].nbytes * tokens if isinstance(x, KVCache) else 2 * x[0].nbytes * len(chunks)
        for x, *_ in runner.kv_caches
    )
    return sizes[False] + sizes[True] * sum(used) // (len(used) * architecture.experts) + cache


def profiled(runner: NativeRunner, chunks: list[SequenceChunk]) -> str:
    """Each kernel's median over the layers. Kernels overlap, so each is charged from the end of the one before."""
    delta, layers = runner.model.config.delta, len(runner.kv_caches)
    period = layers // max(1, layers - len(delta.layers)) if delta else 1  # after which the kinds of layer repeat
    runner.step(chunks)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runner.step([x._replace(start=x.start + 1) for x in chunks], last_only=True)
        synchronize()
    kernels = sorted((x.time_range.end, x.name) for x in profile.events() if x.device_type.name == "CUDA")
    marks, costs = [i for i, (_, name) in enumerate(kernels) if name == "_route"][::period], []
    for i in range(marks[1] - marks[0]):
        cost = statistics.median(kernels[x + i][0] - kernels[x + i - 1][0] for x in marks[:-1])
        costs.append(f"{kernels[marks[0] + i][1].strip('_')[:20]} {cost:.1f}")
    whole = kernels[-1][0] - kernels[0][0]
    return f"{whole:.0f} µs. {f'{period} layers' if delta else 'A layer'}: {', '.join(costs)}"


def print_row(job: str, tokens: int, seconds: float, size: int = 0, rate: float = 0) -> None:
    limit = f"{size / 1e9:.2f} | {size / rate / seconds:.0%}" if size else "|"
    print(f"| {job} | {tokens / seconds:.0f} | {1e3 * seconds:.2f} | {limit} |", flush=True)


def time_runtime(config: PreTrainedConfig, options: argparse.Namespace, device: torch.device, rate: float) -> None:
    checkpoint = make_checkpoint(config, Recipe(format=options.format, scope=options.scope))
    weights = Weights(checkpoint, RandomIO(device), ActivationQuantizer(checkpoint, enabled=False))
    runner, answered = NativeRunner(Model(weights), Ranks()), {}
    print(HEADER)
    for batch, context in [*((x, CONTEXT) for x in options.batches), (1, LONG_CONTEXT)]:
        job, prompts = f"Batch {batch} after {context}", torch.randint(config.vocab_size, (batch, context)).tolist()
        seconds, texts = decode(runner, prompts, STEPS)
        print_row(job, batch, seconds, bytes_read(checkpoint, runner, middle_step(runner, texts)), rate)
        answered[job] = texts
    for length in PROMPTS:
        runner.reserve(1, length)
        prompt = [SequenceChunk(0, 0, torch.randint(config.vocab_size, (length,)).tolist())]
        seconds = median_seconds(partial(runner.prefill, prompt), 3 if length < LONG_CONTEXT else 1)
        print_row(f"Prefill of {length}", length, seconds)

    caches = (getattr(x, "entries", x) for own in runner.kv_caches for x in own)
    needed = sum(x.nbytes for x in (*checkpoint.weights.values(), *caches))
    print(
        f"\nPacked size and cache: {needed / 1e9:.2f} GB. torch held {torch.cuda.max_memory_reserved() / 1e9:.2f} GB."
    )
    for job, texts in answered.items() if options.profile else ():  # last, since the profiler slows what follows
        runner = NativeRunner(runner.model, Ranks())
        runner.reserve(len(texts), len(texts[0]))
        print(f"\n{job}: {profiled(runner, middle_step(runner, texts))}", flush=True)


@torch.no_grad()
def time_transformers(config: PreTrainedConfig, batches: list[int], device: torch.device) -> None:
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"\n{HEADER}")
    # Not cuDNN, which makes a new plan for each length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        for batch in batches:
            ids = torch.randint(config.vocab_size, (batch, CONTEXT), device=device)
            cache = model(ids, logits_to_keep=1).past_key_values
            seconds = median_seconds(partial(model, ids[:, :1], past_key_values=cache), 3)
            print_row(f"transformers in BF16, batch {batch}", batch, seconds)
        print_row(
            "transformers in BF16, prefill", CONTEXT, median_seconds(partial(model, ids[:1], logits_to_keep=1), 3)
        )


def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    block = torch.randint(256, (2, COPY_BYTES), dtype=torch.uint8, device=device)
    return 10 * block.nbytes / median_seconds(lambda: [block[0].copy_(block[1]) for _ in range(10)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="glm-4.7-flash", choices=SHAPES)
    parser.add_argument("--format", default="nvfp4a16", choices=["nvfp4a16", "int4"])
    parser.add_argument("--scope", default="all", choices=SCOPES)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument("--no-transformers", action="store_true", help="it needs 60 or 70 GB")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    device, name = resolve_device(options.device), "no GPU"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        name = torch.cuda.get_device_name(device)
    torch.manual_seed(0)

    config = SHAPES[options.shape](**{"num_hidden_layers": options.layers} if options.layers else {})
    rate = copy_rate(device)
    print(f"{name}, copying {rate / 1e12:.2f} TB/s; {options.shape}, {options.format}, {options.scope}\n")
    torch.cuda.empty_cache()
    time_runtime(config, options, device, rate)
    torch.cuda.empty_cache()
    if not options.no_transformers:
        time_transformers(config, options.batches, device)


if __name__ == "__main__":
    main()
