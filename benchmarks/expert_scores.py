"""Ways to score experts for pruning, on transformers' whole model. For bench_pruning.py."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mlaquant.algorithms.calibrated import logit_probe

OURS = "Sum of squares"


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "experts" in dict(module.named_children())]


def router_of(block: nn.Module) -> nn.Module:
    return block.gate if hasattr(block, "gate") else block.router


@contextmanager
def keeping(blocks: list[nn.Module], kept: list[list[int]]) -> Iterator[None]:
    """The routers choose only among these experts. A low bias hides the others, where there is a bias."""
    with ExitStack() as stack:
        for router, experts in zip(map(router_of, blocks), map(torch.tensor, kept), strict=True):
            if (bias := getattr(router, "e_score_correction_bias", None)) is not None:
                low = bias.where(torch.isin(torch.arange(len(bias)), experts), -1e4)
                stack.enter_context(patch.dict(router._buffers, e_score_correction_bias=low))
            else:
                stack.enter_context(patch.dict(router._parameters, weight=router.weight[experts]))
                stack.enter_context(router.register_forward_hook(lambda _, __, x, old=experts: (*x[:2], old[x[2]])))
        yield


def scores(model: nn.Module, ids: Tensor) -> dict[str, Tensor]:
    """[blocks, experts] for each way."""
    blocks, seen, sums, generator = blocks_of(model), [], 0, torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(lambda _, args, output: seen.append((args[0], output))))
        for batch in ids.split(2):
            logits = model(inputs_embeds=model.get_input_embeddings()(batch).requires_grad_(), use_cache=False).logits
            grads = torch.autograd.grad(logits, [output for _, output in seen], logit_probe(logits.detach(), generator))
            sums += torch.stack([_sums(*x) for x in zip(blocks, (x.detach() for x, _ in seen), grads, strict=True)])
            seen.clear()
    tokens, norms, squares, gradient, rerouted = sums.unbind(1)
    return {
        OURS: squares,
        "REAP": norms / tokens.clamp_min(1),
        "Gradient": gradient,
        "Gradient, rerouted": rerouted,
    }


def _sums(block: nn.Module, inputs: Tensor, grad: Tensor) -> Tensor:
    """The square of a change along `grad` is, in the mean, twice the KL that it causes."""
    inputs, grad, everyone = inputs.flatten(0, 1), grad.flatten(0, 1), range(len(router_of(block).weight))

    def weights(lost: int | None) -> Tensor:
        with keeping([block], [[x for x in everyone if x != lost]]):
            _, chosen, routes = router_of(block)(inputs)
        return torch.zeros(len(inputs), len(everyone)).scatter_(1, routes, chosen)

    whole = weights(None)
    changes = torch.stack([weights(lost) - whole for lost in everyone])
    rows, experts = where = changes.any(0).nonzero(as_tuple=True)
    outputs = block.experts(inputs[rows], experts[:, None], torch.ones(len(rows), 1))
    norms, along = (
        torch.zeros_like(whole).index_put_(where, x) for x in (outputs.norm(dim=1), outputs.mul(grad[rows]).sum(1))
    )
    by_token = [
        whole > 0,
        whole * norms,
        (whole * norms).square(),
        (whole * along).square(),
        (changes * along).sum(2).square().T,
    ]
    return torch.stack([x.double().sum(0) for x in by_token])
