"""A pass over the calibration tokens that comes before the writing, and decides what is written."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mlaquant.checkpoint.files import digest_of, write_whole
from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.output.folder import STAGING
from mlaquant.quantization.calibrated import BACKWARD_COST, C, Calibrated
from mlaquant.quantization.pruning import removed_share
from mlaquant.quantization.scratch import expect
from mlaquant.utils.errors import InputError, explained
from mlaquant.version import VERSION

T = TypeVar("T")


@dataclass(frozen=True)
class ExtraPass(Calibrated):
    """It runs as its recipe's method does: backward for `guided`, and otherwise forward.

    The model's own text and each layer's result stay in the work folder until the output is written.
    """

    def by_layer(
        self, what: str, kind: type[C], measure: Callable[[C, int], Any], output: Path, settings: object = None
    ) -> list[Any]:
        """What `measure` gives for each layer, as JSON holds it. All ranks call it, and rank 0's results count.

        `what` is for the progress bar. With `settings`, it tells these results from those of other passes.
        """
        with ExitStack() as stack:
            if self.ranks.rank == 0:
                with explained(f"writing {output}"):
                    stack.enter_context(locked(output))
            self.ranks.barrier()
            return self._with_text(dict(self.record), output, 0)._by_layer(what, kind, measure, output, settings)

    def _by_layer(
        self, what: str, kind: type[C], measure: Callable[[C, int], Any], output: Path, settings: object
    ) -> list[Any]:
        source, layers = SourceIdentity.of(self.source), range(self.source.architecture.layers + self._drafts)
        kept = [list(experts) for experts in self.source.kept_experts.values()]
        identity = [what, settings, source.fingerprint, source.modified, kept, self.recipe.seed or 0, VERSION]
        name = digest_of([identity, self.sequences.digest, self.memory.device.type])
        paths = [self.work / f"result-{name}-{layer}.json" for layer in layers]
        results = self.ranks.broadcast([_stored(path) for path in paths])
        if not (todo := [layer for layer in layers if not results[layer]]):
            return [result for (result,) in results]
        with self._opened(kind, identity, output, 0) as calibration:
            forward, backward = calibration.passes(todo, to_end=False)
            route = [*[None] * (forward.start == 0), *forward, *([None, *backward] if backward else [])]
            expect(self.source, route, self.ranks)
            self.progress.start(what, self._guided * len(forward) + BACKWARD_COST * len(todo))
            calibration.on_forward = lambda layer: self.progress.advance(self._guided, f"layer {layer} forward pass")
            for layer in reversed(todo) if self._guided else todo:
                stored = self.ranks.broadcast(json.dumps([measure(calibration, layer)]))
                results[layer] = json.loads(stored)
                if self.ranks.rank == 0:
                    with explained(f"writing in {self.work}"):
                        write_whole(paths[layer], stored.encode())
                self.progress.advance(BACKWARD_COST, f"layer {layer}")
        return [result for (result,) in results]


def recorded(job: Calibrated, output: Path, overwrite: bool, read: Callable[[Manifest], T | None]) -> T | None:
    """What `read` finds in an earlier run on the same weights and text. Another output is refused before any work."""
    source, data, earlier = SourceIdentity.of(job.source), job.record, Manifest.load(output)
    keys = ["request" if "request" in data else "digest", "samples", "seq_len"]
    keys += ["self_text"] if data.get("self_text") else []
    for manifest in filter(None, (earlier, Manifest.load(output / STAGING))):
        if (
            manifest.recipe.get("prune") == removed_share(job.source)
            and manifest.source.fingerprint == source.fingerprint
            and (manifest.source.touched == source.touched or not overwrite)  # then the writer looks closer
            and all((manifest.calibration or data).get(key) == data[key] for key in keys)
            and (found := read(manifest))
        ):
            return found
    if earlier and not overwrite:
        raise InputError(
            f"{output} holds an earlier output, but it had another source, budget, --prune or calibration data. "
            "Pass --overwrite to replace it, or choose another folder."
        )
    return None


def _stored(path: Path) -> Any:
    """A list of one result. What is missing or damaged is measured again."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
