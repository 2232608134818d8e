"""Trying a call to the Hub again, and saying why it failed for good.

huggingface_hub repeats only some of its requests, and none that lists, creates or commits.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import errors, get_session
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from mlaquant.utils.errors import InputError, MlaquantError, ResourceError
from mlaquant.utils.quoting import printable
from mlaquant.utils.retry import TransientError, retry

LONGEST_WAIT = 600
"""Seconds. A Hub that asks for more ends the run, and one that is silent for so long has failed."""
_MAX_RETRIES = 10_000  # ten weeks of waiting
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_RESUME = "Run the same command again; files that arrived are not sent twice."
_SECRETS = re.compile(r"(?<=\S)\?\S+|hf_\w{8,}")

Result = TypeVar("Result")


def retrying(repo: str, doing: str, call: Callable[[], Result], retries: int) -> Result:
    """Make a call to the Hub, with exponential backoff. `doing` is for messages, such as "committing"."""

    def attempt() -> Result:
        try:
            with _guarded():
                return call()
        except MlaquantError:
            raise
        except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
            # Not chained: the texts of these errors hold signed addresses, which are as good as a token.
            raise _failure(error, doing, _transient_reason(error, repo, doing)) from None

    return retry(attempt, [min(2**number, LONGEST_WAIT) for number in range(min(retries, _MAX_RETRIES))])


def status_of(error: BaseException) -> int | None:
    return int(answer.response.status_code) if (answer := _answer(error)) else None


def refused_token(repo: str, why: str) -> InputError:
    return InputError(
        f"The Hub refused the token for {repo} ({why}). It must be valid and may write there. Set HF_TOKEN to such a "
        "token, or unset it and run 'hf auth login'."
    )


def changed_meanwhile(repo: str) -> ResourceError:
    return ResourceError(f"{repo} was changed meanwhile, so nothing is published. {_RESUME}")


def _transient_reason(error: Exception, repo: str, doing: str) -> str:
    """Name a failure that may pass, and raise any other."""
    answer = _answer(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        raise InputError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.") from None
    if answer is not None:
        status = answer.response.status_code
        said = f": {_harmless(answer.server_message)}" if answer.server_message else ""
        to_storage = "authorization" not in answer.response.request.headers  # its signed addresses expire
        if status in _TRANSIENT or (to_storage and status in (401, 403)):
            return f"HTTP {status}"
        if status in (402, 413, 507) or (status == 403 and re.search("storage|quota", said, re.IGNORECASE)):
            raise ResourceError(f"The Hub has no room for {repo} (HTTP {status}{said}). {_RESUME}") from None
        if status in (401, 403):
            raise refused_token(repo, f"HTTP {status}{said}") from None
        if status in (409, 412):
            raise changed_meanwhile(repo) from None
        mend = "Correct the metadata in README.md." if "README.md" in str(error) + said else "Nothing is published."
        raise InputError(f"The Hub refused {repo} while {doing} (HTTP {status}{said}). {mend}") from None
    *_, cause = _causes(error)
    if isinstance(cause, OSError) and cause.filename:
        raise cause  # of a file here
    if type(cause).__name__ == "XetAuthenticationError":
        raise refused_token(repo, "by Xet storage") from None
    if type(error) is ValueError:  # such as the LFS server's verdict on a file
        raise InputError(f"The Hub refused {repo} while {doing}: {_harmless(str(error))}") from None
    if isinstance(error, json.JSONDecodeError):
        return "the answer was not JSON"
    if isinstance(error, OSError | RuntimeError) or type(error).__module__.startswith("httpx"):
        return f"the connection failed: {type(cause).__name__}"
    raise error


def _failure(error: Exception, doing: str, reason: str) -> ResourceError:
    """A TransientError, unless the Hub asks for too long a wait."""
    seconds = _retry_after(error)
    problem, advice = f"The Hub or the network failed while {doing} ({reason})", _RESUME
    if status_of(error) == 429:
        wait = f"{seconds} seconds" if seconds else "a few minutes"
        problem, advice = f"The Hub's rate limit was reached while {doing} (HTTP 429)", f"Wait {wait}. {_RESUME}"
    if seconds > LONGEST_WAIT:
        return ResourceError(f"{problem}. {advice}")
    return TransientError(problem, advice, seconds)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _answer(error: BaseException) -> errors.HfHubHTTPError | None:
    return next((x for x in _causes(error) if isinstance(x, errors.HfHubHTTPError)), None)


def _retry_after(error: BaseException) -> int:
    if (answer := _answer(error)) is None:
        return 0
    if (limit := parse_ratelimit_headers(answer.response.headers)) and not limit.remaining:
        return int(limit.reset_in_seconds)
    return int(seconds) if (seconds := answer.response.headers.get("Retry-After", "")).isdecimal() else 0


def _harmless(text: str) -> str:
    return printable(" ".join(_SECRETS.sub("...", text).split()))[:300]


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = _SECRETS.sub("...", record.getMessage()), None
    return True


@contextmanager
def _guarded() -> Iterator[None]:
    """Hide signed addresses in huggingface_hub's log of its own retries, and give its requests a timeout.

    It has no setting for either. `set_client_factory` would replace a client that the calling program has set up.
    """
    logger, session = logging.getLogger("huggingface_hub.utils._http"), get_session()
    timeout = session.timeout
    logger.addFilter(_without_secrets)
    if timeout.read is None:
        session.timeout = type(timeout)(LONGEST_WAIT)
    try:
        yield
    finally:
        session.timeout = timeout
        logger.removeFilter(_without_secrets)
