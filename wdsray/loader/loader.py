"""The `Loader`: one rank's batches, epoch after epoch."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import InitVar, dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from wdsray.common import checks
from wdsray.errors import WdsrayError
from wdsray.loader import agreement, lightning_loops
from wdsray.loader.explain import explanation
from wdsray.loader.feeds import Feed, LocalFeed
from wdsray.loader.follower import EpochFollower
from wdsray.loader.launcher import Ranks
from wdsray.loader.stats import Stats
from wdsray.loader.tensors import Converter
from wdsray.loader.totals import Step, Totals
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.resume import state as states


@dataclass(frozen=True)
class BatchInfo:
    """The batch that a loader has just delivered.

    Attributes:
        epoch: Its epoch.
        step: Its step in that epoch, from 0.
        keys: Its samples' keys.
        padding: Whether it repeats an early batch, to keep the ranks in step.
        passes: For each source, the passes that all ranks have made through it, this step included.
        group: After `batch_by`, its group's value: a tuple for several columns, and with `groups=`
            a list of those. Otherwise None.
    """

    epoch: int
    step: int
    keys: list[str]
    padding: bool
    passes: dict[str, float]
    group: Any = None
    origin: InitVar[tuple[Totals, Step] | None] = None

    # `origin` is kept apart, so that an info is compared, copied and saved as plain values.
    __slots__ = ("__dict__", "_origin")

    def __post_init__(self, origin: tuple[Totals, Step] | None) -> None:
        object.__setattr__(self, "_origin", origin)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @property
    def total(self) -> int:
        """The samples of all ranks in this step, counted as in `total_of`."""
        totals, step = self._in_plan()
        return totals.samples(step)

    def total_of(self, column: str) -> int | float:
        """Add up a column over the batches of all ranks in this step, with no communication.

        It counts what the plan gives the ranks, so also padding steps and samples that are skipped
        or filtered while reading. A sample that `batch_packed(split=True)` has cut counts by the
        share of its items that are in this step.

        Example:
            >>> batch = next(iter(loader))
            >>> mean = loader.info.total_of("cls") / loader.info.total

        Args:
            column: One of numbers, such as each sample's answer tokens. A gap in it is an error.

        Returns:
            The sum, which is the same on every rank.
        """
        totals, step = self._in_plan()
        return totals.sum(step, *checks.names("column", [column]))

    def _in_plan(self) -> tuple[Totals, Step]:
        if (origin := getattr(self, "_origin", None)) is None:
            raise WdsrayError("A copy of loader.info has no totals: ask loader.info itself")
        return origin


class Loader:
    """One rank's batches, from `Batches.loader` or `wdsray.train.get_loader`.

    Each `for` loop is one epoch. A loader is a position in the plan, so after a `break` the next
    loop goes on from there.

    Example:
        >>> with batches.loader() as loader:
        ...     for batch in loader:
        ...         step = loader.info.step

    Attributes:
        info: The batch just delivered, or None before the first.
    """

    def __init__(
        self,
        planner: Planner,
        ranks: Ranks,
        converter: Converter,
        make_feed: Callable[[Planner, RankSpec, Converter], Feed],
    ) -> None:
        self.info: BatchInfo | None = None
        self._planner, self._ranks, self._converter = planner, ranks, converter
        converter.expect([branch.leaf.recipe for branch in planner.pipeline.branches()])
        self._make_feed, self._rank_spec = make_feed, ranks.now()
        self._open_feed()
        self._unchecked = agreement.may_differ(planner.pipeline)
        self._position = Position()
        self._restored = False  # Nothing has been delivered since `load_state_dict`.
        self._spent = False  # The epoch's last batch has been delivered, but its loop never ended.
        self._follower = EpochFollower()
        self._loop: object = None
        self._stats = Stats()
        self._totals = Totals(planner, local=isinstance(self._feed, LocalFeed))
        self._find_rank()

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the one that the next loop will begin."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position just restored in that epoch is kept.

        Args:
            epoch: Any epoch, from 0.
        """
        start = Position(checks.whole("epoch", epoch, 0))
        if self._spent and start.epoch == self.epoch + 1:
            self._next_epoch()
        elif start != self._position and not (self._restored and start.epoch == self.epoch):
            self._move(start)

    @property
    def sampler(self) -> Any:
        """For frameworks, such as Lightning, that call `loader.sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self._follow)

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`.

    @property
    def dataset(self) -> NoReturn:
        """Accelerate asks for this to skip batches by reading them, in the wrong epoch's order."""
        raise AttributeError(
            "a Loader has no dataset. With Hugging Face, use wdsray.train.huggingface.Trainer, "
            "which resumes from the loader's state"
        )

    def __len__(self) -> int:
        """This rank's steps in the epoch, those already taken included."""
        if self._planner.order.traits.endless:
            raise TypeError("an endless stream has no len(): cut it into epochs with with_epoch(n)")
        self._find_rank()
        with self._planner.lock:
            left = self._rank_spec.steps_left(self._planner.order, self._position)
        if not (steps := self._position.step + left):
            self._require_steps()
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._find_rank()
        self._follower.moved()
        if self._spent:
            self._next_epoch()
        loop = self._loop = object()
        stats, sources = self._stats, [source.name for source in self._planner.order.sources]
        asked = time.perf_counter()
        try:
            while not self._spent:
                step = Step(self._planner.order, self._rank_spec, self._position)
                delivery = self._feed.get(self._position)
                if not delivery.after.step:
                    self._require_steps()
                if delivery.planned:
                    policies, failures = self._planner.policies, self._planner.failures
                    failures.settle(delivery.planned, policies, at_end=delivery.last)
                self._position, self._spent, self._restored = delivery.after, delivery.last, False
                if (result := delivery.result) is None:
                    continue
                passes = dict(zip(sources, delivery.passes, strict=True))
                self.info = BatchInfo(
                    self.epoch,
                    delivery.after.step - 1,
                    result.keys,
                    delivery.padding,
                    passes,
                    delivery.label.group,
                    origin=(self._totals, step),
                )
                batch = self._converter.hand_over(result.batch)
                stats.add(result, delivery.padding, delivery.label.reused)
                given = time.perf_counter()
                stats.wait_seconds += given - asked
                stats.seconds += given - asked
                stats.first_wait_seconds = stats.first_wait_seconds or given - asked
                yield batch
                asked = time.perf_counter()
                stats.seconds += asked - given
                if self._loop is not loop:
                    raise WdsrayError(
                        "The loader was moved, closed or iterated again inside its own loop. "
                        "Break out of the loop first, or make a second loader. If Lightning is "
                        "reading an endless stream, add with_epoch(n) after the batch step"
                    )
            self._next_epoch()
        except BaseException:
            if self._loop is loop and not self._spent:
                self._pause()
            raise

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the batches delivered so far.

        Example:
            >>> saved = json.dumps(loader.state_dict())

        Returns:
            Plain JSON values, the same on all ranks that have taken the same steps.
        """
        return states.save(self._planner, self._position) | self._follower.save(self.epoch)

    def load_state_dict(self, state: Mapping[str, Any], *, adapt: bool = False) -> list[str]:
        """Make the next loop give exactly the batches that remained, on any number of ranks.

        Example:
            >>> changes = loader.load_state_dict(json.loads(saved), adapt=True)

        Args:
            state: What `state_dict` gave.
            adapt: Go on though the weights, caps, batch size, sources or shards have changed. Each
                source continues its pass. A change that cannot be made exactly is an error.

        Returns:
            A sentence for each change. They are also given as a warning.
        """
        self._pause()
        position, changes = states.resume(self._planner, state, adapt)
        self._move(position)
        self._follower.load(state)
        self._restored = True
        return changes

    def stats(self) -> dict[str, Any]:
        """This rank's throughput, waiting time and skipped samples, since the loader was made."""
        return self._stats.report(self._planner.failures)

    def explain(self) -> str:
        """Say what limits this rank so far, and what to change.

        Example:
            >>> print(loader.explain())

        Returns:
            A few lines of text, with the time that each content step takes.
        """
        return explanation(self.stats(), self._feed.cpus)

    def close(self) -> None:
        """End the prefetching and its workers, as dropping the loader does.

        The next loop starts them again.
        """
        self._loop = None
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Loader cannot be pickled: send the Batches, and make the loader there")

    def _open_feed(self) -> None:
        self._feed = self._make_feed(self._planner, self._rank_spec, self._converter)
        weakref.finalize(self, self._feed.close)

    def _find_rank(self) -> None:
        """A launcher may have started the ranks since the last use."""
        if (rank_spec := self._ranks.now()) != self._rank_spec:
            self.close()
            self._rank_spec = rank_spec
            self._open_feed()
        if self._unchecked and (broadcast := agreement.torch_broadcast(rank_spec)):
            self._unchecked = False
            agreement.check(self.state_dict(), rank_spec.rank, broadcast)

    def _require_steps(self) -> None:
        """Raise if this rank gets no steps in a fresh epoch. The rest of one may well be empty."""
        with self._planner.lock:
            self._rank_spec.require_steps(self._planner.plan.order, self.epoch)

    def _follow(self, epoch: int) -> None:
        if (own := self._follower.follow(epoch)) is not None:
            self._restored = False
            self.set_epoch(own)
        lightning_loops.recount(self, starts_epoch=own is not None)

    def _next_epoch(self) -> None:
        self._position, self._spent, self._loop = Position(self.epoch + 1), False, None

    def _pause(self) -> None:
        self._loop = None
        self._feed.pause()

    def _move(self, position: Position) -> None:
        self._pause()
        self._position, self._spent, self._restored = position, False, False
