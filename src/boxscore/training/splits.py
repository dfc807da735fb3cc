"""A worker's access to `train` and `val`, which are cached or streamed. A backend supplies the blocks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.failures import OUT_OF_MEMORY, UNAVAILABLE
from boxscore.errors import BoxscoreError
from boxscore.training.blocks import Block, DecodeImages, Partition
from boxscore.training.job import EmitEvent, TrainingJob

if TYPE_CHECKING:
    from boxscore.training.collectives import DistributedContext

ReadPass = Callable[[], Iterable[pa.Table]]
"""Starts one pass over a split's decoded blocks: all of them if it is cached, or else this rank's shard."""


@dataclass(frozen=True)
class CachedSplit:
    """Every rank holds all `blocks`."""

    partition: Partition
    blocks: list[Block]

    def __iter__(self) -> Iterator[Block]:
        """Yield the blocks in manifest order, independently of the other ranks."""
        return iter(self.blocks)

    def iter_shard(self, context: "DistributedContext") -> Iterator[Block]:
        """Yield this rank's part of one pass. All ranks must call this together."""
        return iter(self.blocks[context.rank :: context.world_size])


@dataclass(frozen=True)
class StreamedSplit:
    """Each pass decodes the images again. The methods are those of `CachedSplit`."""

    partition: Partition
    read_pass: ReadPass
    decode: DecodeImages
    open_blocks: Callable[[Iterable[pa.Table]], Iterator[Block]]

    def __iter__(self) -> Iterator[Block]:
        return self.open_blocks(map(self.decode, self.partition.blocks))

    def iter_shard(self, context: "DistributedContext") -> Iterator[Block]:
        return self.open_blocks(self.read_pass())


Split = CachedSplit | StreamedSplit


class Splits(NamedTuple):
    train: Split
    val: Split

    @property
    def image_count(self) -> int:
        return self.train.partition.image_count + self.val.partition.image_count


def open_splits(
    job: TrainingJob, partitions: list[Partition], readers: list[ReadPass], emit_event: EmitEvent
) -> Splits:
    """Open `train` and `val`, given the partition and the reader of each."""
    image_count = sum(partition.image_count for partition in partitions)
    open_blocks = partial(_open_blocks, job, emit_event, image_count, set())
    decode = DecodeImages(job.root, job.config.resize)
    train, val = (
        CachedSplit(partition, [*open_blocks(read_pass())])
        if job.is_cached
        else StreamedSplit(partition, read_pass, decode, open_blocks)
        for partition, read_pass in zip(partitions, readers, strict=True)
    )
    return Splits(train, val)


def _open_blocks(
    job: TrainingJob, emit_event: EmitEvent, image_count: int, skipped: set[str], tables: Iterable[pa.Table]
) -> Iterator[Block]:
    """Yield `tables` without the images that failed to load. Emit a `Problem` for each new one."""
    for table in tables:
        is_failed = table["failure"].is_valid()
        for row in table.select(["image", "failure"]).filter(is_failed).to_pylist():
            image, kind, message = row["image"], row["failure"]["kind"], row["failure"]["message"]
            description = f"{job.root.get_uri(image)}: {message}"
            if kind in (UNAVAILABLE, OUT_OF_MEMORY):  # says nothing about this image
                raise OSError(f"Cannot read {description}. Run the command again.")
            if image not in skipped:
                skipped.add(image)
                emit_event(Problem(image, kind, "skipped", f"during training: {message}"))
            if len(skipped) > job.max_error_rate * image_count:
                raise BoxscoreError(
                    f"{len(skipped):,} of {image_count:,} images became unreadable during training, which "
                    f"exceeds --max-error-rate={job.max_error_rate:g}. The last is {description}"
                )
        if table["failure"].null_count < len(table):
            table = table.filter(table["failure"].is_null())
        if len(table):
            yield Block(table, job.config.resize, job.config.classes)
