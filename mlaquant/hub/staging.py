"""More changes than a commit should hold, gathered in a pull request so that a branch can take them all at once.

The Hub cannot move a branch or merge another, but it merges a pull request in one step.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from itertools import islice

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, Discussion, HfApi, errors

from mlaquant.checkpoint.files import CONFIG
from mlaquant.hub.contents import Changes, State, compare
from mlaquant.hub.failures import status_of
from mlaquant.utils.errors import InputError

MAX_OPERATIONS = 99
"""The Hub advises under 100 additions and deletions in a commit. It checks each, and gives up after 60 seconds."""
_RECENT_PULL_REQUESTS = 50
Files = Mapping[str, CommitOperationAdd]
Operation = CommitOperationAdd | CommitOperationDelete


def operations_for(files: Files, changes: Changes) -> list[Operation]:
    """Copies, since huggingface_hub takes an addition for one commit only."""
    return [
        *(copy(files[name]) for name in changes.added + changes.changed),
        *(CommitOperationDelete(name, is_folder=False) for name in changes.stale),
    ]


def title_for(message: str) -> str:
    """A pull request's title has 3 to 200 characters."""
    return " ".join(message.split())[:200].strip().ljust(3, ".")


def open_requests(api: HfApi, repo: str, author: str | None = None) -> Iterator[Discussion]:
    listed = api.get_repo_discussions(repo, author=author, discussion_type="pull_request", discussion_status="open")
    try:
        yield from islice(listed, _RECENT_PULL_REQUESTS)
    except errors.HfHubHTTPError as error:
        if status_of(error) not in (403, 404):  # where they cannot be listed, a second one does little harm
            raise


class Staging:
    """One pull request. A method that failed can be called again, and goes on from what the Hub holds.

    A later run opens its own, since the files are stored by then and commits cost little.
    """

    def __init__(
        self, api: HfApi, repo: str, branch: str | None, author: str | None, state_at: Callable[[str], State]
    ) -> None:
        self._api, self._repo, self._branch, self._author, self._state_at = api, repo, branch, author, state_at
        self._unfinished = title_for(f"Do not merge: unfinished upload to {branch or 'main'}")
        self.number = 0
        """Of the pull request, once it is open."""

    def fill(self, files: Files, base: State, message: str) -> State:
        """Make the pull request hold the files. Only its last commit has a config.json, so no other one loads."""
        if not self.number:
            self._open(files, base)
        state = self._state_at(reference := f"refs/pr/{self.number}")
        while batch := _next_batch(files, state):
            additions = [x for x in batch if isinstance(x, CommitOperationAdd)]
            self._api.preupload_lfs_files(
                self._repo, additions, revision=reference, free_memory=False, gitignore_content=""
            )
            self._api.create_commit(
                self._repo, batch, commit_message=message, revision=reference, parent_commit=state.head
            )
            before, state = state, self._state_at(reference)
            if state.files == before.files:
                raise InputError(f"The Hub left {batch[0].path_in_repo} as it was. Nothing is published.")
        return state

    def mark_finished(self, message: str) -> None:
        self._api.rename_discussion(self._repo, self.number, title_for(message))

    def close(self, number: int) -> None:
        with suppress(errors.HfHubHTTPError):  # one that stays open changes no branch
            self._api.change_discussion_status(self._repo, number, "closed")

    def _open(self, files: Files, base: State) -> None:
        for request in list(open_requests(self._api, self._repo, self._author)) if self._author else ():
            if request.title == self._unfinished:
                self.close(request.num)
        # create_pull_request would make a draft, but only against the main branch.
        made = self._api.create_commit(
            self._repo,
            _next_batch(files, base),
            commit_message=self._unfinished,
            revision=None if base.new_branch else self._branch,
            create_pr=True,
            parent_commit=base.head,
        )
        assert made.pr_num
        self.number = made.pr_num


def _next_batch(files: Files, state: State) -> list[Operation]:
    left = [x for x in operations_for(files, compare(files, state.files)) if x.path_in_repo != CONFIG]
    if not left:
        return [copy(files[CONFIG])] if CONFIG in files and CONFIG not in state.files else []
    first = [CommitOperationDelete(CONFIG, is_folder=False)] if CONFIG in state.files else []
    return [*first, *left][:MAX_OPERATIONS]
