"""Tells passing faults from lasting ones, and keeps secrets out of both."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from wdsray.errors import DataError, ShardError, WdsrayError
from wdsray.storage import urls

T = TypeVar("T")

_JITTER = random.SystemRandom()  # The global generator belongs to the user's augmentations.
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
# Arrow reports every S3 and GCS fault as a plain OSError.
_LASTING_TEXT = re.compile(
    r"ACCESS_DENIED|NO_SUCH_|RESOURCE_NOT_FOUND|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|HTTP status (301|40[01345])"
)


class Refused(Exception):
    """A fault that trying again will not mend."""


class RangeIgnored(Exception):
    """The store can only send this file whole."""


def retry(action: Callable[[], T], url: str, retries: int, verb: str) -> T:
    """Run `action`, and up to `retries` more times after passing faults.

    Any failure becomes a ShardError that neither quotes a secret nor chains an exception.
    """
    for tries in range(1, retries + 2):
        try:
            return action()
        except (DataError, WdsrayError, RangeIgnored, MemoryError):
            raise
        except Exception as error:  # Each fsspec client has exception types of its own.
            reason = urls.scrub(str(error) or type(error).__name__, url)
            lasting = isinstance(error, (Refused, NotImplementedError, TypeError, *_LASTING))
        if lasting or _LASTING_TEXT.search(reason) or not retries:
            fix = "check the URL, and that every node has access to it"
            raise ShardError(f"cannot be {verb}: {reason}", fix, urls.redact(url))
        if tries <= retries:
            time.sleep(min(0.05 * 2**tries, 10) * _JITTER.uniform(0.5, 1))
    fix = "check the server or command, or raise `retries` or `timeout`"
    raise ShardError(f"cannot be {verb} after {tries} tries: {reason}", fix, urls.redact(url))
