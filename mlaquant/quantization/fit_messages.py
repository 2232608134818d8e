"""What the user is told of a budget: how far it is out of reach, or what to know of the choice."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from mlaquant.checkpoint.weights import module_of
from mlaquant.quantization.cost.serving import longest_context, room
from mlaquant.quantization.fit import Judge, Judged
from mlaquant.quantization.fitter import Fitter
from mlaquant.utils.engine_names import VLLM
from mlaquant.utils.errors import InputError

_MANY_NARROW, _MUCH_UNUSED, _LARGE_DRAFTS = 1 / 3, 0.03, 0.05


def shortfall(fitter: Fitter) -> str:
    """Where nothing fits: by how much, and what would."""
    judge, recipe, (fit, serving, *_), said = fitter.judge, fitter.recipe, fitter.nearest, []
    if judge.is_too_large(size := fit.output_bytes):
        size = judge.exact_bytes(recipe.override(fit.settings)) if judge.exact_bytes else size
        said.append(
            f"Nothing fits --max-size {_rounded_up(int(recipe.max_size or 0))}. The least size is "
            f"{_rounded_up(size)} ({size:,} bytes), with {fit.flags}."
        )
        said += [f"{x}." for x in _large_drafts(judge, fitter.nearest)]
    if (gpus := judge.gpus) and (missing := fit.missing_bytes_per_card):
        short = f"{missing / 2**30:.1f} GiB" if missing >= 2**27 else f"{-(-missing // 2**20)} MiB"
        said.append(
            f"Nothing fits {gpus} with {judge.tokens:,} tokens of context. The nearest, {fit.flags}, "
            f"is {short} short on each GPU."
        )
        ways = [f"--context {fit.kv_tokens // 1024}k"] if fit.kv_tokens and fit.kv_tokens >= 1024 else []
        if layout := serving.fewest(gpus.gib, recipe):
            ways.append(str(gpus._replace(number=layout.gpus)))
        said += [f"It would fit with {', or with '.join(ways)}."] * bool(ways)
    if fitter.pruned:
        said.append(f"With fewer experts, and so less knowledge, this fits: {fitter.pruned.flags}.")
    return " ".join(said)


def budget_warnings(fitter: Fitter) -> Iterator[str]:
    judge = fitter.judge
    if fitter.recipe.has_budget and (best := fitter.best):
        yield from _of_choice(fitter, best)
    if judge.tokens > (longest := longest_context(judge.sample.source.architecture) or judge.tokens):
        yield f"The model's config allows only {longest:,} tokens of context, so the commands ask for no more"


def _of_choice(fitter: Fitter, best: Judged) -> Iterator[str]:
    judge, fit = fitter.judge, best.fit
    if best.menu and best.menu.vllm_formats and not fitter.recipe.engine:
        yield "Nothing that SGLang loads fits, so this has formats that only vLLM loads"
    if (narrow := fit.narrow_share) > _MANY_NARROW:
        yield f"{narrow:.0%} of the weights get fewer than 4 bits, and each bit less loses about four times as much"
    if judge.gpus and fit.gpus != judge.gpus.number:
        yield f"It uses {fit.gpus} of the {judge.gpus.number} GPUs: the engines cannot divide it well among more"
    if _holds_source(judge, best):
        yield "The source fits this budget as it is, so you may not need to quantize it"
    elif (unused := _unused(judge, best)) > _MUCH_UNUSED:
        if _vllm_takes_more(fitter, best):
            yield (
                f"{unused:.0%} of the budget stays unused, since SGLang is not known to load a finer mix of this "
                "model. --engine vllm spends more of it, and loses less"
            )
    else:
        yield from _large_drafts(judge, best)


def _unused(judge: Judge, judged: Judged) -> float:
    """The share of the tighter budget."""
    disk, gpu = judge.spare(judged)
    return min(disk / int(judge.recipe.max_size or 1), gpu / (room(judge.gpus.gib) if judge.gpus else 1))


def _holds_source(judge: Judge, judged: Judged) -> bool:
    """Whether the budget has room for the unchanged source. What that adds is taken to be spread over the GPUs."""
    sample, (disk, gpu) = judge.sample, judge.spare(judged)
    if sample.source.parent:
        return False
    weights, in_draft = sample.source.weights.items(), sample.source.architecture.mtp_prefix
    served = sample.nbytes(item for item in weights if not in_draft(module_of(item[0])))
    more = sample.nbytes(weights) - judged.fit.output_bytes
    return more <= disk and (served - judged.serving.model.total()) / judged.layout.gpus <= gpu


def _vllm_takes_more(fitter: Fitter, best: Judged) -> bool:
    if not fitter.recipe.engine:
        with suppress(InputError):
            judge = replace(fitter.judge, recipe=replace(fitter.recipe, engine=(VLLM,)))
            found = replace(fitter, judge=judge).best
            return bool(found and found.fit.output_bytes > (1 + _MUCH_UNUSED) * best.fit.output_bytes)
    return False


def _large_drafts(judge: Judge, judged: Judged) -> Iterator[str]:
    share, recipe = judged.serving.drafts.total() / judged.fit.output_bytes, judge.recipe
    is_open = not recipe.quantize_mtp and judged.serving.deployment.speculates
    if recipe.max_size is not None and is_open and share > _LARGE_DRAFTS:
        yield f"The MTP layers take {share:.0%} of the size, and would take less with --quantize-mtp"


def _rounded_up(size: int) -> str:
    """So that it can be given as a budget."""
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{-(-100 * size // 1000**power) / 100:g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
