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

PROMPTS, PROMPT_TOKENS, STEPS, TOP = 32, 24, 24, 20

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


@torch.no_grad()
def divergence(folder: Path, answers: list[list[Step]]) -> float:
    """The mean KL divergence from ours, along the server's own answers. The unlisted tokens count as one."""
    ids = torch.tensor([x + [token for token, _ in steps] for x, steps in zip(prompts(folder), answers, strict=True)])
    model = StreamedModel(open_model(folder), torch.device("cpu"))
    states = embed(model, [ids])
    for layer in range(model.checkpoint.architecture.layers):
        states, _ = model.run_layer(layer, *states)
    with model.head() as head:
        logits = head(states[0][:, PROMPT_TOKENS - 1 : -1]).flatten(0, 1)
    tops = [top for steps in answers for _, top in steps]
    total = 0.0
    for row, top in zip(logits, tops, strict=True):
        ours = _with_rest(row.double().softmax(0)[list(top)])
        theirs = _with_rest(torch.tensor(list(top.values()), dtype=torch.float64).exp())
        total += float((ours * (ours / theirs).log()).sum())
    return total / len(tops)


def _with_rest(listed: torch.Tensor) -> torch.Tensor:
    """The floor is what float32 log-probabilities leave unknown of the rest."""
    return torch.cat([listed, 1 - listed.sum(0, keepdim=True)]).clamp_min(1e-7)
