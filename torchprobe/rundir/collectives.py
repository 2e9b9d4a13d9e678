"""Where one rank stands among its collectives: what blame needs from a flight recorder, in a few hundred bytes."""

from typing import Annotated

from msgspec import Meta, Struct

from torchprobe.common.frames import Frame

PackedRanks = Annotated[str, Meta(pattern=r"^([0-9]{1,9}(-[0-9]{1,9})?(,|$))*$")]


class Operation(Struct, omit_defaults=True):
    """A collective, send or receive that the rank has entered and not finished."""

    group: str
    number: int
    """Its sequence number. A group counts its collectives apart from its sends and receives."""
    name: str | None = None
    point_to_point: bool = False
    peer: int | None = None
    """The other end of a send or receive, as an index into the group's ranks."""
    tensors: str = ""
    """The types and sizes that every rank must agree on."""
    times_seen: int = 1
    """How many operations like it the recorder holds."""
    frame: Frame | None = None


class Group(Struct, omit_defaults=True):
    """A process group. Each number is None where the recorder does not show it."""

    description: str = ""
    ranks: PackedRanks = ""
    recorder_id: int | None = None
    """The number under which this rank's recorder counts the group. It may differ between ranks."""
    entered: int | None = None
    """The last collective that the rank has entered."""
    first_unfinished: int | None = None
    only_peer: int | None = None
    """The other end of every send and receive that the recorder holds, if they all have the same."""
    first_unfinished_transfer: int | None = None


class Collectives(Struct, omit_defaults=True):
    groups: dict[str, Group] = {}
    """By name, which is the same on every rank."""
    blocked_in: list[Operation] = []
    """The oldest unfinished operation. Where their order is unknown, that of each group."""
    unnamed_counts: dict[int, int] = {}
    """The operations entered, by `recorder_id`, in groups that no entry gives a name to."""
