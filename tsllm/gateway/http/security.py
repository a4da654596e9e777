"""Keys, origins and the certificate together, and the task that reads their files again."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tsllm.errors import SettingsError
from tsllm.gateway.http.cors import Origins
from tsllm.gateway.http.keys import Keys
from tsllm.gateway.http.tls import Certificate

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Security:
    keys: Keys = field(default_factory=Keys)
    origins: Origins = field(default_factory=lambda: Origins(()))
    certificate: Certificate | None = None
    _files: "list[_WatchedFiles]" = field(default_factory=list, init=False)
    _asked: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    def __post_init__(self) -> None:
        """Made right after the files were read, so that it sees a change during a long build or load."""
        self._files.extend(_WatchedFiles([path], reload) for path, reload in self.keys.reloaders())
        if self.certificate:
            self._files.append(_WatchedFiles(self.certificate.paths, self.certificate.reload))

    @property
    def scheme(self) -> str:
        return "https" if self.certificate else "http"

    def reload(self) -> None:
        """Have `watch` read every file now, changed or not."""
        self._asked.set()

    async def watch(self, report: Callable[[str], None]) -> None:
        for warning in self.keys.warnings:
            report(warning)
        files = [each for each in self._files if not each.is_pipe]
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if files else None):
                    await self._asked.wait()
            is_asked = self._asked.is_set()
            self._asked.clear()
            if is_asked and not files:
                report("There is no key file or certificate to read again.")
            for each in files:  # on a thread, since a network file system can stall
                if message := await asyncio.to_thread(each.poll, is_asked=is_asked):
                    report(message)


class _WatchedFiles:
    """Polled by path, which also sees a file that is renamed over it, or a link that Kubernetes swaps."""

    def __init__(self, paths: Sequence[Path], reload: Callable[[], str]) -> None:
        self._paths, self._reload = paths, reload
        self.is_pipe = not all(path.is_file() for path in paths)  # which can be read only once
        self._read = self._seen = self._stamps()

    def poll(self, *, is_asked: bool) -> str | None:
        """A change counts once it has stood for one round, so that half of a write is not taken for the whole."""
        before, self._seen = self._seen, self._stamps()
        if not is_asked and (self._seen == self._read or self._seen != before):
            return None
        self._read = self._seen
        try:
            return self._reload()
        except SettingsError as error:
            return str(error)

    def _stamps(self) -> list[tuple[int, ...]]:
        try:
            found = [path.stat() for path in self._paths]
        except OSError:
            return []
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]
