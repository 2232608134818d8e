"""The model card's section on serving: a command for each engine that loads the checkpoint."""

from collections.abc import Mapping

from mlaquant.engines import Verdict
from mlaquant.engines.named import BY_NAME
from mlaquant.utils.quoting import code, fenced


def serving(engines: Mapping[str, Verdict]) -> str:
    """The card names no repository, so that it holds wherever the files are put."""
    parts = [
        "`MODEL` is this repository's id, or a folder with its files. These commands follow from each engine's rules "
        "for loading; no engine was started on these files."
    ]
    for name, verdict in engines.items():
        if verdict.command:
            parts += [f"### {BY_NAME[name].title}", fenced(verdict.command, "sh"), BY_NAME[name].remark]
            parts += [f"Note: {code(note)}" for note in verdict.other_notes()]
    if others := [BY_NAME[name].title for name, verdict in engines.items() if verdict.loads is False]:
        parts.append(f'Not loaded by {" or ".join(others)}: `mlaquant check "$MODEL"` says why.')
    return "\n\n".join(filter(None, parts))
