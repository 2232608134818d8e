"""The one kind of finding: something that stops an engine, or that its user should know."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlaquant.utils.engine_names import ENGINES


@dataclass(frozen=True, slots=True)
class Fault:
    """One case of one rule. A report folds those that differ only in `subject` and `detail`."""

    rule: str
    subject: str
    """The tensor, module, config key, file or flag at fault."""
    effect: str
    fix: str
    engines: tuple[str, ...] = ENGINES
    blocks: bool = True
    """False for advice on a checkpoint that does load."""
    detail: str = ""
    flags: str = ""
    """What that advice adds to the engine's command line."""
    variable: str = ""
    """Or to its environment, as NAME=value."""
    unknown: bool = False
    """Whether it leaves open if the engines load the checkpoint."""

    def stops(self, named: Sequence[str]) -> bool:
        """An engine that the user names must be known to load it."""
        return self.blocks or (self.unknown and bool(named))


def launch_with(rule: str, subject: str, advice: str, engine: str, flags: str = "", variable: str = "") -> Fault:
    """Advice to pass an engine some flags, or a variable. `advice` has `{}` in their place."""
    effect, fix = advice.replace("{}", flags or variable), "use the command that is printed for the engine"
    return Fault(rule, subject, effect, fix, (engine,), blocks=False, flags=flags, variable=variable)
