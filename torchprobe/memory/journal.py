"""What a snapshot needs to know of steps and phases, in bounded space."""

from collections import defaultdict, deque
from time import time_ns

from torchprobe.analysis.snapshot.context import Context, Failure, Moment
from torchprobe.analysis.snapshot.growth import Trend
from torchprobe.common.frames import OWN_FOLDERS

_MAX_MOMENTS = 20_000


class Journal:
    def __init__(self) -> None:
        self.trends: dict[str, Trend] = defaultdict(Trend)
        self.device: int | None = None
        """The one whose memory the trends follow."""
        self.moments: deque[tuple[int, str | None, int | None, str | None]] = deque(maxlen=_MAX_MOMENTS)
        """As `Moment`, in nanoseconds: a plain tuple is several times cheaper to make."""

    def now(self) -> Moment:
        return Moment(time_ns() // 1000, *(self.moments[-1][1:] if self.moments else ()))

    def context(self, rank: int, moment: Moment, failure: Failure | None = None) -> Context:
        moments = [Moment(nanoseconds // 1000, *place) for nanoseconds, *place in self.moments.copy()]  # type: ignore[arg-type]
        until_then = [earlier for earlier in moments if earlier.time_us <= moment.time_us]
        trends = dict(self.trends) if not failure or failure.device == self.device else {}
        return Context(rank, moment, failure, until_then, trends, OWN_FOLDERS)
