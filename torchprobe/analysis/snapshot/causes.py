"""Weighs the evidence. A cause is the main one if the job would have gone on without it."""

from .evidence import Evidence
from .remedies import for_a_setting, for_stale_memory
from .stacks import SETUP

LEAK = "leak"
FRAGMENTATION = "fragmentation"
OVERSIZED = "oversized_request"
EXTERNAL = "external_memory"
WORKING_SET = "working_set"

# Shares of the device. Rounding alone can strand a third of a segment, so only more than that is always fragmentation.
_WORTH_MENTION = 0.05
_LARGE = 0.10
_CACHE_DOMINATES = 0.35
_OUTSIDE_DOMINATES = 0.25

# A leak would fill any device, and strands cache as it goes, so it outweighs a larger waste that stays the same.
_LEAK_WEIGHT = 4

# A request is oversized if it is this share of the room, and this many times the largest other block.
_DWARFING = ((0.5, 2), (0.2, 4))


def causes(evidence: Evidence) -> list[str]:
    """The main cause, then those that added to it."""
    leaked = evidence.leak.bytes if evidence.leak else 0
    wastes = {
        LEAK: (leaked * _LEAK_WEIGHT, _leak_is_enough(evidence), leaked >= _WORTH_MENTION / 2 * evidence.usable),
        EXTERNAL: (evidence.taken, _outside_is_enough(evidence), _outside_share(evidence) >= _LARGE),
        FRAGMENTATION: (
            evidence.cached,
            _cache_is_enough(evidence),
            _enough_was_free(evidence) and evidence.cached >= _LARGE * evidence.usable,
        ),
    }
    ranked = sorted(wastes, key=lambda kind: -wastes[kind][0])
    enough = [kind for kind in ranked if wastes[kind][1]]
    if for_stale_memory(evidence):
        enough = [LEAK]
    elif for_a_setting(evidence):  # one line of the job's own is easier to change than its neighbours
        has_arrived = evidence.earlier_peak is not None and not _fitted_beside_others(evidence)
        enough = [kind for kind in enough if kind == LEAK or (kind == EXTERNAL and has_arrived)]
    elif _fitted_beside_others(evidence):
        enough = [kind for kind in enough if kind != EXTERNAL]
    main = next(iter(enough), OVERSIZED if _is_oversized(evidence) else WORKING_SET)
    return [main, *(kind for kind in ranked if kind != main and (wastes[kind][1] or wastes[kind][2]))]


def could_never_fit(evidence: Evidence) -> bool:
    return evidence.request > (evidence.capacity or evidence.reserved + evidence.oom.device_free)


def _leak_is_enough(evidence: Evidence) -> bool:
    leak = evidence.leak
    if not leak or could_never_fit(evidence):
        return False
    # What the failing step would have needed next is unknown, so a leak must outweigh what was new about the step.
    shortfall = min(evidence.shortfall, evidence.request) if evidence.hidden_cap else evidence.shortfall
    return leak.bytes >= shortfall and leak.bytes > evidence.unusual_need and _matters(leak.bytes, evidence)


def _matters(size: int, evidence: Evidence) -> bool:
    """Less than the allocator's smallest segment cannot have tipped the balance."""
    return size >= min(2 << 20, _WORTH_MENTION * evidence.usable)


def _fitted_beside_others(evidence: Evidence) -> bool:
    """Whether earlier steps ran with no more memory than this one had. Then it is the job that has changed."""
    before = evidence.device.earlier.first_usable_bytes
    return before is not None and evidence.usable >= before * (1 - _WORTH_MENTION / 10)


def _outside_share(evidence: Evidence) -> float:
    return evidence.taken / (evidence.usable + evidence.taken)


def _outside_is_enough(evidence: Evidence) -> bool:
    share = _outside_share(evidence)
    if evidence.taken < evidence.shortfall or share < _WORTH_MENTION:
        return False
    had_more_before = max(evidence.device.history.reserved) > evidence.usable * (1 + _WORTH_MENTION)
    return (
        share >= _OUTSIDE_DOMINATES or had_more_before or (share >= _LARGE and not _climbing(evidence, evidence.taken))
    )


def _enough_was_free(evidence: Evidence) -> bool:
    if evidence.hidden_cap:  # some room may have been left under the cap
        return 0 < evidence.request <= 2 * evidence.cached
    return evidence.request > 0 and evidence.shortfall <= 0


def _cache_is_enough(evidence: Evidence) -> bool:
    share = evidence.cached / max(evidence.room, evidence.cached, 1)
    if not _enough_was_free(evidence):
        return False
    if evidence.whole_need > evidence.usable and not evidence.hidden_cap:
        return False
    if share >= _CACHE_DOMINATES:
        return True
    if evidence.shortfall > 0:
        return False
    fitted_before = (evidence.earlier_peak or 0) >= evidence.allocated + evidence.request
    if fitted_before and evidence.unusual_need < evidence.cached and _matters(evidence.cached, evidence):
        return True
    return share >= _LARGE and not _climbing(evidence, evidence.cached)


def _climbing(evidence: Evidence, waste: int) -> bool:
    """Whether the step was piling up memory, so that getting `waste` back would likely only have put off the end."""
    setting_up = evidence.oom.stack.phase == SETUP
    own = evidence.allocated if setting_up else evidence.allocated - evidence.split.lasting
    if own <= waste or evidence.request >= max(own / 2, 4 * evidence.largest_other):
        return False
    return evidence.in_pass or evidence.given_back < waste / 2


def _is_oversized(evidence: Evidence) -> bool:
    scale = max(evidence.usable, evidence.allocated + evidence.request) if evidence.hidden_cap else evidence.room
    share, largest = evidence.request / scale, evidence.largest_other
    dwarfs = any(share >= least and evidence.request >= times * largest for least, times in _DWARFING)
    return could_never_fit(evidence) or dwarfs
