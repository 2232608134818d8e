"""A model repository on the Hub: who may write it, what it holds, and the one step that changes it.

`upload_folder` makes several commits when it uses Xet. `preupload_lfs_files` stores files, through Xet or LFS, without
showing them, and `create_commit`, or the merge of a pull request, then publishes them all at once.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, HfApi, RepoFile, errors, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from mlaquant.config.push import PushConfig
from mlaquant.hub.contents import THREADS, Changes, State, compare
from mlaquant.hub.failures import LONGEST_WAIT, changed_meanwhile, refused_token, retrying, status_of
from mlaquant.hub.staging import MAX_OPERATIONS, Files, Staging, open_requests, operations_for, title_for
from mlaquant.utils.errors import InputError, ResourceError, first_of
from mlaquant.utils.progress import Progress, log
from mlaquant.version import VERSION

Result = TypeVar("Result")


@dataclass(frozen=True)
class Commit:
    id: str | None
    pull_request: str | None = None


def split_id(repo: str, what: str = "REPO") -> tuple[str, str | None]:
    name, at, branch = repo.partition("@")
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise InputError(
            f"{what} {repo!r} is not a Hub id of the form org/name. Each part is up to 96 letters, digits and '_', "
            "with single '-' or '.' inside."
        ) from error
    if "/" not in name or (at and (branch.split() != [branch] or not branch.isprintable())):
        raise InputError(f"{what} {repo!r} is not a Hub id of the form org/name[@branch].")
    return name, branch or None


class Repository:
    def __init__(
        self, repo: str, token: str | None = None, endpoint: str | None = None, retries: int = PushConfig.retries
    ) -> None:
        (self.name, self.branch), self._retries = split_id(repo), retries
        self._token = (token or "").strip() or None
        # With True it looks the token up for each request, and so renews one that expires.
        self._api = HfApi(endpoint and endpoint.rstrip("/"), self._token or True, "mlaquant", VERSION)
        self._user: str | None = None

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def has_token(self) -> bool:
        try:
            token = self._token or get_token()
        except errors.OIDCError as error:
            raise InputError(f"No token could be had for {self.name}: {error}") from None
        if token and not (token.isascii() and token.isprintable() and " " not in token):
            raise InputError("The token holds a space, or a character that no token has. Copy it again.")
        return bool(token)

    def preflight(self, private: bool, create_pr: bool) -> State:
        """Refuse what would fail later, by reading alone."""
        if not self.has_token():
            raise InputError(
                f"No token was found for pushing to {self.name}. Set HF_TOKEN to one that may write, "
                "or run 'hf auth login'."
            )
        self._call("checking the token", partial(self._check_token, create_pr))
        state = self.state()
        if state.exists and not create_pr:
            self._call("checking the token", self._check_access)
        if private and state.private is False:
            raise InputError(
                f"{self.name} exists and is public, so --private would not hide these files. Make it private in its "
                "settings, or choose another name."
            )
        if create_pr and state.new_branch:
            raise InputError(f"{self.name} has no branch {self.branch!r} to open a pull request against.")
        return state

    def state(self) -> State:
        return self._call(f"reading {self.name}", self._state)

    def create(self, private: bool) -> None:
        """Without `private`, an organization's own default holds."""
        create = partial(self._api.create_repo, self.name, private=private or None, exist_ok=True)
        self._call(f"creating {self.name}", create)

    def upload(self, files: Sequence[CommitOperationAdd], state: State, create_pr: bool, progress: Progress) -> None:
        """Store the large files. The Hub skips those that it has, which is how a push resumes."""
        progress.start(f"Uploading to {self.name}", sum(file.upload_info.size for file in files))
        for start in range(0, len(files), THREADS):
            batch = files[start : start + THREADS]
            send = partial(
                self._api.preupload_lfs_files,
                self.name,
                batch,
                revision=None if state.new_branch else self.branch,
                create_pr=create_pr,
                num_threads=THREADS,
                free_memory=False,
                gitignore_content="",  # the repository's own could drop a shard from the commit, silently
            )
            names = first_of(file.path_in_repo for file in batch)
            self._call(f"uploading {names}", send)
            progress.advance(sum(file.upload_info.size for file in batch), names)

    def commit(self, files: Files, changes: Changes, state: State, message: str, create_pr: bool) -> Commit:
        """Change the branch in one step. It fails if that has moved since `state`, on which the deletions rest."""
        staging, tried = Staging(self._api, self.name, self.branch, self._user, self._state_at), False

        def attempt() -> Commit:
            nonlocal tried
            if tried and (landed := self._proposed(files, message) if create_pr else self._landed(files)):
                return landed  # only the answer was lost
            tried, operations = True, operations_for(files, changes)
            if len(operations) > MAX_OPERATIONS:
                try:
                    return self._commit_in_parts(staging, files, state, message, create_pr)
                except errors.HfHubHTTPError as error:
                    if create_pr or status_of(error) != 403:
                        raise
                    log.warning("%s or the token allows no pull request, so all files go in one commit", self.name)
                    if staging.number:
                        staging.close(staging.number)
            if state.new_branch:
                self._create_branch(state)
            if not operations:
                return Commit(state.head)
            made = self._api.create_commit(
                self.name,
                operations,
                commit_message=message,
                revision=self.branch,
                create_pr=create_pr,
                parent_commit=state.head,
            )
            return Commit(made.oid, made.pr_url)

        return self._call("committing", attempt)

    def _commit_in_parts(self, staging: Staging, files: Files, state: State, message: str, create_pr: bool) -> Commit:
        staged = staging.fill(files, state, message)
        if create_pr:
            staging.mark_finished(message)
            return Commit(staged.head, f"{self.url}/discussions/{staging.number}")
        if state.new_branch:
            staging.close(staging.number)
            self._create_branch(staged)
        elif self._state().head == state.head:  # a merge takes no parent, and would mix in what came meanwhile
            staging.mark_finished(message)
            self._api.merge_pull_request(self.name, staging.number)
        else:
            staging.close(staging.number)
            raise changed_meanwhile(self.name)
        if not (landed := self._landed(files)):
            raise ResourceError(f"Someone changed {self.name} as it took these files. Push again, with --overwrite.")
        return landed

    def _create_branch(self, start: State) -> None:
        assert self.branch
        self._api.create_branch(self.name, branch=self.branch, revision=start.head, exist_ok=True)

    def proposed(self, files: Files, message: str) -> Commit | None:
        """An open pull request of that title that holds these very files."""
        return self._call("reading the pull requests", partial(self._proposed, files, message))

    def _call(self, doing: str, call: Callable[[], Result]) -> Result:
        return retrying(self.name, doing, call, self._retries)

    def _check_token(self, create_pr: bool) -> None:
        try:
            account = self._api.whoami()
        except errors.HfHubHTTPError as error:
            if status_of(error) == 401:
                where = "given" if self._token else "in HF_TOKEN" if os.environ.get("HF_TOKEN") else "that is stored"
                raise refused_token(self.name, f"HTTP 401, for the token {where}") from None
            return  # this request has a strict rate limit of its own, and the others show a refusal too
        self._user = account.get("name")
        if not create_pr and account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise refused_token(self.name, "it may only read")

    def _check_access(self) -> None:
        try:
            self._api.auth_check(self.name, write=True)
        except errors.HfHubHTTPError as error:
            if status_of(error) != 404:  # the repository exists, so it is the question that this Hub does not know
                raise

    def _state(self) -> State:
        try:
            return self._state_at(self.branch)
        except errors.RevisionNotFoundError:
            return self._state_at(None, new_branch=True) if self.branch else State(exists=True)
        except errors.RepositoryNotFoundError as error:
            if isinstance(error, errors.GatedRepoError):
                raise
            return State()

    def _state_at(self, revision: str | None, new_branch: bool = False) -> State:
        info = self._api.model_info(self.name, revision=revision, timeout=LONGEST_WAIT)
        tree = self._api.list_repo_tree(self.name, revision=info.sha, recursive=True) if info.sha else ()
        return State(True, info.private, info.sha, {x.path: x for x in tree if isinstance(x, RepoFile)}, new_branch)

    def _landed(self, files: Files) -> Commit | None:
        state = self._state()
        return None if state.new_branch or compare(files, state.files).any else Commit(state.head)

    def _proposed(self, files: Files, message: str) -> Commit | None:
        for request in open_requests(self._api, self.name):
            if request.title in (message, title_for(message)):
                state = self._state_at(request.git_reference)
                if not compare(files, state.files).any:
                    return Commit(state.head, request.url)
        return None
