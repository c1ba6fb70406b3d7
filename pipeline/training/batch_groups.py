"""Groups an epoch's batches, so that one Lightning step runs several of them."""

import math
from collections.abc import Iterator
from itertools import islice

from capsnet.module import BatchGroup
from pipeline.data.batches import Batches

MAX_GROUP_SIZE = 32
MAX_GROUP_VALUES = 2**24  # tensor elements of a group's images, all in memory at once


class BatchGroups:
    """Iterates over `batches` in groups of up to `max_group_size`, fewer for large images."""

    def __init__(self, batches: Batches, max_group_size: int) -> None:
        batch_values = math.prod(batches.data.shape) * batches.batch_size
        self.batches = batches
        self.group_size = max(1, min(max_group_size, MAX_GROUP_VALUES // batch_values))

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / self.group_size)

    def __iter__(self) -> Iterator[BatchGroup]:
        iterator = iter(self.batches)
        batch_count = len(self.batches)
        for start_index in range(0, batch_count, self.group_size):
            yield BatchGroup(list(islice(iterator, self.group_size)), start_index, batch_count)
