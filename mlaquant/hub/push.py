"""Publishing only what passed, and all of it or nothing."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.side_files.card import CARD
from mlaquant.checkpoint.side_files.local_paths import text_without_paths
from mlaquant.checkpoint.side_files.model_files import answer_files
from mlaquant.checkpoint.split_manifest import is_split
from mlaquant.config.options import File, keywords_from
from mlaquant.config.push import PushConfig
from mlaquant.config.target import TargetConfig
from mlaquant.engines.check.checker import check
from mlaquant.engines.check.side_files import manifest_faults
from mlaquant.engines.findings import CheckResult, fold
from mlaquant.eval.store.evidence import Evidence, has_record, recorded_evidence
from mlaquant.hub.contents import Changes, State, compare, files_to_send, paths_that_stay, rewritten_files
from mlaquant.hub.model_card import card_to_publish
from mlaquant.hub.repository import Commit, Repository, split_id
from mlaquant.utils.errors import CheckFailed, InputError, explained, first_of
from mlaquant.utils.progress import Progress, log
from mlaquant.utils.quoting import printable

_FINDINGS_SHOWN = 5


class AnotherModel(InputError):
    """The repository holds one, and nobody asked to replace it."""

    def __init__(self, repo: str, files: list[str], flag: str = "--overwrite") -> None:
        super().__init__(repo, files, flag)
        self.repo, self.files, self._flag = repo, files, flag

    def __str__(self) -> str:
        return (
            f"{self.repo} holds another model: {first_of(self.files)!r} would be replaced or deleted. Pass "
            f"{self._flag} to replace it, or --create-pr to propose that, or choose another name."
        )


@dataclass(frozen=True, kw_only=True)
class PushResult:
    """After a dry run, the lists say what would have been done."""

    repo: str
    url: str
    commit: str | None
    """The one that holds these files; None after a dry run, unless they are there already."""
    pull_request: str | None
    dry_run: bool
    nothing_to_do: bool
    created: bool
    uploaded: list[str]
    uploaded_bytes: int
    """Their size. Less is sent where the Hub has some of it."""
    unchanged: list[str]
    deleted: list[str]
    kept: list[str]
    """Files of the repository that are no part of a model."""
    files_left_out: dict[str, str]
    check: CheckResult
    gates: str
    """Of the last recorded ones: `passed`, `failed`, `smoke_test`, `stale` or `none`."""
    forced: list[str]
    """What would have stopped the push without `force`."""


def check_push(
    repo: str,
    *,
    private: bool = False,
    create_pr: bool = False,
    token: str | None = None,
    endpoint: str | None = None,
    retries: int = PushConfig.retries,
) -> None:
    """Raise what `push` would for the id, the token or the repository. It only reads, so call it before long work."""
    config = PushConfig(private=private, create_pr=create_pr, retries=retries)
    Repository(repo, token, endpoint, config.retries).preflight(config.private, config.create_pr)


@keywords_from(PushConfig)
def push(
    checkpoint: File,
    repo: str,
    *,
    token: str | None = None,
    endpoint: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> PushResult:
    """Publish a checkpoint as `org/name[@branch]`, all at once. The same call again resumes.

    Only the model's files go, without local paths, and those that `include` names or matches.
    Raises CheckFailed, with nothing sent, if `check` or the last recorded gates do not pass. `token` and `endpoint`
    default to huggingface_hub's. The folder is only read.
    """
    config = PushConfig.of(options)
    private, create_pr, dry_run = config.private, config.create_pr, config.dry_run
    remote, target = Repository(repo, token, endpoint, config.retries), config.part(TargetConfig)
    base_model = config.base_model and split_id(config.base_model, "--base-model")[0]
    location, message = _whole_checkpoint(checkpoint), text_without_paths(config.message)
    folder = location.folder
    with explained(f"reading {location.name}"):
        names, left_out = files_to_send(location, config.include)
        stamps = _stamps(folder, names)
        checked = check(folder, **vars(target))
        evidence = _evidence(location, checked)
        checked = _with_changed_files(checked, folder, evidence)
        rewritten = rewritten_files(folder, names)
        obstacles = list(_obstacles(checked, evidence, config.require_gates))
        obstacles += map(printable, paths_that_stay(folder, names, rewritten))
        if obstacles and not config.force:
            lines = [f"Nothing was sent: {location.name} is not fit to publish.", *obstacles]
            raise CheckFailed("\n  ".join(lines) + "\nMend that, or pass --force to publish it as it is.")
        for obstacle in obstacles:
            log.warning("Going on, for --force: %s", obstacle)
        files = {name: CommitOperationAdd(name, rewritten.get(name, folder / name)) for name in names}
        if CARD not in left_out and (card := card_to_publish(folder, evidence.files, target, base_model, names)):
            files[CARD] = CommitOperationAdd(CARD, card)

        if dry_run and not remote.has_token():
            log.warning("No token was found, so %s was not looked at. A push needs one", remote.name)
            state = State()
        else:
            state = remote.preflight(private, create_pr)
        may_replace = config.overwrite or create_pr
        changes = _allowed_changes(files, state, remote, may_replace)
        commit = remote.proposed(files, message) if create_pr and state.exists and changes.any else None
        if nothing_to_do := bool(commit) or not (changes.any or state.new_branch):
            commit = commit or Commit(state.head)
            changes = replace(changes, added=[], changed=[], stale=[], unchanged=list(files))
        created = not state.exists
        if not nothing_to_do and not dry_run:
            if created:
                remote.create(private)
                state = remote.preflight(private, create_pr) if private else remote.state()
                changes = _allowed_changes(files, state, remote, may_replace)
            remote.upload([files[x] for x in changes.added + changes.changed], state, create_pr, progress or Progress())
            if touched := [name for name, stamp in _stamps(folder, names).items() if stamp != stamps[name]]:
                raise InputError(f"{first_of(touched)} changed during the push, so nothing is published. Push again.")
            commit = remote.commit(files, changes, state, message, create_pr)

    uploaded = sorted(changes.added + changes.changed)
    return PushResult(
        repo=repo,
        url=remote.url,
        commit=commit.id if commit else None,
        pull_request=commit.pull_request if commit else None,
        dry_run=dry_run,
        nothing_to_do=nothing_to_do,
        created=created,
        uploaded=uploaded,
        uploaded_bytes=sum(files[name].upload_info.size for name in uploaded),
        unchanged=changes.unchanged,
        deleted=changes.stale,
        kept=changes.kept,
        files_left_out=left_out,
        check=checked,
        gates=evidence.status,
        forced=obstacles,
    )


def _whole_checkpoint(checkpoint: File) -> Location:
    if is_split(Path(checkpoint).expanduser()):
        raise InputError(
            f"{os.fspath(checkpoint)} is a split, or a part of one, and a repository holds one whole model. Push the "
            "checkpoint that it was made from, or run 'mlaquant merge' first."
        )
    location = locate(checkpoint)
    location.fetch()
    return location


def _stamps(folder: Path, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    stats = {name: (folder / name).stat() for name in names}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _with_changed_files(checked: CheckResult, folder: Path, evidence: Evidence) -> CheckResult:
    """An edit of the config or the tokenizer is no damage once the gates have passed with it."""
    measured = {CONFIG, *answer_files(folder)} if evidence.passed else set()
    if not (found := fold((x for x in manifest_faults(folder) if x.subject not in measured), ())):
        return checked
    return replace(checked, passed=False, errors=checked.errors + len(found), findings=checked.findings + found)


def _evidence(location: Location, checked: CheckResult) -> Evidence:
    """Only a checkpoint with a record is opened, since `check` passes some that we cannot open."""
    if not has_record(location.folder):
        return Evidence("none")
    try:
        return recorded_evidence(open_checkpoint(replace(location, repo=None)))
    except InputError:
        if checked.passed:
            raise
        manifest = Manifest.load(location.folder)
        return Evidence("stale" if manifest and manifest.gates else "none")


def _obstacles(checked: CheckResult, evidence: Evidence, require_gates: bool) -> Iterator[str]:
    errors = [finding for finding in checked.findings if finding.severity == "error"]
    errors = [finding for finding in errors if finding.rule != "file-encoding"]  # such files are sent as plain UTF-8
    lines = [f"check [{x.rule}] {x.subject}: {x.effect} ({x.fix})." for x in errors[:_FINDINGS_SHOWN]]
    if len(errors) > _FINDINGS_SHOWN:
        lines.append(f"'mlaquant check' lists all {len(errors)} errors.")
    if not evidence.passed and (require_gates or evidence.status != "none"):
        lines.append(evidence.reason)
    return map(printable, lines)


def _allowed_changes(
    files: dict[str, CommitOperationAdd], state: State, remote: Repository, may_replace: bool
) -> Changes:
    changes = compare(files, state.files)
    if changes.replaces_model and not may_replace and not state.new_branch:
        raise AnotherModel(remote.name, [name for name in changes.stale + changes.changed if name != CARD])
    return changes
