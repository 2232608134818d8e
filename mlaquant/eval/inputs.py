"""What all the checkpoints of one run are measured against."""

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.evaluation import EvalConfig
from mlaquant.data.sequences import Sequences, load_sequences
from mlaquant.data.tokenizer import load_tokenizer
from mlaquant.eval.reference_cache import CacheFolder
from mlaquant.eval.replies import NoReplies, ReplyWriter
from mlaquant.eval.store.baseline import Baselines
from mlaquant.utils.devices import Memory, resolve_device
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.progress import Progress, log


class EvalInputs:
    """The options, the reference and the tokenized text. `launched` are torchrun's ranks, which serve as workers."""

    def __init__(
        self,
        config: EvalConfig,
        reference: Checkpoint,
        baselines: Baselines | None,
        progress: Progress,
        launched: Ranks = ALONE,
        max_memory: int | None = None,
    ) -> None:
        self.config, self.reference, self.launched = config, reference, launched
        self.cache_folder, self.device = CacheFolder.of(config.cache), resolve_device(config.device)
        trust = config.trust_remote_code
        self.built_in: Sequences | None = None
        """Measured too, if the sequences are the reference's replies."""
        self.no_replies: str | None = None
        """Why they are not, though no text was given."""
        replies = None
        if config.text is None and not config.smoke_test:
            writer = ReplyWriter(config, reference, Memory(self.device, max_memory), self.cache_folder, progress)
            replies = self._replies(writer, baselines)
        self.sequences = replies or load_sequences(
            reference, config.text, config.samples, config.seq_len, trust, column=config.column, seed=config.seed
        )
        self.tokenizer = load_tokenizer(reference, trust) if config.report else None
        """Only a report quotes the text."""

    def _replies(self, writer: ReplyWriter, baselines: Baselines | None) -> Sequences | None:
        built_in = load_sequences(self.reference, None, None, None, self.config.trust_remote_code)
        try:
            replies = writer.from_baselines(baselines) if baselines else writer.write(built_in)
        except NoReplies as reason:
            self.no_replies = str(reason)
            log.warning("%s", *self.warnings)
            return None
        self.built_in = built_in
        return replies

    @property
    def warnings(self) -> list[str]:
        advice = "Give a text to measure on"
        return (
            [f"This is only a smoke test on the built-in text: {self.no_replies}. {advice}"] if self.no_replies else []
        )
