"""What the framework adapters share: a Probe, and when it starts and closes."""

from collections.abc import Iterable
from typing import Any, Self

from torchprobe.hooked_steps import HookedSteps
from torchprobe.hooks.finder import StepFinder
from torchprobe.probe import Probe
from torchprobe.recording.state import now
from torchprobe.recording.timeline import Timeline


class Adapter:
    """The base of a framework's adapter. It takes the options of `tp.Probe`, and survives pickle.

    What lasts only while it is attached is left out of its copies.
    """

    _follows = False
    _attached: Any = None

    def __init__(self, **options: Any) -> None:
        self.probe = Probe(**options)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_attached": None}

    @classmethod
    def following(cls) -> Self:
        """One that feeds the Probe that is running when it attaches, if any, and leaves that one open."""
        adapter = cls()
        adapter._follows = True
        return adapter

    @property
    def steps(self) -> HookedSteps | None:
        """What the hooks drive between `attach_steps` and `close`. It is None if the Probe is disabled."""
        return self._attached if isinstance(self._attached, HookedSteps) else None

    def attach(self, rank: int, world_size: int, loggers: Iterable[Any] = ()) -> Timeline | None:
        """Start the Probe. Returns None if it is disabled."""
        self._detach()
        now.steps_are_marked = True
        now.active.end_guessed_steps()
        probe: Probe = now.probes[-1] if self._follows and now.probes else self.probe
        return probe.start(rank=(rank, world_size), loggers=loggers).timeline

    def attach_steps(self, rank: int, world_size: int, loggers: Iterable[Any] = ()) -> HookedSteps | None:
        """Start the Probe, and return `steps`."""
        if timeline := self.attach(rank, world_size, loggers):
            self._attached = HookedSteps(timeline)
        return self.steps

    def close(self, error: BaseException | None = None) -> None:
        """Close the Probe now, not at exit."""
        if error and self._attached and now.timeline:
            now.timeline.report(error)
        self._detach()
        self.probe.close(error)

    def _detach(self) -> None:
        attached, self._attached = self._attached, None
        if attached:
            attached.remove()


class GuessingAdapter(Adapter):
    """For a framework with too few hooks to go by. It infers the steps as `torchprobe run` does."""

    _attached: StepFinder | None = None
    _framework_ends_steps = False

    def attach(self, rank: int, world_size: int, loggers: Iterable[Any] = ()) -> Timeline | None:
        timeline = super().attach(rank, world_size, loggers)

        def unless_marked() -> Timeline | None:
            return timeline if timeline and timeline is now.timeline and not timeline.training_is_marked else None

        if timeline:
            timeline.training_is_marked = False  # an earlier loop's marks say nothing about this one
            self._attached = StepFinder(unless_marked, ends_steps=not self._framework_ends_steps)
            self._attached.last_no_longer_than(timeline)
        return timeline
