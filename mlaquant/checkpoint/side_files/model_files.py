"""Which files of a folder a model needs. Only these are copied to an output or published, and what is asked by name.

A name is matched whole, since private files look much like a model's: `train_config.json`, `data.json`, `train.py`.
"""

import ast
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from mlaquant.checkpoint import files
from mlaquant.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG, PARAMS, leaves_folder, read_json
from mlaquant.checkpoint.location import is_foreign
from mlaquant.checkpoint.side_files.card import CARD, shown_files
from mlaquant.utils.errors import InputError

STRAY_LINK = "a link to a file that is no part of a model"
_NAMING_CODE = (
    CONFIG,
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
READ_BY_TRANSFORMERS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_READ_BY_ENGINES = (
    *_NAMING_CODE,
    *READ_BY_TRANSFORMERS,
    INDEX,
    MODELOPT_CONFIG,
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
    "audio_tokenizer_config.json",
    "tokenizer.[0-9]*.json",
    "vocab.txt",
    "tekken.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "tokenizer.model.v[0-9][0-9]",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece*.model",
    "*.tiktoken",
    "*chat_template*.jinja",
    "additional_chat_templates/*.jinja",
    "custom_generate/generate.py",
    "custom_generate/requirements.txt",
    "encoding/encoding_*.py",  # DeepSeek's chat templates
    "*_tool_parser.py",
    "*_reasoning_parser.py",
)
_CODE = ("modeling", "configuration", "tokenization", "processing", "image_processing", "video_processing")
"""How transformers begins the names of a model's modules."""
_OURS = (files.MANIFEST, files.EXPERT_LOAD, files.SPLIT_MANIFEST, files.SGLANG_MAP, files.KTRANSFORMERS_LOAD)
_REWRITTEN = (CONFIG, INDEX, MODELOPT_CONFIG, *_OURS)
_LEGAL = re.compile(
    r"(?!.*(?<![a-z])(key|server|token)s?(?![a-z]))"
    r"([^/.]*[-_ ])?(licen[cs]es?|notices?|copying|copyright|patents|eula|use[-_ ]policy|terms[-_ ]of[-_ ]use)"
    r"([-_ ][^/.]*|/[^/.]+)?(\.\d+)*(\.(md|txt|rst|pdf|mit|apache2?|bsd|lesser|model|code))?|citation\.(cff|bib)",
    re.IGNORECASE,
)
_STORES = ("/.git/annex/objects/", "/.dvc/cache/")
_LISTED_PER_FOLDER = 20


def is_read_by_engines(name: str) -> bool:
    """By its name alone, so it need not exist. Modules that the model's code imports are not known this way."""
    patterns = (*_READ_BY_ENGINES, *(f"{kind}_*.py" for kind in _CODE))
    return any(name.count("/") == x.count("/") and fnmatchcase(name, x) for x in patterns)


def answer_files(folder: Path) -> list[str]:
    """The files, besides the weights, that can change the model's answers."""
    names = _matching(folder, _READ_BY_ENGINES)
    modules = {f"{x}.py" for name in _NAMING_CODE for x in _modules_named(_settings(folder / name))}
    for kind in _CODE:
        if not any(Path(name).name.startswith(kind) for name in modules):
            modules |= _matching(folder, (f"{kind}.py", f"{kind}_*.py"))
    waiting = modules | {name for name in names if name.endswith(".py")}
    seen: set[str] = set()
    while waiting:
        seen.add(name := waiting.pop())
        if _is_file(folder, name):
            names.add(name)
            waiting |= set(_used_by(folder, name) if name.endswith(".py") else ()) - seen
    return sorted(names)


def model_files(folder: Path, shards: Collection[str], include: Sequence[str] = ()) -> tuple[list[str], dict[str, str]]:
    """The model's files with those that `include` names, and the others, each with the reason."""
    answers = answer_files(folder)
    legal = filter(_LEGAL.fullmatch, _matching(folder, ("*", "LICENSES/*", "licenses/*")))
    wanted = {*answers, *legal, *_matching(folder, (CARD, *_OURS))}
    if _settings(folder / CONFIG).get("model_type") == "mistral_large4":  # elsewhere it may be a trainer's
        wanted |= _matching(folder, (PARAMS,))
    if CARD in wanted and not _is_stray(folder, CARD, False):
        wanted.update(name for name in shown_files(folder) if _is_file(folder, name))
    wanted -= {CONFIG, INDEX}  # these two and the shards have been read as what they are, wherever they lie
    kept = {*shards, *_matching(folder, (CONFIG, INDEX)), *_included(folder, include)}
    stray = {name for name in wanted - kept if _is_stray(folder, name, name in answers)}
    if needed := sorted(stray & {"tokenizer.json", "tokenizer_config.json", MODELOPT_CONFIG}):
        raise InputError(
            f"{folder / needed[0]} is a link to a file of another name, {(folder / needed[0]).resolve()}. "
            "If that is the model's, put a copy in the link's place."
        )
    kept |= {name for name in wanted - stray if not files.holds_figures(folder / name)}
    parents = {parent.as_posix() for name in kept for parent in Path(name).parents}
    left_out = dict(_others(folder, folder, kept, parents)) | dict.fromkeys(stray, STRAY_LINK)
    return sorted(kept), dict(sorted(left_out.items()))


def side_files(folder: Path, shards: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The files that a job copies to its output, and those worth a mention that it does not."""
    kept, left_out = model_files(folder, shards)
    copied = [name for name in kept if name not in _REWRITTEN and name not in shards]
    return copied, {name: reason for name, reason in left_out.items() if not _is_hidden(Path(name).name)}


def _matching(folder: Path, patterns: Sequence[str]) -> set[str]:
    """In the letter case given, whatever the file system ignores."""
    parents = {folder / Path(pattern).parent for pattern in patterns}
    names = [x.relative_to(folder).as_posix() for parent in parents if parent.is_dir() for x in parent.iterdir()]
    matches = (x for x in names for y in patterns if x.count("/") == y.count("/") and fnmatchcase(x, y))
    return {name for name in matches if _is_file(folder, name)}


def _is_file(folder: Path, name: str) -> bool:
    with suppress(OSError):  # a name out of a file may be too long for one
        return not leaves_folder(name) and not any(map(_is_hidden, Path(name).parts)) and (folder / name).is_file()
    return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "lost+found") or files.is_working_file(name)


def _settings(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing or damaged, which is for those who load it to report."""
    with suppress(OSError, InputError):
        return read_json(path) if path.is_file() else {}
    return {}


def _modules_named(settings: dict[str, Any]) -> Iterator[str]:
    """By an `auto_map` or a custom pipeline. One written `org/name--module.Class` lies in another repository."""
    for key, value in settings.items():
        if key in ("auto_map", "impl"):
            for entry in value.values() if isinstance(value, dict) else [value]:
                for name in entry if isinstance(entry, list) else [entry]:
                    if isinstance(name, str):
                        yield name.rpartition("--")[2].rpartition(".")[0].replace(".", "/")
        elif isinstance(value, dict):
            yield from _modules_named(value)


def _used_by(folder: Path, name: str) -> Iterator[str]:
    """The names under which a module's imports and vocabulary files could lie. It is parsed, and never run."""
    files.require_small(folder / name)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse((folder / name).read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    package = Path(name).parent.parts
    for node in ast.walk(tree):
        modules = []
        if isinstance(node, ast.Import):
            modules = [(*package, *alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - max(node.level - 1, 0)]
            modules = [(*start, *(node.module.split(".") if node.module else ()), alias.name) for alias in node.names]
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).lower() == "vocab_files_names":
            yield from (x.value for x in ast.walk(node) if isinstance(x, ast.Constant) and isinstance(x.value, str))
        for parts in modules:
            for count in range(1, len(parts) + 1):
                yield "/".join(parts[:count]) + ".py"
                yield "/".join(parts[:count]) + "/__init__.py"


def _is_stray(folder: Path, name: str, read_by_engines: bool) -> bool:
    """Whether a name leads, through links, to something else than a model's file of that kind.

    The Hub's cache, git-annex and DVC store files under hashes, and people link to the files of a base model.
    """
    root, path = folder.resolve(), folder / name
    while (path := path.parent.resolve() / path.name).is_symlink():
        target = path.parent / path.readlink()
        if target.parent.name == "blobs" and "snapshots" in path.parts and path.as_posix().endswith(f"/{name}"):
            return False
        path = target
    if any(store in path.as_posix() for store in _STORES):
        return False
    if read_by_engines:
        return path.name != Path(name).name and not (name.endswith(".jinja") and path.suffix == ".jinja")
    if path.is_relative_to(root):
        return path.name != Path(name).name and not (_LEGAL.fullmatch(name) and _LEGAL.fullmatch(path.name))
    return not (path.as_posix().endswith(f"/{name}") and Path(path.as_posix().removesuffix(name), CONFIG).is_file())


def _included(folder: Path, include: Sequence[str]) -> Iterator[str]:
    """A folder or a glob stands for its regular files. A link, a report or a hidden file goes only by its own name."""
    for pattern in include:
        if leaves_folder(pattern) or not pattern:
            raise InputError(f"--include {pattern!r} is not a name inside {folder}. Give it relative to that folder.")
        if (folder / pattern).is_file():
            yield Path(pattern).as_posix()
            continue
        try:
            matches = [folder / pattern] if (folder / pattern).is_dir() else list(folder.glob(pattern))
        except ValueError as error:
            raise InputError(f"--include {pattern!r} is not a valid glob: {error}.") from error
        names = {x.relative_to(folder).as_posix() for match in matches for x in (match, *match.rglob("*"))}
        regular = (x for x in names if _is_file(folder, x) and not _is_stray(folder, x, False))
        if not (found := [x for x in regular if not files.holds_figures(folder / x)]):
            raise InputError(f"--include {pattern!r} matches no file in {folder}.")
        yield from found


def _others(root: Path, folder: Path, kept: set[str], parents: set[str]) -> Iterator[tuple[str, str]]:
    """A large folder that holds nothing of the model is named once."""
    for path in folder.iterdir():
        if (name := path.relative_to(root).as_posix()) in kept:
            continue
        if name in parents:
            yield from _others(root, path, kept, parents)
        elif _is_hidden(path.name) or path.is_symlink() or not path.is_dir() or not _has_few_files(path):
            yield name, _reason(path)
        else:
            yield from _others(root, path, kept, parents)


def _has_few_files(folder: Path) -> bool:
    return 0 < len(list(islice(folder.rglob("*"), _LISTED_PER_FOLDER + 1))) <= _LISTED_PER_FOLDER


def _reason(path: Path) -> str:
    if files.is_working_file(path.name):
        return "a working file of mlaquant's"
    if _is_hidden(path.name):
        return "hidden, or a tool's"
    if path.name.endswith((".safetensors", ".safetensors.index.json")):
        return "weights that the index does not list"
    if is_foreign(path.name):
        return "weights in another format"
    with suppress(OSError):
        if path.is_file() and files.holds_figures(path):
            return "a report, or saved logits"
    return "no part of the model"
