"""Waits out transient faults, reports permanent ones, and keeps secrets out of both."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from itertools import count
from typing import NamedTuple, TypeVar

from wdsray.common.concurrency import cancellation
from wdsray.errors import ShardError, WdsrayError, printable, warn
from wdsray.storage import urls

T = TypeVar("T")

_QUIET_SECONDS = 5
_JITTER = random.SystemRandom()  # The global generator belongs to the user's augmentations.

# Arrow reports every fault as a plain OSError, so its text is all that tells them apart.
_BUSY = re.compile(
    r"HTTP status (408|425|429|5(?!01)..)|SLOW_DOWN|UNAVAILABLE|_EXHAUSTED"
    # S3 gives these as a 400 or a 409.
    r"|RequestTimeout|REQUEST_TIMEOUT|IncompleteBody|OperationAborted|Throttling|THROTTLING"
)
_REFUSED = re.compile(r"HTTP status|ACCESS_DENIED|NO_SUCH_|_NOT_FOUND|SIGNATURE_DOES|PERMISSION_")
EXPIRED = re.compile(
    r"HTTP status 401|(Expired|Invalid)Token|TokenRefreshRequired|has expired|UNAUTHENTICATED"
    r"|InvalidAccessKeyId|INVALID_ACCESS_KEY|not valid in the specified time|TimeTooSkewed"
    r"|TIME_TOO_SKEWED|create a OAuth2 access token|no valid credentials"
)


class PermanentError(Exception):
    """A fault that trying again will not mend."""


class CredentialsError(Exception):
    """This node cannot prove who it is, which says nothing about the file."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"no valid credentials: {cause}")


class AccessError(WdsrayError):
    """A failure that is no fault of a listed shard, so `on_error` cannot skip it."""


class RangeIgnored(Exception):
    """The store can only send this file whole."""


class HttpError(Exception):
    """A reply that is not the file. Little of its body is shown, since that may quote secrets."""

    def __init__(self, status: int, body: str = "", retry_after: float = 0) -> None:
        cause = EXPIRED.search(body) or re.search(r"(?<=<Code>)\w+", body)
        super().__init__(f"HTTP status {status}" + (f" ({cause[0]})" if cause else ""))
        self.status, self.retry_after = status, retry_after


_PERMANENT = (
    *(PermanentError, NotImplementedError, TypeError, ValueError),
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError),
)


class RetryPolicy(NamedTuple):
    """The options of `Storage` that say how long to keep trying."""

    retries: int = 0
    timeout: float = 0
    outage_timeout: float = 0

    def run(self, action: Callable[[], T], url: str, verb: str, listed: bool, remote: bool) -> T:
        """Run `action` until it succeeds. No error quotes a secret or chains an exception.

        A busy server is an outage, which is waited out. So is silence or a refused login, but only
        for a listed shard or an upload: elsewhere a misspelt host or a wrong key is more likely.

        Args:
            verb: What is being done to `url`, for messages: "read", "written", "listed"...
            listed: Whether `url` is a shard that a listing has found.
            remote: Whether a network is involved.

        Raises:
            WdsrayError: An outage has outlasted `outage_timeout`.
            ShardError: Any other failure of a listed shard.
            AccessError: Any other failure.
        """
        began, reachable = time.monotonic(), remote and (listed or verb == "written")
        for tries in count(1):
            try:
                return action()
            except (WdsrayError, RangeIgnored, MemoryError, CancelledError):
                raise
            except Exception as error:  # Each fsspec client has exception types of its own.
                reason = urls.scrub(str(error) or type(error).__name__, url)
                permanent, asked = isinstance(error, _PERMANENT), getattr(error, "retry_after", 0)
            name = urls.redact(url)
            text = re.sub(r"'\S*'", "", reason)  # A quoted file name could match a pattern.
            busy, expired = _BUSY.search(text), EXPIRED.search(text)
            permanent = permanent or bool(expired or _REFUSED.search(text))
            outage = busy or (reachable and (expired or not permanent))
            waited, exhausted = time.monotonic() - began, tries > self.retries
            if outage and exhausted and waited >= self.outage_timeout:
                raise WdsrayError(
                    f"{name!r} could not be {verb} for {waited:,.0f} s: {printable(reason)}\nFix: "
                    "check the server and the credentials, then resume; or raise `outage_timeout`"
                )
            if not outage and (permanent or exhausted):
                after = f" after {tries} tries" if tries > 1 else ""
                problem, fix = f"cannot be {verb}{after}: {reason}", _advice(url, verb, reason)
                if listed:
                    raise ShardError(problem, fix, name)
                raise AccessError(f"{name!r} {printable(problem)}\nFix: {fix}")
            pause = min(0.05 * 2 ** min(tries, 8), 10) * _JITTER.uniform(0.5, 1)
            pause = max(pause, min(asked, self.outage_timeout - waited))
            if outage and waited + pause >= min(_QUIET_SECONDS, self.outage_timeout / 2):
                cause = (busy or expired or ["no answer"])[0]  # The same text is shown once.
                warn(f"Storage is failing ({cause}). Waiting up to {self.outage_timeout:,g} s.")
            if cancellation.get(threading.Event()).wait(pause):
                break
        raise CancelledError


def _advice(url: str, verb: str, reason: str) -> str:
    if urls.is_path(url) and verb in ("written", "deleted"):
        mend = "free some space" if re.search("space|quota", reason) else "make the folder writable"
        return f"{mend}, or choose another folder"
    return "check the URL or command, and that every node has access to it"
