"""A file for each engine, which holds its `ENGINE`. A dot in its name is an underscore in the file's."""

from importlib import import_module

from mlaquant.engines.engine import Engine
from mlaquant.utils.engine_names import ENGINES

BY_NAME: dict[str, Engine] = {name: import_module(f"{__name__}.{name.replace('.', '_')}").ENGINE for name in ENGINES}
