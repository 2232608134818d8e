"""The model card's account of the calibration data, and the command that makes the checkpoint again."""

import shlex
from collections.abc import Mapping

from mlaquant.checkpoint.files import MANIFEST
from mlaquant.checkpoint.manifest import DataRecord, DataSource, Manifest
from mlaquant.config.data import KEYWORDS
from mlaquant.config.options import flags_of
from mlaquant.engines import Verdict
from mlaquant.formats.registry import named_scheme
from mlaquant.utils.engine_names import SERVERS
from mlaquant.utils.quoting import code, fenced, printable_lines

_WORDS = {
    "file": "the file {}",
    "hub": "the Hub data set {}",
    "memory": "records given in Python",
    "self": "text that the model wrote itself",
}
_MOST_LABELS = 8


def calibration_data(manifest: Manifest) -> str:
    if not (data := manifest.calibration):
        return "None"
    size = f"{data['samples']:,} windows of {data['seq_len']:,} tokens, with the XXH3 hash {code(data['digest'])}"
    sources = [x for x in DataRecord.of(manifest).sources if x.sequences]
    shares = "; ".join(f"{x.sequences:,} from {_WORDS[x.kind].format(code(x.name))}" for x in sources)
    return f"{size}: {shares}" if shares else size


def command_section(manifest: Manifest, engines: Mapping[str, Verdict]) -> list[str]:
    """Its paragraphs. There are none for data whose names were not recorded."""
    source, data = manifest.source, DataRecord.of(manifest)
    if manifest.calibration and not data.sources:
        return []
    names = _names(data.sources)
    words = ["mlaquant", "quantize", f"{source.repo}@{source.commit}" if source.repo else "SOURCE", "OUTPUT"]
    settings = dict(manifest.recipe)
    words += named_scheme(
        settings.pop("format"), settings.pop("group_size", None), settings.pop("layout")
    ).flags.split()
    notes = [] if source.repo else ["`SOURCE` is the folder of the source."]
    family = settings.pop("family", None)
    if len(settings.get("layer_format", ())) > _MOST_LABELS:
        settings |= {"layer_format": None, "recipe": MANIFEST}
        notes.append(f"`{MANIFEST}` is this checkpoint's, and holds each layer's formats.")
    elif family:
        settings["recipe"] = "family.yaml"
        notes.append("`family.yaml` is a recipe with the `family` that `mlaquant.json` records.")
    if manifest.calibration:
        settings |= {"calibration": names} | {key: manifest.calibration[key] for key in ("samples", "seq_len")}
        settings |= data.options
        settings["trust_remote_code"] = any("--trust-remote-code" in (x.command or "") for x in engines.values())
    else:
        settings["calibration"] = "none"
    settings["allow_unloadable"] = bool(engines) and all(engines[name].loads is False for name in SERVERS)
    for name, x in zip(names, data.sources, strict=True):
        if x.kind == "memory":
            notes.append(f"{code(name)} holds the records that were given in Python, as JSON Lines.")
    # No part of a name may pass for one of the card's marks.
    command = printable_lines(shlex.join([*words, *flags_of(settings)])).replace("<!--", "<!''--")
    return [" ".join(["This command makes the checkpoint again.", *notes]), fenced(command, "bash")]


def _names(sources: list[DataSource]) -> list[str]:
    """What the command calls each source. Files of one name are put in numbered folders."""
    plain = ["records.jsonl" if x.kind == "memory" else x.name for x in sources]
    names = []
    for number, (name, source) in enumerate(zip(plain, sources, strict=True), 1):
        if source.kind in ("file", "memory") and plain.count(name) > 1:
            name = f"{number}/{name}"
        elif source.kind == "file" and (name.lower() in KEYWORDS or name.startswith("~")):
            name = f"./{name}"
        names.append(name)
    return names
