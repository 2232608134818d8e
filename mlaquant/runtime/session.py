"""Opening a session from a checkpoint and the user's options, with its draft and its workers."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.split_reader import open_rank
from mlaquant.config.generation import RuntimeConfig
from mlaquant.runtime import worker
from mlaquant.runtime.batching import Session as Session
from mlaquant.runtime.drafts.registry import open_draft
from mlaquant.runtime.model_config import Limits, ModelConfig, runs_natively
from mlaquant.runtime.native_runner import NativeRunner
from mlaquant.utils.devices import release_host_memory
from mlaquant.utils.distributed import ALONE, Ranks, started
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress


def check_options(checkpoint: Checkpoint, options: RuntimeConfig, launched: Ranks = ALONE) -> None:
    """Refuse what would fail, before any weight is read. `launched` are torchrun's ranks."""
    Limits.of(checkpoint)
    name, title = checkpoint.location.name, checkpoint.architecture.family.title
    if runs_natively(checkpoint.config, checkpoint.architecture):
        ModelConfig.of(checkpoint)
    elif options.draft or options.context_parallel > 1:
        flag, cannot = ("--draft", "take back a token") if options.draft else ("--context-parallel", "be sharded")
        raise InputError(f"{name}: {title} attends in transformers' layers, whose cache cannot {cannot}. Drop {flag}.")
    if options.context_parallel not in (1, size := _size(checkpoint, options)):
        raise InputError(f"{name} is split for {size} ranks, so --context-parallel must be {size}, or be left out.")
    if launched.size > 1 and size not in (1, launched.size):
        raise InputError(
            f"torchrun started {launched.size} ranks, but {name} would run on {size}. "
            "Their number must be --context-parallel, or the ranks of a split."
        )
    open_draft(checkpoint, options)


@contextmanager
def open_session(
    checkpoint: Checkpoint,
    device: torch.device,
    options: RuntimeConfig,
    progress: Progress | None = None,
    *,
    as_reference: bool = False,
    launched: Ranks = ALONE,
) -> Iterator[Session]:
    """Load a model, and free it on leaving. With `as_reference`, an FP8 release stands for its decoded weights.

    A model that needs several ranks runs on those of `launched`, or else starts its own workers.
    """
    check_options(checkpoint, options, launched)
    with ExitStack() as stack:
        stack.callback(free_memory)
        ranks, size = ALONE, _size(checkpoint, options)
        if size > 1 and launched.size > 1:
            ranks = launched
        elif size > 1:
            ranks = stack.enter_context(started(size, device, worker.__name__))
            ranks = stack.enter_context(worker.leading(ranks))
        session = load_session(checkpoint, device, options, ranks, progress, as_reference=as_reference)
        stack.callback(session.close)
        yield session
        ranks.broadcast(("close",))


def load_session(
    checkpoint: Checkpoint,
    device: torch.device,
    options: RuntimeConfig,
    ranks: Ranks,
    progress: Progress | None = None,
    *,
    as_reference: bool = False,
) -> Session:
    """Load a model, as rank 0 of ranks that are running already."""
    settings = options.gpu_experts, not checkpoint.split or options.context_parallel > 1, as_reference
    ranks.broadcast(("open", checkpoint.location, bool(checkpoint.split), *settings))
    if progress:
        progress.start(f"Loading {checkpoint.location.name}", checkpoint.architecture.layers)
    with worker.loading_together(ranks):
        own = open_rank(checkpoint.location.folder.parent, 0) if checkpoint.split else checkpoint
        runner = worker.load_runner(own, device, ranks, *settings, progress)
    if not (draft := open_draft(checkpoint, options)):
        return Session(runner, options.batch_size)
    assert isinstance(runner, NativeRunner)
    return Session(runner, options.batch_size, draft.load(runner), draft.tokens)  # on rank 0 alone, with a whole cache


def _size(checkpoint: Checkpoint, options: RuntimeConfig) -> int:
    return checkpoint.split.ranks if checkpoint.split else options.context_parallel


def free_memory() -> None:
    gc.collect()
    release_host_memory()
    torch.cuda.empty_cache()
