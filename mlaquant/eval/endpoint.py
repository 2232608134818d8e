"""Telling a bad file from a bad engine: a server's predictions beside the reference's and our runtime's."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Literal

from mlaquant.eval.results import Agreement, EndpointReport, Validation
from mlaquant.eval.server import ServedToken, Server
from mlaquant.eval.store.logits_file import Passage, SavedLogits, Top
from mlaquant.utils.progress import Progress, log

MAX_FILE_DISTANCE = 0.25
"""Between the reference and a file, which is meant to lose something."""
SHARE_OF_OWN_DISTANCE = 0.75
"""The default limit. A server with the unquantized model is at 1, and one with other roundings at about √2."""
SHARE_WITH_ROUNDING = 1.1
"""The same where activations or the cache are rounded: BF16 tips single roundings, until two runs share none."""
_SAME_LOSS = 0.8
"""A server that rounds as declared loses at least this share of what the file does."""
BF16_DISTANCE = 0.008
"""The least default limit: twice what SGLang's BF16 gave on a small trained model."""
REQUESTS_A_PROMPT = 8
_PARALLEL_REQUESTS = 16
_SLACK = 3
"""How many times the limit a single prompt's distance, or the share of different top tokens, may be."""
_RARER_LIMIT = 0.1
"""The least default for those two, which a few ties between tokens or experts decide."""
_TOO_NEAR = (
    "The file is only {:.4f} from the reference, within the server's limit of {:.4f}. "
    "So a server with the reference or another format could pass too"
)

Spellings = dict[int, str]


@dataclass(frozen=True)
class _Served:
    index: int
    step: ServedToken
    prefilled: bool


def compare_server(saved: SavedLogits, server: Server, given: float | None, progress: Progress) -> Validation:
    """The saved result, which is judged already, with the comparison added. `given` is --max-distance."""
    progress.start(f"Asking {server.url} for {server.model}", len(saved.passages))
    served: list[list[_Served]] = []
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:  # together, so that the server forms ragged batches
        for steps in pool.map(partial(_follow, server, saved.spellings), saved.passages):
            served.append(steps)
            progress.advance(1, f"prompt {len(served) - 1}")
    if not any(served):
        raise server.no_logprobs()

    reference, runtime = [x.reference.top for x in saved.passages], [x.checkpoint.top for x in saved.passages]
    ours = [
        [replace(theirs, step=_as_served(tops[theirs.index])) for theirs in steps]
        for tops, steps in zip(runtime, served, strict=True)
    ]
    file, engine = _agreement(reference, ours, saved.spellings), _agreement(runtime, served, saved.spellings)
    result = saved.validation
    bad_file = _differs(file, MAX_FILE_DISTANCE) if result.max_kl is None else not result.kl <= result.max_kl
    to_reference = _agreement(reference, served, saved.spellings)
    limit = _default_limit(file.distance, to_reference.distance, bool(result.simulated)) if given is None else given
    bad_engine = _differs(engine, limit, max(limit, _RARER_LIMIT) if given is None else None)
    # A server that strays is asked again, so bad decode kernels bring in many sound prefills.
    bad_engine |= (engine.decode_distance or 0) > limit
    report = EndpointReport(
        url=server.url,
        model=server.model,
        steps=sum(map(len, served)),
        runtime_to_reference=file,
        server_to_runtime=engine,
        server_to_reference=to_reference,
        max_distance=limit,
        fault=_fault(bad_file, bad_engine),
        conclusive=bad_engine or file.distance > (BF16_DISTANCE if given is None else given),
    )
    warnings = [] if report.conclusive else [_TOO_NEAR.format(file.distance, limit)]
    for warning in warnings:
        log.warning("%s", warning)
    passed = result.passed and report.fault is None
    return replace(result, endpoint=report, passed=passed, warnings=result.warnings + warnings)


def _default_limit(file: float, server: float, is_rounded: bool) -> float:
    """From the file's and the server's distances to the reference."""
    share = SHARE_WITH_ROUNDING if is_rounded and server > _SAME_LOSS * file else SHARE_OF_OWN_DISTANCE
    return max(share * min(file, server), BF16_DISTANCE)


def _follow(server: Server, spellings: Spellings, passage: Passage) -> list[_Served]:
    """The server's steps along the reference's answer. Where it strays, a new request starts from the right token.

    Having it score the whole answer as a prompt would be simpler, but would never run its decode kernels.
    """
    path, served, start = passage.reference.tokens, list[_Served](), 0
    for _ in range(REQUESTS_A_PROMPT):
        if start == len(path):
            break
        index = start  # a first step that it does not report is passed over
        for index, step in enumerate(server.complete(passage.prompt + path[:start], len(path) - start), start):
            served.append(_Served(index, step, prefilled=index == start))
            if not _is_token(step, path[index], spellings):
                break
        start = index + 1
    return served


def _is_token(step: ServedToken, token: int, spellings: Spellings) -> bool | None:
    """Whether the server chose this token. None if its text leaves that open."""
    if step.token == spellings[token]:
        return _is_whole(spellings[token]) or None
    return step.token == token


def _is_whole(spelling: str) -> bool:
    """Whether a text identifies its token. Those that are part of a character all read the same."""
    return bool(spelling) and "\N{REPLACEMENT CHARACTER}" not in spelling


def _as_served(top: Top) -> ServedToken:
    return ServedToken(top.tokens[0], dict(zip(top.tokens, map(math.exp, top.logprobs), strict=True)))


def _distance(top: Top, step: ServedToken, spellings: Spellings) -> float:
    """Σ|p - q| / Σ(p + q) over the tokens of `top`: their total variation, if they hold all the probability.

    A token that the other side does not list is given the nearest probability that it could have there.
    """
    listed, floor = step.probabilities, min(step.probabilities.values())
    by_text, uses = any(isinstance(token, str) for token in listed), Counter(spellings[x] for x in top.tokens)
    apart = together = 0.0
    for token, logprob in zip(top.tokens, top.logprobs, strict=True):
        p, text = math.exp(logprob), spellings[token]
        if by_text and (uses[text] > 1 or not _is_whole(text)):
            q = p if max(listed.values()) else 0.0
        else:
            q = listed.get(text if by_text else token, min(p, floor))
        apart, together = apart + abs(p - q), together + p + q
    return apart / together


def _agreement(expected: list[list[Top]], got: list[list[_Served]], spellings: Spellings) -> Agreement:
    prompts, prefill, decode, same = [], list[float](), list[float](), []
    for tops, steps in zip(expected, got, strict=True):
        distances = []
        for served in steps:
            top = tops[served.index]
            distances.append(_distance(top, served.step, spellings))
            (prefill if served.prefilled else decode).append(distances[-1])
            if (verdict := _is_token(served.step, top.tokens[0], spellings)) is not None:
                same.append(verdict)
        prompts.append(fmean(distances or [0]))
    return Agreement(
        distance=fmean(prefill + decode),
        top1_agreement=fmean(same) if same else 1.0,
        worst_prompt=prompts.index(max(prompts)),
        worst_prompt_distance=max(prompts),
        prefill_distance=fmean(prefill),
        decode_distance=fmean(decode) if decode else None,
    )


def _differs(agreement: Agreement, limit: float, rarer_limit: float | None = None) -> bool:
    rarer = max(agreement.worst_prompt_distance, 1 - agreement.top1_agreement)
    return agreement.distance > limit or rarer > _SLACK * (rarer_limit or limit)


def _fault(file: bool, engine: bool) -> Literal["file", "engine", "both"] | None:
    if file:
        return "both" if engine else "file"
    return "engine" if engine else None
