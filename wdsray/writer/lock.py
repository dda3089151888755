"""Lets one job at a time write to a pattern, on any storage that lists what was just written.

Each run writes a lock file with a name of its own beside the shards, and then lists the folder.
If two runs start together, at least one sees the other's file and stops before it changes anything.
"""

from __future__ import annotations

import time
import uuid
from contextlib import suppress
from dataclasses import replace

from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError
from wdsray.storage import urls
from wdsray.writer.output import Output

_PAUSES = (0.05, 0.1, 0.25, 0.6, 1)  # Seconds to wait for another run to remove its lock file.


class OutputLock:
    """Acquired just before a run stores its first shard, and released when the block ends.

    A block that ends without an error has finished the write.

    Args:
        job: The job's digest.
        repeatable: Whether equal digests mean equal shards. Several runs of such a job may
            write side by side, as when every rank calls `write`.

    Attributes:
        output: The same output, which stores shards only while it belongs to this job.
        old: The numbers of the shards that were there at the start.
        resumed: Whether those are this job's, and are kept.
    """

    def __init__(self, output: Output, job: str, overwrite: bool, repeatable: bool) -> None:
        self.output = replace(output, job=job)
        self._overwrite, self._repeatable = overwrite, repeatable
        self._prefix = f".wdsray-run-{digest(output.pattern, 4)}-"
        self._name = f"{self._prefix}{job}-{uuid.uuid4().hex[:12]}"
        self._earlier = self._runs()  # They may be running, or may have been killed.
        self.old, self._owner = output.numbers(), output.owner()
        self.resumed = not overwrite and self._owner == job
        self._announced = self._acquired = False

    def acquire(self) -> None:
        """Become the owner, and delete the old shards unless resuming. Later calls do nothing."""
        if self._acquired:
            return
        output = self.output
        if self._conflicting(self._earlier) and not self.old and not self._overwrite:
            raise output.contested("has begun there, or was killed before its first shard")
        self._announced = True
        output.storage.write_file(self._url(self._name), b"")
        self._wait_for_others()
        numbers, owner = output.numbers(), output.owner()
        # Another run of this same job may have become the owner meanwhile.
        joining = (
            self._repeatable and owner == output.job and (self.resumed or owner != self._owner)
        )
        if not joining and (owner, numbers) != (self._owner, self.old):
            raise output.contested("has written there since this one began")
        if not joining and not self.resumed:
            output.replace_owner(self.old)
        for name in self._earlier:
            output.storage.delete(self._url(name))
        self._acquired = True

    def __enter__(self) -> OutputLock:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._announced:
            with suppress(WdsrayError):  # The next run clears it away.
                self.output.storage.delete(self._url(self._name))
        if kind is None and (self._acquired or self.resumed):
            self.output.expect_ownership()
            self.output.mark_finished()

    def _wait_for_others(self) -> None:
        """When runs see each other, the one whose name sorts first waits, and the rest raise."""
        for pause in (*_PAUSES, None):
            if not (others := self._conflicting(self._runs() - self._earlier)):
                return
            if pause is None or min(others) < self._name:
                raise self.output.contested("is running there")
            time.sleep(pause)

    def _runs(self) -> set[str]:
        names = self.output.storage.names(self.output.folder)
        return {name for name in names if name.startswith(self._prefix)}

    def _conflicting(self, runs: set[str]) -> set[str]:
        own = self._prefix + self.output.job if self._repeatable else self._name
        return {name for name in runs if not name.startswith(own)}

    def _url(self, name: str) -> str:
        return urls.join(self.output.folder, name)
