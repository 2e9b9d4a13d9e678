"""Finds what each block of GPU memory is to the job, and which of the job's references keeps it."""

import sys
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from torchprobe.analysis.snapshot.layout import THREADS_WITH_WORKSPACES, WORKSPACE_SIZES
from torchprobe.common.frames import LIBRARY, RUNTIME, USER
from torchprobe.rundir.memory_records import (
    ACTIVATIONS,
    CYCLE,
    ERROR,
    GRADIENTS,
    MODEL_STATE,
    OPTIMIZER_STATE,
    OTHER,
    PARAMETERS,
    TENSOR,
    Census,
    Reference,
)

from . import tensors
from .cycles import all_plain_tensors, dead_cycle_holding, instances_like
from .models import members_of, module_tree, optimized_tensors, parameters_in, tensors_in
from .objects import frame_variables, is_a, owner_of
from .walk import Keeper, Walk

MAX_SECONDS = 1.8
"""Summing up afterwards has the rest of the two seconds that are promised."""
_SECONDS_FOR_MODELS = 0.25
_SECONDS_FOR_NAMES = 0.9
_SECONDS_FOR_LATER_TIERS = 0.1
_NOTABLE_SHARE = 0.02
_SEARCHES_FOR_CYCLES = 5
_MAX_REFERENCES = 50
_SLICE_RATIO = 4
"""A saved tensor that is this many times smaller than its block is a slice of a data set, not an activation."""


class FailingJob(NamedTuple):
    """What a census at an out-of-memory error starts from, beside the frames."""

    error_id: int | None
    """The identity of the error itself, if it has been raised yet. It is no earlier error."""
    graphs_are_still: bool
    """No other thread is changing autograd graphs, so they can be read."""


class CensusTaker:
    """One census of one device. It refers to the job's objects until it is dropped."""

    def __init__(self, segments: Sequence[Any], device: int) -> None:
        blocks = [block for segment in segments if segment["device"] == device for block in segment["blocks"]]
        self._sizes = {block["address"]: block["size"] for block in blocks if block["state"] == "active_allocated"}
        self._starts = sorted(self._sizes)
        self._walk = Walk()
        self._census = Census()
        self._roles: dict[int, str] = {}
        self._owned: set[int] = set()
        self._nodes: dict[int, Any] = {}
        self._parameters: dict[int, Any] = {}
        self._in_graphs: set[int] = set()
        self._started = time.monotonic()

    @property
    def parameter_shapes(self) -> set[tuple[int, ...]]:
        with tensors.overrides_off():
            return {tuple(sorted(tensors.shape_of(parameter))) for parameter in self._parameters.values()}

    def of_models(self, frames: Sequence[FrameType]) -> Census:
        """Only the roles of blocks and the tree of modules, which is quick."""
        with tensors.overrides_off():
            self._find_models(self._walk_from(frames, self._started + _SECONDS_FOR_MODELS, with_modules=False))
            return self._finish()

    def of_everything(self, frames: Sequence[FrameType], failing: FailingJob | None = None) -> Census:
        with tensors.overrides_off():
            tiers = self._walk_from(frames, self._started + _SECONDS_FOR_NAMES, with_modules=True)
            self._find_models(tiers)
            with_graphs = not failing or failing.graphs_are_still
            self._share_out(tiers[0] + tiers[1], with_graphs)
            self._share_out(tiers[2], with_graphs)
            self._describe_running_module(frames, with_graphs)
            if failing:
                self._share_out(self._walk_errors(failing.error_id), with_graphs)
                self._find_dead_cycles(with_graphs)
            if self._much_is_unexplained():
                self._walk.enter_large()
                self._share_out(self._walk.run(self._deadline), with_graphs)
            return self._finish()

    @property
    def _deadline(self) -> float:
        return self._started + MAX_SECONDS

    def _walk_from(self, frames: Sequence[FrameType], deadline: float, with_modules: bool) -> list[list[Keeper]]:
        """The user's variables, then libraries', then torch's, so that each object has its most telling name."""
        walk, tiers = self._walk, []
        for owner in (USER, LIBRARY, RUNTIME):
            owned = [frame for frame in frames if owner_of(frame.f_code.co_filename) == owner]
            for frame in owned if owner == USER else reversed(owned):
                walk.add_frame(frame)
            for frame in owned if owner == USER else ():
                walk.add_globals(frame.f_globals)
            if with_modules and owner == LIBRARY:
                walk.add_users_modules()
            tiers.append(walk.run(max(deadline, time.monotonic() + _SECONDS_FOR_LATER_TIERS)))
        return tiers

    def _blocks_of(self, tensor: object) -> list[tuple[int, int]]:
        """The address of each block that holds its data on this device, with the bytes of that data."""
        found = []
        for address, size in tensors.extents(tensor, self._walk.attributes):
            start = self._starts[bisect_right(self._starts, address) - 1] if self._starts else 0
            if size and start <= address < start + self._sizes.get(start, 0):
                found.append((start, size))
        return found

    def _give_role(self, tensor: object, role: str) -> int:
        """The first role that a block is given stays. Returns the tensor's bytes."""
        blocks = self._blocks_of(tensor)
        for address, _ in blocks:
            self._roles.setdefault(address, role)
        return sum(size for _, size in blocks)

    def _find_models(self, tiers: list[list[Keeper]]) -> None:
        walk, census = self._walk, self._census
        found = [tensor for keepers in tiers for keeper in keepers for tensor in keeper.tensors.values()]
        parameters = [tensor for tensor in found if is_a(tensor, nn.Parameter)]
        buffers = []
        states: dict[int, int] = {}
        for module in walk.modules:
            attributes = walk.attributes(module)
            parameters += tensors_in([tensor for _, tensor in members_of(attributes, "_parameters")])
            buffers += list(tensors_in([tensor for _, tensor in members_of(attributes, "_buffers")]))
        for optimizer in walk.optimizers:
            for parameter, count in optimized_tensors(optimizer, walk.attributes(optimizer)):
                parameters.append(parameter)
                states[id(parameter)] = max(count, states.get(id(parameter), 0))
        # A leaf that has a gradient is trained too, even if it is in no module or optimizer.
        parameters += [one for one in found if tensors.needs_gradient(one) and tensors.gradient_of(one) is not None]
        self._parameters = {id(parameter): parameter for parameter in parameters}
        for key, parameter in self._parameters.items():
            size = self._give_role(parameter, PARAMETERS)
            census.largest_parameter_bytes = max(census.largest_parameter_bytes, size)
            if tensors.needs_gradient(parameter) and (key in states or not states):
                census.trainable_bytes += size
                census.optimizer_bytes += size * states.get(key, 0)
        for buffer in buffers:
            self._give_role(buffer, PARAMETERS)
        for optimizer in walk.optimizers:
            for state in tensors_in(walk.attributes(optimizer).get("state")):
                self._give_role(state, OPTIMIZER_STATE)
        for parameter in self._parameters.values():
            if (gradient := tensors.gradient_of(parameter)) is not None:
                self._give_role(gradient, GRADIENTS)
        census.has_optimizer = bool(walk.optimizers)
        census.modules = module_tree(walk.modules, walk.attributes)

    def _share_out(self, keepers: list[Keeper], with_graphs: bool) -> None:
        """Give each block that has no reference yet to the keeper that holds the most."""
        claims = []
        # Of equal claims, a container's or an attribute's comes before that of a variable, which only passes by.
        for keeper in sorted(keepers, key=lambda keeper: (keeper.kind == TENSOR, keeper.name.isidentifier())):
            held = list(keeper.tensors.values())
            gradients = [gradient for gradient in map(tensors.gradient_of, held) if gradient is not None]
            blocks = {address for tensor in (*held, *gradients) for address, _ in self._blocks_of(tensor)}
            is_stale = keeper.kind in (ERROR, CYCLE)
            through_graph = self._saved_for(held, is_stale) if with_graphs else set()
            blocks = {at for at in blocks | through_graph if self._roles.get(at) not in MODEL_STATE} - self._owned
            count = sum(bool(self._blocks_of(tensor)) for tensor in held)
            claims.append((keeper, blocks, count, bool(through_graph & blocks)))
        for keeper, blocks, count, has_graph in sorted(claims, key=lambda claim: -self._bytes(claim[1])):
            if blocks := blocks - self._owned:
                self._owned |= blocks
                if keeper.kind in (ERROR, CYCLE):
                    self._roles.update(dict.fromkeys(blocks, OTHER))
                reference = Reference(keeper.name, keeper.kind, count, sorted(blocks), has_graph, keeper.function)
                self._census.references.append(reference)

    def _saved_for(self, held: list[Any], is_stale: bool) -> set[int]:
        """The blocks that the graphs of these tensors keep, and that no graph before them did."""
        blocks: set[int] = set()
        with_graph = [tensor for tensor in held if tensors.gradient_function(tensor) is not None]
        for node in tensors.graph_nodes(list(map(tensors.gradient_function, with_graph)), self._nodes):
            if time.monotonic() > self._deadline:
                break
            if (leaf := tensors.leaf_of(node)) is not None:
                self._in_graphs.add(id(leaf))
            for _, saved in tensors.saved_by(node):
                blocks.update(at for at, size in self._blocks_of(saved) if size * _SLICE_RATIO >= self._sizes[at])
        if not is_stale:
            for address in (*blocks, *(at for tensor in with_graph for at, _ in self._blocks_of(tensor))):
                self._roles.setdefault(address, ACTIVATIONS)
        return blocks

    def _describe_running_module(self, frames: Sequence[FrameType], with_graphs: bool) -> None:
        calls = [frame for frame in frames if frame.f_code.co_name == "_call_impl"]
        if calls and is_a(module := frame_variables(calls[-1]).get("self"), nn.Module):
            self._census.in_eval_mode = self._walk.attributes(module).get("training") is False
            trainable = {id(one) for one in parameters_in(module, self._walk.attributes) if tensors.needs_gradient(one)}
            if with_graphs and (used := trainable & self._in_graphs):
                self._census.forward_progress = len(used) / len(trainable)

    def _walk_errors(self, own_id: int | None) -> list[Keeper]:
        walk = self._walk
        named: list[tuple[object, str]] = [(vars(sys).get("last_value"), "sys.last_value")]
        named += [(error, path.name) for error, path in walk.errors]
        handled = sys._current_exceptions().values()
        named += [(error, "sys.exception()") for error in handled]
        keepers = []
        for error, name in named:
            if id(error) == own_id and is_a(error, BaseException):
                walk.seen[id(error)] = error
                error = BaseException.__dict__["__context__"].__get__(error)
            walk.add(error, walk.under(name, ERROR))
            keepers += walk.run(self._deadline)
        return keepers

    def _find_dead_cycles(self, with_graphs: bool) -> None:
        """No walk from the job reaches garbage, so this goes the other way: from a tensor up to what refers to it."""
        lost = all_plain_tensors(self._deadline) if self._much_is_unexplained() else []
        sizes = {id(tensor): self._bytes(self._unexplained(tensor)) for tensor in lost}
        lost = sorted(
            (tensor for tensor in lost if sizes[id(tensor)]),
            key=lambda tensor: (is_a(tensor, nn.Parameter), sizes[id(tensor)]),
        )
        searches = 0
        while lost and searches < _SEARCHES_FOR_CYCLES and self._much_is_unexplained():
            if not self._unexplained(lost[-1]):
                lost.pop()
                continue
            searches += 1
            if found := dead_cycle_holding(lost, self._walk.seen, self._deadline):
                path = self._walk.under(found.cycle.loop, CYCLE)
                for item in (*found.members, *instances_like(found.members, self._deadline)):
                    self._walk.add(item, path)
                self._share_out(self._walk.run(self._deadline), with_graphs)

    def _unexplained(self, tensor: object) -> list[int]:
        return [at for at, _ in self._blocks_of(tensor) if at not in self._owned and at not in self._roles]

    def _much_is_unexplained(self) -> bool:
        sizes = [size for at, size in self._sizes.items() if at not in self._owned and at not in self._roles]
        unexplained = sum(sizes) - sum([size for size in sizes if size in WORKSPACE_SIZES][:THREADS_WITH_WORKSPACES])
        return unexplained > _NOTABLE_SHARE * sum(self._sizes.values()) and time.monotonic() < self._deadline

    def _bytes(self, addresses: Iterable[int]) -> int:
        return sum(self._sizes[address] for address in addresses)

    def _finish(self) -> Census:
        roles = defaultdict(list)
        for address, role in self._roles.items():
            roles[role].append(address)
        self._census.roles = dict(roles)
        self._census.references.sort(key=lambda reference: -self._bytes(reference.blocks))
        del self._census.references[_MAX_REFERENCES:]
        return self._census
