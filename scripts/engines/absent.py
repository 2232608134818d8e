"""Stand-ins for the packages that an engine imports and its loaders do not use: kernels, servers and codecs."""

import linecache
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Hollow(type):
    """A class, so that it can be subclassed and used in annotations, with any attribute."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _hollow(name)

    def __getitem__(cls, _: object) -> type:
        return cls


def _hollow(name: str) -> type:
    methods = {"__init__": lambda *_, **__: None, "__call__": lambda self, first=None, *_, **__: first}
    methods["__init_subclass__"] = lambda *_, **__: None
    methods["__get_pydantic_core_schema__"] = classmethod(lambda *_: {"type": "any"})
    return _Hollow(name, (), methods)


class _Package(ModuleType):
    __version__ = "0"

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _hollow(name))
        return getattr(self, name)


class StandIns:
    """The importer of last resort. An optional import still fails, so that the engine takes its fallback."""

    def __init__(self, engine: str, *also: str) -> None:
        self.engine, self.names = engine, set(also)
        sys.meta_path.append(self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name == package and self._required():
            self.names.add(name)
        return ModuleSpec(name, self, is_package=True) if package in self.names else None

    def _required(self) -> bool:
        frame = sys._getframe(2)
        while frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        unindented = linecache.getline(frame.f_code.co_filename, frame.f_lineno).startswith(("import ", "from "))
        return unindented and frame.f_globals["__name__"].partition(".")[0] == self.engine

    def refuse_calls(self, package: str) -> None:
        """A kernel that did nothing would give wrong answers."""

        def refuse(hollow: object, *_: object, **__: object) -> None:
            raise NotImplementedError(f"{package}'s {type(hollow).__name__} is a stand-in")

        for module in (module for name, module in sys.modules.items() if name.partition(".")[0] == package):
            for value in vars(module).values():
                if isinstance(value, _Hollow):
                    value.__init__ = refuse

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Package(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
