"""What a job records about its GPU memory, for a snapshot's context and the `memory` table. Only names and sizes."""

from typing import Annotated

from msgspec import Meta, Struct

Whole = Annotated[int, Meta(ge=0, le=1 << 62)]
Index = Annotated[int, Meta(ge=-1, le=1 << 31)]
"""A position in a list, or -1 for none."""
Share = Annotated[float, Meta(ge=0, le=1)]
Shape = list[Whole]

PARAMETERS, GRADIENTS, OPTIMIZER_STATE = "parameters", "gradients", "optimizer"
ACTIVATIONS, TEMPORARIES, OTHER = "activations", "temporaries", "other"
CATEGORIES = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, TEMPORARIES, OTHER)
MODEL_STATE = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE)

TENSOR, ERROR, CYCLE = "tensor", "error", "cycle"
"""The kinds of `Reference` that are no container. A container's kind is the name of its type, such as "list"."""

MEMORY_TABLE = "memory"


class Reference(Struct):
    """A variable, attribute or other object of the job that keeps blocks of GPU memory alive."""

    name: str
    """As the user would write it, such as `self.outputs`. For a cycle, its chain of references."""
    kind: str
    tensors: Whole
    blocks: list[Whole]
    """The addresses of the blocks that it keeps. No block has two references."""
    has_graph: bool = False
    """Some of them are kept through an autograd graph."""
    function: str | None = None
    """Where the name holds, unless in the user's running code: a library's function, or a class of the user's."""


class ModuleEntry(Struct):
    """One module of a model, standing for all its numbered siblings of the same class."""

    path: str
    """Such as `blocks.*.attn`, or empty for a whole model."""
    kind: str
    parent: Index
    forward: tuple[str, Whole, Whole] | None
    """The file, first line and last line of its `forward`; None for a container that has none."""
    named_on: list[Whole] = []
    """The lines of its parent's class that name it, where siblings share its `forward`."""


class Census(Struct):
    """What a walk through the job's objects found on one device."""

    roles: dict[str, list[Whole]] = {}
    """The addresses of blocks, by category."""
    references: list[Reference] = []
    modules: list[ModuleEntry] = []
    trainable_bytes: Whole = 0
    largest_parameter_bytes: Whole = 0
    optimizer_bytes: Whole = 0
    """The size that the optimizers' state has once they have all stepped, as far as their classes are known."""
    has_optimizer: bool = False
    in_eval_mode: bool = False
    """Whether the running module, if there is one, is in evaluation mode."""
    forward_progress: Share = 1.0
    """The share of the running module's trainable tensors that its forward pass has used so far."""


class Life(Struct, array_like=True):
    """One allocation of an inspected step. Positions count the step's allocator events."""

    size: Whole
    born: Index
    """-1 if it is older than the step."""
    freed: Index
    """-1 if it outlives the step."""
    address: Whole
    stack: Index
    phase: str | None
    category: str
    batch_power: Annotated[int, Meta(ge=0, le=2)]
    """Its size is proportional to the batch size raised to this power."""
    scratch: Whole = 0
    """What a kernel does without at this batch size, and takes in proportion at a larger one."""


class StepProfile(Struct):
    """Every allocation that was alive at some time in one inspected step."""

    stage: str
    step: Whole
    device: Whole
    batch_shape: Shape | None
    """That of the step's largest batch."""
    events: Whole
    lives: list[Life]
    frames: list[tuple[str, Whole, str]]
    stacks: list[list[Whole]]
    """Positions in `frames`, innermost first."""
    modules: list[str | None]
    """For each stack, the module that it runs in."""
    backward_end: Index
    """Where the last backward pass ended."""
    float32_share: Share
    """Of the bytes that were saved for backward."""
    expandable_segments: bool


class StageLimits(Struct):
    """What all the steps of a stage so far have shown, inspected or not."""

    stage: str
    usable_bytes: Whole
    """What PyTorch can get, after other users of the device and any memory fraction."""
    peak_bytes: Whole
    """The allocator's peak, if a step of this stage raised it after the first was inspected, or else 0."""
    largest_shape: Shape | None


class MemoryRow(Struct, omit_defaults=True):
    """A row of the `memory` table. A later row replaces an earlier one of the same kind and stage."""

    profile: StepProfile | None = None
    limits: StageLimits | None = None


class EarlierSteps(Struct):
    """What the steps before a failure showed."""

    profile: StepProfile | None = None
    """The latest inspected step of the failing stage."""
    first_usable_bytes: Whole | None = None
    """What PyTorch could get after the first step."""
    steps_since_totals: Whole = 0
    """How many steps have ended since the allocator's totals were last read."""
    last_allocated_bytes: Whole | None = None
    history_covers_step: bool = True
    """False if some of the failing step, or of the time since the last step, is missing from the history."""
    shape: Shape | None = None
    """That of the failing step's largest batch."""
    usual_shape: Shape | None = None
    largest_shape: Shape | None = None
