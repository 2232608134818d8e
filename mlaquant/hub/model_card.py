"""The model card of a quantized checkpoint: what it was made from and how, above the source's own card."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlaquant.checkpoint.files import CONFIG, checksum, digest_of
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.output.folder import OutputFolder
from mlaquant.checkpoint.side_files.card import (
    ACCURACY,
    CARD,
    SERVING,
    UNMEASURED,
    WHOLE,
    card_without_paths,
    front_matter,
    has_part,
    marked,
    metadata_of,
    quoted_card,
    read_card,
    tags_of,
    with_metadata,
    with_part,
    write_card,
)
from mlaquant.checkpoint.side_files.card_edits import line_hashes
from mlaquant.checkpoint.side_files.copies import side_checksum
from mlaquant.config.target import TargetConfig
from mlaquant.engines import Verdict
from mlaquant.engines.check.checker import checkpoint_verdicts
from mlaquant.eval.report.card import accuracy
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.mix import mix_table
from mlaquant.formats.registry import named_scheme
from mlaquant.formats.scheme import Scheme
from mlaquant.hub.command import calibration_data, command_section
from mlaquant.hub.serving import serving
from mlaquant.utils.engine_names import TRANSFORMERS
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import log
from mlaquant.utils.quoting import code, fenced, table

_OF_THE_SOURCE = (
    "base_model",
    "base_model_relation",
    "co2_eq_emissions",
    "library_name",
    "metrics",
    "model-index",
    "new_version",
    "quantized_by",
)
"""Metadata that would be untrue of the quantized files."""
_PRUNED = (
    "**This model is pruned.** The routed experts that added least on the calibration text were removed. It may have "
    "lost knowledge and languages that this text does not use, which the figures below need not show. `kept_experts` "
    "in `mlaquant.json` lists the source's experts that stayed."
)
_SNAPSHOT = re.compile(r".*/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/([0-9a-f]{40})", re.ASCII)


def write_model_card(folder: Path, source: Path, engines: Mapping[str, Verdict]) -> None:
    """Write the card of an output that `quantize` has just written or verified, or bring it up to date."""
    record_card(folder, source)
    with explained(f"writing {folder / CARD}"), locked(folder):
        manifest = Manifest.load(folder)
        assert manifest
        if CARD not in manifest.files:
            manifest.files.append(CARD)
            manifest.save(folder)
        new = _new_card(source, manifest, bool(engines[TRANSFORMERS].loads), engines)
        OutputFolder(folder, manifest).update_card(with_part(new, SERVING, serving(engines)))
        card = with_part(read_card(folder), SERVING, serving(engines))
        shards = {name: digest for stage in manifest.stages.values() for name, digest in stage.shards.items()}
        files = digest_of(shards | {CONFIG: checksum(folder / CONFIG)})
        write_card(folder, with_part(card, ACCURACY, accuracy(manifest, files)))


def record_card(folder: Path, source: Path) -> None:
    """Where the manifest does not say what we wrote in the card, work that out, so that edits can be told from it."""
    manifest, card = Manifest.load(folder), read_card(folder)
    if not manifest or manifest.command != "quantize" or manifest.card is not None:
        return
    if has_part(card, WHOLE) and not _lacks_card(folder, manifest):
        with explained(f"writing {folder}"), locked(folder):
            manifest.libraries = manifest.libraries or dict(re.findall(r", (torch|transformers) `(.+?)`", card))
            manifest.card = line_hashes(_new_card(source, manifest, f"\nlibrary_name: {TRANSFORMERS}" in card, {}))
            manifest.save(folder)


def card_to_publish(
    folder: Path, files: str, target: TargetConfig, base_model: str | None, names: Collection[str] = ()
) -> bytes | None:
    """None where the folder's README will do as it is. `files` is the hash of its config and shards, if known."""
    manifest = Manifest.load(folder)
    card = read_card(folder)
    if manifest and _lacks_card(folder, manifest):
        engines = checkpoint_verdicts(str(folder), target)
        new = _new_card(folder, manifest, bool(engines[TRANSFORMERS].loads), engines)
        card = with_part(new, SERVING, serving(engines))
    elif manifest and manifest.command == "quantize" and (target.tp or target.ep):
        card = with_part(card, SERVING, serving(checkpoint_verdicts(str(folder), target)))
    card = with_part(card, ACCURACY, accuracy(manifest, files) if manifest else UNMEASURED)
    if base_model:
        if (metadata := metadata_of(card)) is None:
            raise InputError(f"The metadata at the top of {folder / CARD} is not a YAML mapping. Correct it.")
        card = with_metadata(card, metadata | {"base_model": base_model, "base_model_relation": "quantized"})
    try:
        data = card_without_paths(card, names).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{folder / CARD} is not UTF-8, which the Hub needs. Save it as that.") from error
    return None if not data or ((folder / CARD).is_file() and data == (folder / CARD).read_bytes()) else data


def _lacks_card(folder: Path, manifest: Manifest) -> bool:
    """Whether a quantized folder has no README, or still the source's. One that the user wrote is left alone."""
    copied = manifest.source.side_files.get(CARD)
    return manifest.command == "quantize" and (not (folder / CARD).exists() or side_checksum(folder, CARD) == copied)


def _new_card(source: Path, manifest: Manifest, in_transformers: bool, engines: Mapping[str, Verdict]) -> str:
    """Without the commands and the figures."""
    manifest = _named_source(manifest, source)
    original = with_part(quoted_card(source), WHOLE, None) if CARD in manifest.source.side_files else ""
    original = card_without_paths(original, manifest.files)
    if (inherited := metadata_of(original)) is None:
        licence = re.findall(r"^license\w*:.*\n", front_matter(original)[0], re.MULTILINE)
        inherited = metadata_of(f"---\n{''.join(licence)}---\n") or {}
        log.warning("The metadata in the source's %s is not valid YAML, so only its licence is looked for", CARD)
    metadata = _metadata(inherited, manifest, in_transformers)
    scheme, base = _scheme(manifest), manifest.source.repo
    quantized = f"{scheme.format.title} weights" + (" and activations" if scheme.static_inputs else "")
    if len({row.label for row in manifest.mix} - {BF16.name}) > 1:
        quantized = "weights in several formats"
    quantized += f", and {code(manifest.recipe.get('prune'))} of its experts pruned" if manifest.kept_experts else ""
    parts = [
        f"# {code(base) if base else 'A checkpoint'} with {quantized}",
        "Quantized by mlaquant. The source's licence applies to these files too.",
        *([_PRUNED] if manifest.kept_experts else []),
        "## Serving",
        marked(SERVING, ""),
        "## Accuracy",
        marked(ACCURACY, UNMEASURED),
        "## How it was made",
        table(("Setting", "Value"), *_provenance(manifest)),
        *(["Its formats differ by part and layer.", mix_table(manifest.mix)] if manifest.mix else []),
        *command_section(manifest, engines),
    ]
    header, body = front_matter(original)
    if original.strip():
        parts += ["## The source's card", "What follows, figures included, describes the source and not these files."]
    if header.strip():
        parts.append(f"<details><summary>Its metadata</summary>\n\n{fenced(header, 'yaml')}\n\n</details>")
    return with_metadata("\n" + marked(WHOLE, "\n\n".join(parts)) + "\n\n" + body, metadata)


def _scheme(manifest: Manifest) -> Scheme:
    return named_scheme(manifest.recipe["format"])


def _named_source(manifest: Manifest, source: Path) -> Manifest:
    """A folder of the Hub's cache has an id and a commit, even if it was given by its path."""
    if manifest.source.repo or not (found := _SNAPSHOT.fullmatch(source.resolve().as_posix())):
        return manifest
    return replace(manifest, source=replace(manifest.source, repo=f"{found[1]}/{found[2]}", commit=found[3]))


def _metadata(inherited: dict[str, Any], manifest: Manifest, in_transformers: bool) -> dict[str, Any]:
    """The source's own `base_model` is the model before it, so a source with no Hub id leaves ours unset."""
    metadata: dict[str, Any] = {"base_model": manifest.source.repo} if manifest.source.repo else {}
    metadata["base_model_relation"] = "quantized"
    metadata |= {key: value for key, value in inherited.items() if key not in _OF_THE_SOURCE}
    metadata.setdefault("pipeline_tag", "text-generation")
    if in_transformers:
        metadata["library_name"] = TRANSFORMERS
    tags = [*tags_of(inherited), "mlaquant", _scheme(manifest).format.name, manifest.recipe["layout"]]
    return metadata | {"tags": tags + ["pruned"] * bool(manifest.kept_experts)}


def _provenance(manifest: Manifest) -> Iterator[tuple[str, str]]:
    source = manifest.source
    if source.repo:
        yield "Source", f"{code(source.repo)}, at revision {code(source.commit)}"
    else:
        yield "Source", f"A folder whose config and tensor headers have the hash {code(source.fingerprint)}"
    for key, value in manifest.recipe.items():
        if value and key != "layer_format":  # a table shows it
            yield code(key), ", ".join(map(code, value if isinstance(value, list) else [value]))
    yield "Calibration data", calibration_data(manifest)
    versions = {"mlaquant": manifest.mlaquant} | manifest.libraries
    yield "Versions", ", ".join(f"{name} {code(number)}" for name, number in versions.items())
