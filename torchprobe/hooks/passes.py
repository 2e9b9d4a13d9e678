"""What has been seen of the passes that DataLoaders make over their datasets. A dataset is known by its id."""

from typing import Any

from torchprobe.common.torch_private import loader_batch_sampler
from torchprobe.recording.batches import certain_length, note_epoch_start
from torchprobe.recording.open_step import OpenStep

_MAX_DATASETS = 64


class Passes:
    def __init__(self) -> None:
        self.lengths: dict[int, int | None] = {}
        """The batches expected in a pass. The fetch after the last one only ends the pass, so it begins no step."""
        self.batch_sizes: dict[int | None, int | None] = {}
        self.trained_on: set[int] = set()
        self.evaluating_iterator: int | None = None
        """The id of an iterator whose batches have turned out to be only evaluated."""

    def note_start(self, dataset: int, iterator: Any, step: OpenStep) -> None:
        length = certain_length(loader_batch_sampler(iterator)) or self.lengths.get(dataset)
        self.note_length(dataset, length)
        self.batch_sizes[dataset] = note_epoch_start(step, iterator)

    def note_length(self, dataset: int, length: int | None) -> None:
        self.lengths.pop(dataset, None)  # so that it becomes the newest
        self.lengths[dataset] = length or None
        if len(self.lengths) > _MAX_DATASETS:
            oldest = next(iter(self.lengths))
            del self.lengths[oldest]
            self.batch_sizes.pop(oldest, None)
            self.trained_on.discard(oldest)
