"""What an engine states about itself. Each has a file in named/, and its name in `utils.engine_names.ENGINES`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.launch import Launch
from mlaquant.utils.faults import Fault


@dataclass(frozen=True)
class Engine:
    title: str
    faults: Callable[[Deployment], Iterator[Fault]]
    """Why it would not load a checkpoint, and the flags that it needs. Their `engines` are filled in."""
    command: Callable[[Launch], str | None]
    """For a POSIX shell. None if no command is known for such a checkpoint."""
    remark: str = ""
    """What the model card says below the command, in Markdown."""
