"""How far a server's log-probabilities are from those that `validate` computes for the same files."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from engines.outputs import TEXT
from transformers import PreTrainedTokenizerFast

from mlaquant.checkpoint.split_reader import open_model
from mlaquant.eval.teacher_forced.reference import embed
from mlaquant.layerwise.model import StreamedModel

PROMPTS, PROMPT_TOKENS, STEPS, TOP = 32, 24, 12, 20
KEPT = 0.9

Step = tuple[int, dict[int, float]]
"""The token that the server chose, and the log-probabilities of the `TOP` likeliest."""
Complete = Callable[[list[int], int], list[Step]]
"""From a prompt to a greedy completion of exactly so many steps. It is called from many threads at once."""


def prompts(folder: Path) -> list[list[int]]:
    """The toys that have no tokenizer.json have a token for each byte too."""
    if (file := folder / "tokenizer.json").exists():
        ids = PreTrainedTokenizerFast(tokenizer_file=str(file)).encode(TEXT.read_text())
    else:
        ids = list(TEXT.read_bytes())
    stride = (len(ids) - PROMPT_TOKENS) // PROMPTS
    return [ids[index * stride :][:PROMPT_TOKENS] for index in range(PROMPTS)]


def ask(complete: Complete, folder: Path) -> list[list[Step]]:
    with ThreadPoolExecutor(PROMPTS) as pool:
        return list(pool.map(lambda prompt: complete(prompt, STEPS), prompts(folder)))


def divergence(folder: Path, answers: list[list[Step]]) -> tuple[float, float]:
    """The KL divergence of the answers from our model, and what its rounding of activations or the cache comes to."""
    ids = torch.tensor([x + [token for token, _ in steps] for x, steps in zip(prompts(folder), answers, strict=True)])
    tops = [top for steps in answers for _, top in steps]
    model = StreamedModel(checkpoint := open_model(folder), torch.device("cpu"))
    ours = _predictions(model, ids, tops)
    served = _kl(ours, [torch.tensor(list(top.values()), dtype=torch.float64).exp() for top in tops])
    if not model.activation_quantizer.simulated:
        return served, 0.0
    unrounded = StreamedModel(checkpoint, torch.device("cpu"), calibrating=True)
    return served, _kl(ours, _predictions(unrounded, ids, tops))


@torch.no_grad()
def _predictions(model: StreamedModel, ids: torch.Tensor, tops: list[dict[int, float]]) -> list[torch.Tensor]:
    """Our probabilities of the tokens that the server lists, along its own answers."""
    states = embed(model, [ids])
    for layer in range(model.checkpoint.architecture.layers):
        states, _ = model.run_layer(layer, *states)
    with model.head() as head:
        logits = head(states[0][:, PROMPT_TOKENS - 1 : -1]).flatten(0, 1)
    return [row.double().softmax(0)[list(top)] for row, top in zip(logits, tops, strict=True)]


def _kl(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """The mean over the steps but the worst, where BF16 tips the router to another expert, which would decide it."""
    pairs = zip(map(_with_rest, ours), map(_with_rest, theirs), strict=True)
    steps = torch.stack([(p * (p / q).log()).sum() for p, q in pairs]).nan_to_num(1e9)
    return float(f"{steps.sort().values[: round(KEPT * len(steps))].mean():.3g}")


def _with_rest(listed: torch.Tensor) -> torch.Tensor:
    """The unlisted tokens count as one. The floor is what float32 log-probabilities leave unknown of them."""
    return torch.cat([listed, 1 - listed.sum(0, keepdim=True)]).clamp_min(1e-7)
