"""How an option is declared: as one field of a config, from which its flag, recipe key and keyword follow."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from enum import StrEnum
from numbers import Integral
from types import UnionType
from typing import Annotated, Any, Self, TypeVar, get_args, get_origin

from mlaquant.utils.errors import InputError, did_you_mean

File = str | os.PathLike[str]
ConfigT = TypeVar("ConfigT", bound="Config")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
MAX_TOKENS = 2**30
_PLAIN_WORDS = {
    "a valid boolean": "true or false",
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid string": "a text",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
}


class Section(StrEnum):
    """The headings of --help, in their order."""

    MOST_USED = "Most used"
    OUTPUT = "What to write"
    CALIBRATION = "How to round"
    RESOURCES = "Disk and memory"
    PLACEMENT = "Splitting"
    CHECK = "How much to read"
    TARGET = "Where it must load"
    PROMPT = "Prompt and sampling"
    VALIDATION = "Validating"
    GATES = "Gates"
    REPORTS = "Reports"
    DECODING = "Decoding"
    TASKS = "Tasks"
    SERVER = "Comparing a server"
    PUSH = "Publishing"
    GENERAL = "General"


class Default(str):
    """A default that can be told from the same word given by the user."""


@dataclass(frozen=True)
class Option:
    """What `option` declares. Its type and default are those of the field."""

    section: Section | None
    """None for one that has no flag."""
    help: str = ""
    metavar: str | None = None
    choices: Sequence[str] = ()
    """They are matched in any letter case, with _ for -."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """As pydantic names them: ge, gt and le."""
    blank: bool = True
    """Whether a text may be empty."""
    negatable: bool = False
    """Whether `quantize` has a --no- flag, to turn off what a recipe turned on."""
    bare: str | None = None
    """What the flag stands for without a value. The key and the keyword then take True."""
    parse: Callable[[str, Any], Any] | None = None
    """Checks a value in place of the type and the limits. It gets the option's name too."""
    pairs: bool = False
    """Whether it holds a mapping, for which its flag is repeated with KEY=VALUE."""


def option(section: Section | None, help: str = "", *, default: Any = None, **settings: Any) -> Any:
    """Declare a field of a `Config`. The settings are the fields of `Option`, or limits such as `ge=1`."""
    limits: dict[str, float] = {name: settings.pop(name) for name in ("ge", "gt", "le") if name in settings}
    return _field(Option(section, help, limits=limits, **settings), default)


def reuse(config: type["Config"], name: str, *, default: Any = None, **changes: Any) -> Any:
    """Declare another config's option again, under another name or with another default."""
    original = config.options()[name]
    changes.setdefault("help", original.help if default is None else original.option.help)
    return _field(replace(original.option, **changes), default)


def _field(declared: Option, default: Any) -> Any:
    is_hashed = declared.section is not None and not declared.pairs  # those without a flag hold mappings too
    return field(default=default, hash=is_hashed, metadata={"option": declared})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_tokens(name: str, written: object) -> int:
    """A count of tokens, where `k` is 1,024. It is an option's `parse`."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+(?= *[km]))?) *([km]?)", str(written).strip().lower())
    tokens = int(float(match[1]) * 1024 ** " km".index(match[2] or " ")) if match else 0
    if not 1 <= tokens <= MAX_TOKENS:
        raise InputError(
            f"{flag_of(name)} cannot be '{written}'. Give from 1 to 2^30 tokens, such as 8192, 128k or 1M."
        )
    return tokens


def flags_of(settings: Mapping[str, Any]) -> Iterator[str]:
    """The words of a command line. Empty values are left out."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            value = [f"{name}={entry}" for name, entry in value.items()]
        for item in filter(None, value if isinstance(value, list | tuple) else [value]):
            yield from [flag_of(key)] if item is True else [flag_of(key), str(item)]


def key_of(written: object) -> str:
    """The name of an option, from a key in any letter case and with - for _."""
    return str(written).strip().lower().replace("-", "_")


class Declaration:
    """A field of a config, read as an option."""

    def __init__(self, entry: Field[Any]) -> None:
        self.name, self.default = entry.name, entry.default
        self.option: Option = entry.metadata["option"]
        members = get_args(entry.type) if isinstance(entry.type, UnionType) else (entry.type,)
        lists = [member for member in members if get_origin(member) is Sequence]
        self.is_list = bool(lists) or self.option.pairs
        self.item_type: Any = get_args(lists[0])[0] if lists else members[0]

    @property
    def help(self) -> str:
        """The declared help, with the default where that is a word or a number."""
        if isinstance(self.default, str | int | float) and not isinstance(self.default, bool):
            return f"{self.option.help} [default: {self.default}]"
        return self.option.help

    def clean(self, value: object, label: str) -> object:
        """The value as it is stored. Raises InputError, which calls the option `label`."""
        if self.option.parse:
            return self.option.parse(self.name, value)
        if self.option.bare and isinstance(value, bool):
            return value or ()
        if not self.is_list:
            return self._item(value, label)
        if not isinstance(value, Sequence | Iterator) or isinstance(value, str | bytes):
            value = [value]
        return tuple(dict.fromkeys(self._item(item, label) for item in value))

    def _item(self, value: object, label: str) -> object:
        if choices := self.option.choices:
            word = str(value).strip().lower().replace("_", "-") if isinstance(value, str | int) else "..."
            if word not in choices:
                raise InputError(f"{label} cannot be '{word}'. Choose from: {', '.join(choices)}.")
            return self.item_type(word)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, Integral) and not isinstance(value, bool):  # such as NumPy's
            value = int(value)
        if not self.option.blank and isinstance(value, str) and not value.strip():
            raise InputError(f"{label} is empty. Give a value, or leave it out.")
        import pydantic  # here, since --help has no use for it

        limits: dict[str, Any] = dict(self.option.limits)
        if self.item_type is float:
            limits["allow_inf_nan"] = False
        limited: Any = Annotated[self.item_type, pydantic.Field(**limits)]
        try:
            return pydantic.TypeAdapter(limited).validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            wanted = error.errors()[0]["msg"].removeprefix("Input should be ")
            for words, plainer in _PLAIN_WORDS.items():
                wanted = wanted.replace(words, plainer)
            raise InputError(f"{label} must be {wanted}.") from None


@dataclass(frozen=True, kw_only=True)
class Config:
    """A set of options. Making one checks and normalizes each value; None stands for the default."""

    def __post_init__(self) -> None:
        for name, declared in self.options().items():
            value = getattr(self, name)
            if declared.default is not MISSING and (value is None or isinstance(value, Default)):
                object.__setattr__(self, name, declared.default)
            elif value is not declared.default:
                object.__setattr__(self, name, declared.clean(value, self._label(name)))

    @classmethod
    def options(cls) -> dict[str, Declaration]:
        return {entry.name: Declaration(entry) for entry in fields(cls)}

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From a function's keywords. An unknown one is an InputError that suggests the nearest."""
        reject_unknown(keywords, list(cls.options()))
        return cls(**keywords)

    @classmethod
    def take(cls, keywords: Mapping[str, Any], also: Sequence[str]) -> tuple[Self, dict[str, Any]]:
        """From a function's keywords, which may be `also` these others. They are given back."""
        reject_unknown(keywords, [*also, *cls.options()])
        own = {key: value for key, value in keywords.items() if key not in also}
        return cls(**own), {key: value for key, value in keywords.items() if key in also}

    def part(self, config: type[ConfigT]) -> ConfigT:
        """The options that make up a smaller config."""
        return config(**{name: getattr(self, name) for name in config.options()})

    @staticmethod
    def _label(name: str) -> str:
        """What a message calls an option."""
        return flag_of(name)


def reject_unknown(keys: Iterable[str], known: Sequence[str]) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"Unknown key '{key}'.{did_you_mean(key, known)} The keys: {', '.join(known)}.")


def keywords_from(*configs: type[Config]) -> Callable[[FunctionT], FunctionT]:
    """Show the configs' options in place of a function's `**options`, for `help` and `inspect.signature`."""

    def decorate(function: FunctionT) -> FunctionT:
        signature = inspect.signature(function)
        own = [x for x in signature.parameters.values() if x.kind is not x.VAR_KEYWORD]
        keywords = [x for config in configs for x in inspect.signature(config).parameters.values()]
        function.__signature__ = signature.replace(parameters=own + keywords)  # type: ignore[attr-defined]
        return function

    return decorate
