"""`--calibration self`: the way in which a job's model writes its text, and the file that keeps it."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from mlaquant.calibrate.activation_buffer import WorkFolder
from mlaquant.calibrate.budget import Sizes, make_budget
from mlaquant.calibrate.expert_parallel import ExpertParallelGroup
from mlaquant.calibrate.resampling import Resampling
from mlaquant.calibrate.tokens import Tokens
from mlaquant.checkpoint.files import write_whole
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.data import SAMPLED, STREAMED
from mlaquant.layerwise.model import StreamedModel
from mlaquant.quantization.scratch import expect
from mlaquant.runtime.session import free_memory
from mlaquant.synthetic.decoding import write_calibration
from mlaquant.synthetic.openings import Openings
from mlaquant.synthetic.seed_text import SeedText
from mlaquant.synthetic.sizes import batch_rows, copy_bytes
from mlaquant.utils.devices import Memory
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import InputError, MlaquantError, explained
from mlaquant.utils.progress import Progress, log


class Written(NamedTuple):
    ids: Tensor
    way: str


@dataclass(frozen=True)
class OwnText:
    """Gives the text of one job. All ranks make each call, and get the same."""

    source: Checkpoint
    samples: int
    seq_len: int
    seed: int
    trust_remote_code: bool
    memory: Memory
    work: Path
    job: str
    """A hash of all that the text depends on."""
    ranks: Ranks
    progress: Progress

    def stored(self) -> Written | None:
        """What an earlier run left whole, on any rank's machine. The file's name ends in its way and its checksum."""
        found = None
        with explained(f"reading {self.work}"):
            for path in self.work.glob(f"text-{self.job}.*.*"):
                _, way, checksum, *_ = path.name.split(".")
                if xxhash.xxh3_64_hexdigest(data := path.read_bytes()) == checksum:
                    found = Written(torch.from_numpy(np.frombuffer(data, "<i4").astype(np.int64)), way)
        found = next(filter(None, self.ranks.all_gather(found)), None)
        return found and Written(found.ids.view(self.samples, self.seq_len), found.way)

    def write(self, way: str | None, forced: bool, sizes: Sizes) -> Written:
        """Write the text and store it. Unless it is `forced`, sampling gives way to the streamed pass if it fails."""
        with self.memory.enforced():
            sampled = None if way == STREAMED else self._sampled()
            if isinstance(sampled, MlaquantError):
                if forced:
                    raise type(sampled)(f"{sampled} --self-text streamed needs only one layer's memory.")
                log.info("The model's own text is made in one streamed pass. %s", sampled)
                free_memory()
            text = (
                Written(sampled, SAMPLED) if isinstance(sampled, Tensor) else Written(self._streamed(sizes), STREAMED)
            )
        free_memory()
        if self.ranks.rank == 0:
            data = text.ids.numpy().astype("<i4").tobytes()
            with explained(f"storing the model's own text in {self.work}"):
                for other in self.work.glob("text-*"):
                    other.unlink()
                write_whole(self.work / f"text-{self.job}.{text.way}.{xxhash.xxh3_64_hexdigest(data)}", data)
        return text

    def _sampled(self) -> Tensor | MlaquantError:
        """The text, or why some rank could not sample its share."""
        architecture, device, copy = self.source.architecture, self.memory.device, copy_bytes(self.source)
        room = self.memory.room(0, "to write the model's own text")
        batch = min(
            self.ranks.all_gather(batch_rows(architecture, copy, self.samples, self.seq_len, device.type, room))
        )
        if not batch:
            return InputError(
                f"A 4-bit copy of the model takes {copy / 2**30:.2f} GiB, and with its KV cache it does not fit the "
                f"{room / 2**30:.2f} GiB that this job may use on {device}."
            )
        expect(self.source, [None, *range(architecture.layers)], ALONE)
        own: list[Tensor] | MlaquantError
        try:
            with explained("sampling the model's own text"):
                shape = self.samples, self.seq_len
                own = write_calibration(self.source, self._openings(), *shape, batch, device, self.progress, self.ranks)
        except MlaquantError as error:
            own = type(error)(str(error))  # without the frames, which hold the copy
        parts = []
        for part in self.ranks.all_gather(own):
            if isinstance(part, MlaquantError):
                return part
            parts += part
        return torch.cat(parts).view(self.samples, -1)[:, : self.seq_len].contiguous()

    def _streamed(self, sizes: Sizes) -> Tensor:
        architecture, device, openings = self.source.architecture, self.memory.device, self._openings()
        seed = SeedText(openings, max(self.samples, self.ranks.size), self.seq_len)
        tokens = Tokens(seed.text.ids, openings.vocabulary, self.seed, first_token_samples=False)
        model = StreamedModel(self.source, device, calibrating=True, length=self.seq_len)
        ep = ExpertParallelGroup(self.ranks, tokens, architecture.hidden)
        budget = make_budget(sizes, len(tokens), self.seq_len, False, self.memory, self.ranks.size)
        name = (
            f"{self.job}-{xxhash.xxh3_64_hexdigest(tokens.ids.numpy().tobytes())}-{self.ranks.size}/{self.ranks.rank}"
        )
        work = WorkFolder(self.work, name, (len(ep.tokens), model.row_layout.width), budget.on_device, device)
        with explained(f"making {self.work}; --work-dir chooses another place"):
            work.open()
        with closing(work):
            resampling = Resampling(model, ep, work, budget, False, self.seed)
            layers, _ = resampling.passes([], to_end=True)
            expect(self.source, [*[None] * (layers.start == 0), *layers, None], self.ranks)
            self.progress.start(f"The model writes {len(tokens):,} tokens of calibration text, streamed", len(layers))
            resampling.on_forward = lambda layer: self.progress.advance(1, f"layer {layer} of the streamed pass")
            drawn = resampling.next_tokens(seed.uniform.flatten(), openings.vocabulary)
        return seed.replaced(drawn)[: self.samples]

    def _openings(self) -> Openings:
        return Openings(self.source, self.trust_remote_code, self.seed)
