"""Imports the `speculators` package from the folder that SPECULATORS names.

It pins an older transformers and brings a server's client, so it is installed apart, and runs on our libraries:

    pip install --no-deps --target FOLDER speculators==0.9.0
"""

import os
import sys
from types import ModuleType
from unittest.mock import MagicMock

_FOR_ITS_TRAINER = "speculators.train.data"
"""The models import one type from this module, which needs that client."""


def import_speculators() -> ModuleType:
    if "SPECULATORS" not in os.environ:
        sys.exit(__doc__)
    sys.path.append(os.environ["SPECULATORS"])
    sys.modules[_FOR_ITS_TRAINER] = MagicMock()
    import speculators
    from loguru import logger
    from transformers.utils.logging import disable_progress_bar

    logger.disable("speculators")
    disable_progress_bar()
    return speculators
