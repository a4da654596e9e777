"""Starts and stops a version's replicas. Its callers hold the version's lock, except to close it."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from tsllm.errors import RequestError, TsllmError
from tsllm.gateway.control.fleet import Fleet
from tsllm.gateway.control.keeper import Keeper
from tsllm.gateway.control.needs import Need
from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.shares import Share, Wish
from tsllm.gateway.control.tasks import now, until
from tsllm.gateway.control.version import ModelVersion
from tsllm.utils.sizes import format_size


class LoadError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, status=500, code="load_failed")


class Launcher:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._names: set[str] = set()  # of all replicas

    def wish(self, counts: Sequence[tuple[ModelVersion, int]], replaces: ModelVersion | None = None) -> Wish:
        """Raises RequestError if a version cannot have so many more workers."""
        for version, count in counts:
            if version.prepared.is_stateful and count + len(version.replicas) > 1:
                raise RequestError(f"{version.name} has sequenceBatching, so it can have only one worker.")
        starting = {version for version, _ in counts}
        later: list[Need] = []
        for version in self._fleet.catalog.versions:
            if version not in starting and not version.replicas:
                later += [version.need] * (version.usual_workers if version.is_on_demand else version.workers)
        workers = [(version, version.need) for version, count in counts for _ in range(count)]
        return Wish([each for each in workers if not each[0].prepared.is_unchecked_on_gpu], later, replaces)

    async def stage(self, version: ModelVersion) -> None:
        if not version.staged and not version.is_removed:
            try:
                version.staged = await self._fleet.backend.stage(version.archive)
            except (TsllmError, OSError) as error:
                raise RequestError(str(error), status=500, code="bad_archive") from None

    async def add_replicas(
        self,
        version: ModelVersion,
        count: int,
        is_wanted: Callable[[], bool] = lambda: True,
        replaces: ModelVersion | None = None,
        may_retry: bool = True,
    ) -> None:
        """All of them, or none and a RequestError. None start if they are not wanted by the time there is room."""

        def is_still_wanted() -> bool:
            return not version.is_removed and is_wanted()

        wish, must_be_whole = self.wish([(version, count)], replaces), bool(replaces or version.replicas)
        self._fleet.room.check(wish, self._fleet.shares.usage(), must_be_whole=must_be_whole)
        shares, started = await self._fleet.room.take(wish, is_still_wanted, must_be_whole=must_be_whole), now()
        if wish.workers and not shares:
            return
        try:
            await self.stage(version)  # only now, or all that wait for memory would have a copy on the disk
        finally:
            if is_given_up := not version.staged or version.is_removed or (replaces and replaces.is_removed):
                self._fleet.shares.held.difference_update(shares)
        if is_given_up:
            return
        estimate, new = version.need, await self.start(version, count, shares)
        version.load_seconds = now() - started
        if may_retry and version.need.fixed > estimate.fixed and self._fleet.shares.excess():
            version.retire(new)  # it is larger than was guessed, so ask for room again
            await self.add_replicas(version, count, is_wanted, replaces, may_retry=False)

    async def start(self, version: ModelVersion, count: int, shares: list[Share]) -> list[Replica]:
        """In shares that have been taken. Returns the new replicas."""
        if shortened := next((share for share in shares if share.is_shortened), None):
            self._fleet.report(
                f"Warning: {version.name} needs {format_size(shortened.need.whole)} with one request of "
                f"{shortened.need.context} tokens, and has {format_size(shortened.nbytes)}. The context will be "
                "shorter. Quantize the model, lower max_model_len or the replicas, or give more memory."
            )
        shares = shares or [Share(version, version.need) for _ in range(count)]
        new = [self._launch(version, share, is_numbered=count > 1) for share in shares]
        self._fleet.on_change()
        pending = {replica.first_load: replica for replica in new}
        while pending:
            for outcome in (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]:
                replica = pending.pop(outcome)
                if (reason := outcome.result()) is not None:
                    version.retire(new)
                    raise LoadError(f"The worker of {replica.name} did not load. {reason}")
        return new

    async def close(self, version: ModelVersion) -> None:
        """For one that has been withdrawn: let its requests finish, and delete all that it had."""
        self._fleet.unlisted.add(version)
        try:
            version.retire([replica for replica in version.replicas if not replica.ready])
            if (candidate := version.candidate) and not version.successor:
                candidate.retire(candidate.replicas)
            await until(lambda: not version.num_waiting)
            version.retire(version.replicas)
            async with version.changing:
                version.retire(version.replicas)
            await until(lambda: not version.retiring)
            await self.unstage(version)
        finally:
            self._fleet.unlisted.discard(version)
            self._fleet.on_change()

    async def unstage(self, version: ModelVersion) -> None:
        """Delete the private copy of a version that is removed, or that is unloaded and will be read again."""
        async with version.changing:
            is_unused = version.is_removed or (version.is_on_demand and not version.is_demanded)
            if (staged := version.staged) and is_unused and not version.replicas and not version.retiring:
                version.staged = None
                await staged.discard()

    def _launch(self, version: ModelVersion, share: Share, *, is_numbered: bool) -> Replica:
        """Names are used again, so that the metrics do not grow."""
        numbered = (f"r{number}-{version.name}" for number in itertools.count(0 if is_numbered else 1))
        names = itertools.chain([] if is_numbered else [version.name], numbered)
        replica = Replica(next(name for name in names if name not in self._names), version.name, version.version, share)
        replica.is_on_gpu |= version.prepared.is_unchecked_on_gpu
        self._names.add(replica.name)
        version.replicas.append(replica)
        self._fleet.tasks.start(self._keep(version, replica))
        return replica

    async def _keep(self, version: ModelVersion, replica: Replica) -> None:
        def on_failure(reason: str) -> None:
            if version.is_on_demand and not any(each.ready for each in version.replicas):
                version.refuse_waiting(LoadError(f"The worker of {replica.name} did not load. {reason}"))
                version.retire(version.replicas)

        try:
            await Keeper(self._fleet, version, replica, on_failure).run()
        finally:
            if not replica.first_load.done():
                replica.first_load.set_result("It was stopped.")
            version.retire([replica])
            version.retiring.remove(replica)
            self._names.discard(replica.name)
            self._fleet.shares.held.discard(replica.share)
            self._fleet.on_change()
            replica.ended.set()
        await self.unstage(version)
