"""The width of each matrix's integer codes. A header cannot tell it, so it comes from the config, as in the engines."""

from contextlib import suppress

from mlaquant.checkpoint.declared import qweight_layout
from mlaquant.checkpoint.matching import Built, Matcher, Refused
from mlaquant.formats.base import Format
from mlaquant.formats.integer import Integer
from mlaquant.formats.quant_config import Config, Declared, UnknownFormat, declare
from mlaquant.models import Naming, text_config
from mlaquant.utils.engine_names import VLLM
from mlaquant.utils.errors import InputError


class DeclaredWidths:
    def __init__(self, config: Config, naming: Naming) -> None:
        declared = Declared()
        with suppress(InputError, UnknownFormat):  # others report these
            declared = declare(text_config(config), {})
        self._formats: list[Format] = [*{x.format: 0 for x in declared.encodings if isinstance(x.format, Integer)}]
        if layout := qweight_layout(config):
            self._formats = [layout]
        self._matcher, self._naming = Matcher(declared, VLLM), naming

    def __call__(self, module: str) -> Format | None:
        """The format that a module has if its codes are integers, by its common name. None if none is declared."""
        if len(self._formats) > 1:
            with suppress(Refused):
                if (format := self._matcher.encoding(Built(self._naming.on_disk(module))).format) in self._formats:
                    return format
        return self._formats[0] if self._formats else None
