"""Opening the checkpoints of one run of `validate`. Among several, one that cannot be read does not stop the rest."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.side_files.local_paths import text_without_paths
from mlaquant.checkpoint.split_reader import is_split_root, open_model
from mlaquant.config.options import File
from mlaquant.config.target import TargetConfig
from mlaquant.engines.check.checker import checkpoint_verdicts
from mlaquant.eval.comparison import Candidate, names_of
from mlaquant.models import FAMILY_KEY
from mlaquant.utils.errors import InputError, MlaquantError, ResourceError
from mlaquant.utils.progress import log


class Candidates:
    """Making it opens the checkpoints and the reference, configs first: a mistake must not wait for a download."""

    def __init__(self, given: Sequence[File], reference: File) -> None:
        self._given, self._errors = given, dict[int, MlaquantError]()
        self._opened: dict[int, Checkpoint] = {}
        for index, name in enumerate(given):
            with self.attempt(index):
                if not is_split_root(name):
                    read_config(locate(name))[1].family.require_runnable()
        location = None if is_split_root(reference) else locate(reference)
        for index in [index for index in range(len(given)) if index not in self._errors]:
            with self.attempt(index):
                checkpoint = self._opened[index] = open_model(given[index])
                if not location or not checkpoint.location.folder.samefile(location.folder):
                    checkpoint.require_loadable()
        self.names = names_of([self._opened.get(index, name) for index, name in enumerate(given)])
        described = next(iter(self.readable.values())).config.get(FAMILY_KEY)
        self.reference = open_checkpoint(location, described) if location else open_model(reference)

    @property
    def readable(self) -> dict[int, Checkpoint]:
        """By their places among those given."""
        return {index: checkpoint for index, checkpoint in self._opened.items() if index not in self._errors}

    @contextmanager
    def attempt(self, index: int) -> Iterator[None]:
        """Set a checkpoint aside if the work on it fails. Once none is left, the first failure is raised."""
        try:
            yield
        except (InputError, ResourceError) as error:
            self._errors[index] = type(error)(str(error))  # without the frames, which hold its weights
            if len(self._errors) == len(self._given):
                if len(self._given) == 1:
                    raise
                log.warning("%s cannot be measured: %s", self._given[index], error)
                raise next(iter(self._errors.values())) from error
            log.warning("%s is left out: %s", self._given[index], error)

    def engines(self, index: int) -> dict[str, bool | None]:
        """Whether each engine loads it, by its configs and headers. It is asked only to compare several."""
        checkpoint = self._opened[index]
        if len(self._given) > 1:
            with suppress(InputError):
                folder = checkpoint.location.name if checkpoint.split else str(checkpoint.location.folder)
                return {name: x.loads for name, x in checkpoint_verdicts(folder, TargetConfig()).items()}
        return {}

    def failed(self, index: int) -> Candidate:
        """Its message has names in the place of paths, since reports are shared."""
        name, message = self.names[index], str(self._errors[index])
        short = {os.fspath(self._given[index]): name, self.reference.location.name: names_of([self.reference])[0]}
        for path in sorted(short, key=len, reverse=True):
            message = message.replace(path, short[path]) if os.sep in path else message
        return Candidate(name=name, error=text_without_paths(message), readable=False)
