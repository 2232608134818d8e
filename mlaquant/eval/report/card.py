"""The model card's figures: those that mlaquant.json records for the very files in the folder."""

from collections.abc import Iterator
from pathlib import Path

from mlaquant.checkpoint.files import digest_of
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.side_files.card import ACCURACY, UNMEASURED, read_card, with_part, write_card
from mlaquant.eval.report.markdown import task_table
from mlaquant.eval.report.wording import measured_on
from mlaquant.eval.results import Validation
from mlaquant.eval.store.entries import Entries, Measurement
from mlaquant.utils.quoting import code, table

_SIMULATED = {"activations": "activations", "kv_cache": "the KV cache"}
# A warning is not quoted, since it may hold a path.
_CAUTIONS = {
    "was in the calibration data": "The text overlaps the calibration data, so the loss looks smaller than it is.",
    "reference is quantized too": "The reference is quantized too.",
}


def update_card(folder: Path, manifest: Manifest, files: str) -> None:
    """Rewrite the figures. `files` is the hash of the config and shards. The caller holds the folder's lock."""
    write_card(folder, with_part(read_card(folder), ACCURACY, accuracy(manifest, files)))


def accuracy(manifest: Manifest, files: str) -> str:
    """The card's section on accuracy, in Markdown."""
    entries = [x for x in Entries.read(manifest).on_files(files) if _fits(manifest, x)]
    source = digest_of([manifest.source.fingerprint, manifest.source.touched])
    parts = []
    for entry in entries:
        key, result = entry.measured_on, entry.result
        if not result.smoke_test:
            reference = "the source" if key.reference == source else "a reference not known to be the source itself"
            text = f"{measured_on(result)} (hash {code(key.tokens)})"
            parts.append(f"Against {reference}, on {text}.{''.join(_cautions(result))}")
            parts.append(table(("Measure", "Value"), *_figures(result)))
    tasks = {task.digest: task for x in entries for task in x.result.tasks}  # no task runs on the smoke-test text
    if tasks:
        parts.append(task_table(tasks.values(), "These files"))
    if not parts:
        return UNMEASURED
    return "\n\n".join(["`mlaquant validate` measured these figures on these files, without a serving engine.", *parts])


def _fits(manifest: Manifest, entry: Measurement) -> bool:
    """Whether the reference may be the model that was quantized. Other commands' manifests do not know that one."""
    return manifest.command != "quantize" or entry.reference_fingerprint in (None, manifest.source.fingerprint)


def _cautions(result: Validation) -> Iterator[str]:
    if rounded := [words for key, words in _SIMULATED.items() if key in result.simulated]:
        yield f" The rounding of {' and '.join(rounded)} is included."
    yield from (f" {caution}" for words, caution in _CAUTIONS.items() if any(words in x for x in result.warnings))


def _figures(result: Validation) -> Iterator[tuple[str, str]]:
    yield "KL(reference ‖ these files), nats per token", _with_error(result.kl, result.kl_standard_error)
    yield "KL of the worst window", f"{result.kl_worst_window:.4g}"
    yield "Same likeliest token", f"{result.top1_agreement:.1%}"
    if not result.replies:  # a reader would compare it with perplexities on people's text
        yield "Perplexity", f"{result.perplexity:.3f}, from {result.reference_perplexity:.3f}"
    if decode := result.decode:
        yield "KL while decoding", _with_error(decode.kl, decode.kl_standard_error)
        if decode.draft_acceptance is not None:
            yield "Draft tokens accepted", f"{decode.draft_acceptance:.1%}"


def _with_error(value: float, error: float | None) -> str:
    return f"{value:.4g}" + ("" if error is None else f" ± {error:.2g} (standard error)")
