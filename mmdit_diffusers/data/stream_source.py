"""Batches from a stream. Samples are shuffled within windows, so a checkpoint need only say where its window began."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
import torch

from ..errors import UserError
from ..storage import Json
from .draws import WINDOW_STREAM, Draws
from .fields import Batch
from .lanes import DAMAGED, Lane, Position, Route
from .source import BatchSource, Further, Samples

MOST_LANES = 8  # for each process
WINDOW_SAMPLES = 16_384
WINDOW_BYTES = 256 << 20
NAMED_SKIPS = 20
LEAST_FOR_SHARE = 1000  # samples, before the share of skipped ones counts

logger = logging.getLogger(__name__)


@dataclass
class Place:
    """Where one process is in the stream."""

    positions: list[Position]  # of its lanes, as the window began
    lanes: int  # of all processes
    window: int = 0
    taken: int = 0  # batches of that window
    seen: int = 0  # samples before it,
    skipped: int = 0  # and those that could not be used
    named: list[str] = field(default_factory=list)


class StreamSource:
    """This process's share of each global batch. `source_for` makes batches of given samples."""

    def __init__(self, first: Samples, source_for: Callable[[Samples], BatchSource], rank: int, processes: int) -> None:
        assert first.further is not None
        self.further: Further = first.further
        self.source_for = source_for
        self.first = source_for(first)
        self.share = self.first.share
        self.rank = rank
        self.processes = processes
        stream = self.further.stream
        self.own_lanes = max(1, min(MOST_LANES, len(stream.parts) // processes))
        classes = set(stream.class_names) if stream.class_names else None
        lanes = self.own_lanes * processes
        self.route = Route(stream.parts, stream.decoder, classes, self.first.seed, lanes, len(self.share))
        self.place = self.place_at(0)
        most = min(WINDOW_SAMPLES, WINDOW_BYTES // sum(stream.decoder.sample_bytes.values()), stream.count // processes)
        self.most_rounds = max(1, most // (len(self.share) * self.own_lanes))

    def place_at(self, visit: int) -> Place:
        """The start of a shard, by its place in the endless order."""
        first = visit * self.route.strands + self.rank
        positions = [Position(first + lane * self.processes) for lane in range(self.own_lanes)]
        return Place(positions, self.route.lanes)

    def state_dict(self) -> dict[str, Json]:
        return asdict(self.place)

    def load_state_dict(self, states: Sequence[Mapping[str, Json]]) -> None:
        """`states` are those of all the processes that saved the run."""
        places = [Place(**{**state, "positions": [Position(*pair) for pair in state["positions"]]}) for state in states]
        if len(places) == self.processes:
            self.place = places[self.rank]
            return
        strands = -(-places[0].lanes // len(self.route.parts))
        self.place = self.place_at(min(position.turn for place in places for position in place.positions) // strands)
        if self.rank == 0:
            logger.warning("The number of processes has changed, so the shards that were being read start again.")

    def batch(self, step: int) -> tuple[Batch, Draws]:
        """For trials: of the first samples, and without moving on."""
        return self.first.batch(step)

    def batches(self, first_step: int) -> Generator[tuple[Batch, Draws], None, None]:
        """Without end, from the state."""
        steps = itertools.count(first_step)
        with contextlib.ExitStack() as stack:
            lanes = []
            for position in self.place.positions:
                lanes.append(stack.enter_context(contextlib.closing(Lane(self.route, position, self.most_rounds))))
            for lane in lanes:
                lane.start()
            while True:
                yield from self.window_batches(lanes, steps)

    def window_batches(self, lanes: Sequence[Lane], steps: Iterator[int]) -> Iterator[tuple[Batch, Draws]]:
        place = self.place
        rounds = min(self.most_rounds, 2 ** min(place.window, 30))  # short at first, for a quick start
        parcels = [lane.get() for _ in range(rounds) for lane in lanes]
        skipped = [problem for parcel in parcels for problem in parcel.skipped]
        window = self.further.stream.window(parcels)
        count = len(window.values)
        self.report(skipped, count)
        source = self.source_for(Samples(self.further.fields(window), torch.arange(count)))
        order = np.random.default_rng([source.seed, WINDOW_STREAM, self.rank, place.window]).permutation(count)
        ends = [parcel.end for parcel in parcels[-len(lanes) :]]
        del parcels
        for rows in torch.from_numpy(order).to(source.samples.rows.device).split(len(self.share))[place.taken :]:
            batch = source.decode(next(steps), source.read_rows(rows))
            place.taken += 1
            yield batch
        place.positions = ends
        place.window += 1
        place.taken = 0
        place.seen += count
        place.skipped += len(skipped)

    def report(self, skipped: Sequence[str], count: int) -> None:
        """The first few samples are named, every damaged shard is, and the count is whenever it has doubled."""
        place = self.place
        for problem in dict.fromkeys(skipped):
            if problem not in place.named and (len(place.named) < NAMED_SKIPS or DAMAGED in problem):
                place.named.append(problem)
                logger.warning(f"Skipped: {problem}")
        total = place.skipped + len(skipped)
        read = place.seen + count + total
        if total > NAMED_SKIPS and total.bit_length() > place.skipped.bit_length():
            logger.warning(f"Skipped {total:,} of {read:,} samples so far.")
        if skipped and total > self.further.stream.max_skipped * max(read, LEAST_FOR_SHARE):
            raise UserError(
                f"Skipped {total:,} of {read:,} samples, lately {skipped[-1]}. That is too many. Mend them, or raise "
                "--max_skipped to train on the rest."
            )
