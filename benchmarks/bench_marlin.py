"""The routed experts of one GLM-4.7-Flash layer, in our kernels and in SGLang's Marlin MoE, on the same bytes.

Run `scripts/test-engines --engine marlin` first, and this with `scripts` on PYTHONPATH. Each side replays a CUDA graph
of many batches with routes of their own, so that the L2 cache holds few of the weights.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from engines.gpu.bundle import import_engine
from shapes import make_glm_flash

from mlaquant import quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.kernels.decode.gpu import TritonKernels
from mlaquant.kernels.decode.operands import Routes
from mlaquant.runtime.experts import MlpWeights
from mlaquant.runtime.weights import Weights

FORMATS, TOKENS, BATCHES, REPLAYS = ("nvfp4a16", "int4"), (1, 32, 512), 32, 30
EXPERTS = "model.layers.1.mlp.experts"


def microseconds(calls: list[Callable[[], object]]) -> float:
    """The median time of one call."""
    calls[0]()  # it compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    times = []
    for _ in range(REPLAYS):
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        times.append(1e3 * began.elapsed_time(ended) / len(calls))
    return statistics.median(times)


def compare(name: str, folder: Path, marlin: Callable[..., torch.Tensor], device: torch.device) -> None:
    checkpoint = open_checkpoint(locate(folder))
    sizes, config, kernels = checkpoint.architecture, checkpoint.config, TritonKernels(torch.bfloat16)
    names = [f"{EXPERTS}.{expert}." for expert in range(sizes.experts)]
    stacks = MlpWeights.stacked(Weights(checkpoint, TensorIO(device)), names, sizes.hidden, sizes.expert_width)

    def ours(sums: torch.Tensor, inputs: torch.Tensor, routes: torch.Tensor, weights: torch.Tensor) -> None:
        kernels.add_experts(sums, inputs, None, *stacks, Routes(routes, weights), config["routed_scaling_factor"])

    def batch(tokens: int) -> tuple[torch.Tensor, ...]:
        weights, routes = torch.rand(tokens, sizes.experts, device=device).topk(config["num_experts_per_tok"])
        return torch.randn(tokens, sizes.hidden, device=device).bfloat16(), routes.int(), weights

    for tokens in TOKENS:
        batches, sums = [batch(tokens) for _ in range(BATCHES)], torch.zeros(tokens, sizes.hidden, device=device)
        ours(sums, *batches[0])
        apart = (marlin(batches[0][0].clone(), *batches[0][1:]) - sums).norm() / sums.norm()
        times = [microseconds([partial(run, *x) for x in batches]) for run in (partial(ours, sums), marlin)]
        print(f"| {name} | {tokens} | {times[0]:.1f} | {times[1]:.1f} | {apart:.1%} |", flush=True)


@torch.no_grad()
def main() -> None:
    sglang = import_engine("sglang")
    print(f"{torch.cuda.get_device_name()}\n\n| Format | Tokens | Ours, µs | Marlin, µs | Apart |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as work:
        make_glm_flash(source := Path(work, "source"), moe_layers=1)
        for name in FORMATS:
            quantize(source, folder := Path(work, name), format=name, method="rtn", rename_to="deepseek_v3")
            with sglang.loaded(str(folder), "marlin") as model:
                marlin = partial(sglang.run_experts, model.get_submodule(EXPERTS))
                compare(name, folder, marlin, torch.device("cuda", 0))


if __name__ == "__main__":
    main()
