"""How long jobs say where they are. Warnings go to the `mlaquant` logger."""

import logging
import time
from datetime import timedelta

log = logging.getLogger("mlaquant")


def duration(seconds: float) -> str:
    """An estimate, in words."""
    for unit, word in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"about {round(seconds / unit)} {word}"
    return f"about {max(1, round(seconds))} s"


class Progress:
    """Logs a line for each finished step. Subclass it to draw something else."""

    def start(self, title: str, total: float) -> None:
        """Begin a stage of `total` units of work."""
        self._total, self._done, self._began = total, 0.0, time.monotonic()
        log.info("%s", title)

    def advance(self, amount: float, step: str) -> None:
        """Note that `step`, such as "layer 3", is finished."""
        self._done += amount
        share = self._done / self._total if self._done else 1.0
        left = (time.monotonic() - self._began) * (1 - share) / share
        log.info("%s done (%.0f%%, about %s left)", step, 100 * share, timedelta(seconds=round(left)))

    def finish(self) -> None:
        """Leave the terminal to other output."""
