"""Shards that a shell command prints."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
from collections.abc import Generator
from contextlib import suppress

from wdsray.common.hashing import digest
from wdsray.storage import urls
from wdsray.storage.retry import PermanentError
from wdsray.storage.store import FileInfo, Shard, Store


class PipeStore(Store):
    """`pipe:` URLs, which can only be read whole."""

    lists = remote = False

    def stat(self, url: str) -> FileInfo:
        """A command has no size or date, so those of the local shards it names stand in."""
        named = [os.stat(path) for path in urls.paths_named(url) if os.path.isfile(path)]
        version = digest(str([(status.st_size, status.st_mtime_ns) for status in named]), 8)
        return FileInfo(0, version, max((status.st_mtime for status in named), default=0))

    def stream(self, shard: Shard) -> Generator[bytes, None, None]:
        process = subprocess.Popen(
            shard.url.removeprefix(urls.PIPE),
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # It may quote the command's secrets.
            start_new_session=True,
        )
        with process, selectors.DefaultSelector() as selector:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ)
            try:
                while selector.select(self.policy.timeout):
                    if not (chunk := os.read(process.stdout.fileno(), 1 << 20)):
                        with suppress(subprocess.TimeoutExpired):
                            process.wait(self.policy.timeout)
                        break
                    yield chunk
            finally:
                if (status := process.poll()) is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if status is None:
            raise OSError(f"the command printed nothing for {self.policy.timeout} s")
        if status:
            fault = PermanentError if status in (2, 126, 127) else OSError  # The shell's own codes.
            raise fault(f"the command ended with status {status}; run it in a shell to see why")
        self.check(shard)
