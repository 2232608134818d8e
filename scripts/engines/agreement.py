"""How far a server's log-probabilities are from those that `validate` computes for the same files."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from engines.outputs import TEXT
from engines.results import KL
from transformers import PreTrainedTokenizerFast

from mlaquant.checkpoint.split_reader import open_model
from mlaquant.eval.teacher_forced.reference import embed
from mlaquant.layerwise.model import StreamedModel

AT_ONCE, PROMPT_TOKENS, STEPS, TOP = 32, 24, 12, 20
CLOSEST = 0.9

Step = tuple[int, dict[int, float]]
"""The token that the server chose, and the log-probabilities of the `TOP` likeliest."""
Complete = Callable[[list[int], int], list[Step]]
"""From a prompt to a greedy completion of exactly so many steps. It is called from many threads at once."""
Models = Callable[[Path], tuple[StreamedModel, StreamedModel | None]]
"""From a checkpoint to our model, and to one that differs from it by the engine's rounding, if that has any."""


def prompts(folder: Path, count: int) -> list[list[int]]:
    """The toys that have no tokenizer.json have a token for each byte too."""
    if (file := folder / "tokenizer.json").exists():
        ids = PreTrainedTokenizerFast(tokenizer_file=str(file)).encode(TEXT.read_text())
    else:
        ids = list(TEXT.read_bytes())
    return [ids[index * (len(ids) - PROMPT_TOKENS) // count :][:PROMPT_TOKENS] for index in range(count)]


def ask(complete: Complete, asked: list[list[int]]) -> list[list[Step]]:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(lambda prompt: complete(prompt, STEPS), asked))


def unrounded(folder: Path) -> StreamedModel:
    return StreamedModel(open_model(folder), torch.device("cpu"), calibrating=True)


def as_declared(folder: Path) -> tuple[StreamedModel, StreamedModel | None]:
    """The model of `validate`, which rounds activations and the cache where the config says so."""
    model = StreamedModel(open_model(folder), torch.device("cpu"))
    return model, unrounded(folder) if model.activation_quantizer.simulated else None


def divergence(
    model: StreamedModel, other: StreamedModel | None, asked: list[list[int]], answers: list[list[Step]]
) -> tuple[KL, KL | None]:
    """Of the answers from our model, and of the other model from it."""
    ids = torch.tensor([x + [token for token, _ in steps] for x, steps in zip(asked, answers, strict=True)])
    tops = [top for steps in answers for _, top in steps]
    ours = _predictions(model, ids, tops)
    served = _kl(ours, [torch.tensor(list(top.values()), dtype=torch.float64).exp() for top in tops])
    return served, other and _kl(ours, _predictions(other, ids, tops))


@torch.no_grad()
def _predictions(model: StreamedModel, ids: torch.Tensor, tops: list[dict[int, float]]) -> list[torch.Tensor]:
    """Our probabilities of the tokens that the server lists, along its own answers."""
    states = embed(model, [ids])
    for layer in range(model.checkpoint.architecture.layers):
        states, _ = model.run_layer(layer, *states)
    with model.head() as head:
        logits = head(states[0][:, PROMPT_TOKENS - 1 : -1]).flatten(0, 1)
    return [row.double().softmax(0)[list(top)] for row, top in zip(logits, tops, strict=True)]


def _kl(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> KL:
    pairs = zip(map(_with_rest, ours), map(_with_rest, theirs), strict=True)
    steps = torch.stack([(p * (p / q).log()).sum() for p, q in pairs]).nan_to_num(1e9).sort().values
    return KL(*(float(f"{x.mean():.3g}") for x in (steps, steps[: round(CLOSEST * len(steps))])))


def _with_rest(listed: torch.Tensor) -> torch.Tensor:
    """The unlisted tokens count as one. The floor is what float32 log-probabilities leave unknown of them."""
    return torch.cat([listed, 1 - listed.sum(0, keepdim=True)]).clamp_min(1e-7)
