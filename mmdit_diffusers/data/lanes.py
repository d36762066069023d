"""A lane reads one shard of a stream after another, without end, and decodes it in a process of its own."""

import itertools
import multiprocessing
import queue
import signal
import tarfile
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .decoder import Decoder, Sample
from .listing import unzip
from .records import Cell, Part, Record
from .workers import forks_processes, start_process

SHARD_STREAM = 3  # of random numbers, beside those of draws.py
DAMAGE_ATTEMPTS = 3  # a download that was cut looks like a damaged file, until it is tried again
PAUSES = (0, 0.5, 1, 2, 4, 8, 15, 30, *[60] * 9)  # in seconds, between attempts to connect
DAMAGE = (tarfile.TarError, zlib.error, EOFError, ValueError)
MOST_RESTARTS = 3
MOST_SKIPS_A_PARCEL = 10_000
DAMAGED = "is a damaged shard"


class Position(NamedTuple):
    turn: int  # in the endless order of shards, of which each lane takes its share
    record: int = 0  # the next one, in that shard


class Parcel(NamedTuple):
    """Samples for one batch, and all that was skipped on the way."""

    stored: dict[str, bytes]  # by file of the cache
    sources: list[str]
    values: list[str]
    cells: list[tuple[Cell, ...]]
    skipped: list[str]
    end: Position


def is_damage(error: BaseException) -> bool:
    """Rather than a failure to connect or to read."""
    return isinstance(error.__cause__ or error, DAMAGE)


def is_gone(error: BaseException) -> bool:
    """fsspec also says so of a server that it cannot reach, but then with the client's error as the cause."""
    missing = error.__cause__
    return isinstance(missing, FileNotFoundError | PermissionError) and missing.__cause__ is None


def persistently(part: Part, first: int) -> Iterator[Record]:
    """A part's records from `first` on, whatever happens to the connection. Damage ends them with a problem."""
    failures = 0
    while True:
        try:
            for record in itertools.islice(part.records(), first, None):
                first += 1
                failures = 0
                yield record
            return
        except Exception as error:  # each client has its own kinds
            failures += 1
            if is_damage(error) and failures >= DAMAGE_ATTEMPTS:
                yield Record(part.name, problem=f"{DAMAGED}, so all after its sample {first:,} is lost: {error}")
                return
            if failures > len(PAUSES) or (is_gone(error) and failures >= DAMAGE_ATTEMPTS):
                raise UserError(f"Gave up on {part.name}: {error}. Run the same command to carry on.") from error
        time.sleep(PAUSES[failures - 1])


@dataclass(frozen=True)
class Route:
    """What all lanes of all processes have in common."""

    parts: Sequence[Part]
    decoder: Decoder
    class_names: Collection[str] | None
    seed: int
    lanes: int
    parcel_length: int

    @property
    def strands(self) -> int:
        """With fewer shards than lanes, several read the same one, and each takes its share of the records."""
        return -(-self.lanes // len(self.parts))

    def records(self, start: Position) -> Iterator[tuple[Record, Position]]:
        for turn in itertools.count(start.turn, self.lanes):
            visit, strand = divmod(turn, self.strands)
            epoch, place = divmod(visit, len(self.parts))
            part = self.parts[
                np.random.default_rng([self.seed, SHARD_STREAM, epoch]).permutation(len(self.parts))[place]
            ]
            first = start.record if turn == start.turn else 0
            for index, record in enumerate(persistently(part, first), first):
                if index % self.strands == strand or record.source == part.name:
                    yield record, Position(turn, index + 1)
            yield Record(""), Position(turn + self.lanes)  # so that a lane with nothing to read is noticed

    def sample(self, record: Record) -> Sample:
        record = unzip(record)
        if record.problem:
            raise UserError(record.problem)
        if self.class_names is not None and record.label not in self.class_names:
            raise UserError(
                f"has the class {record.label!r}, which the first samples lack; list all with --class_names"
            )
        return self.decoder.sample(record)

    def parcels(self, start: Position) -> Iterator[Parcel]:
        samples: list[tuple[Record, Sample]] = []
        skipped: list[str] = []
        fruitful_turn = start.turn
        for record, end in self.records(start):
            if not record.source:
                if end.turn - fruitful_turn > 20 * self.lanes * len(self.parts):
                    raise UserError(
                        "The stream has too few usable samples for this many processes; leave --streaming out."
                    )
                continue
            try:
                samples.append((record, self.sample(record)))
                fruitful_turn = end.turn
            except UserError as error:
                skipped.append(f"{record.source!r} {error}")
            if len(skipped) > MOST_SKIPS_A_PARCEL:
                raise UserError(f"Almost nothing in a part of the stream is usable: {skipped[-1]}.")
            if len(samples) == self.parcel_length:
                records = [record for record, _ in samples]
                stored = {
                    file: b"".join(sample.stored[file] for _, sample in samples) for file in self.decoder.sample_bytes
                }
                values = [record.label or record.caption or "" for record in records]
                yield Parcel(
                    stored,
                    [record.source for record in records],
                    values,
                    [record.cells for record in records],
                    skipped,
                    end,
                )
                samples = []
                skipped = []


def produce(route: Route, start: Position, send: Callable[[Parcel | Exception], None]) -> None:
    try:
        for parcel in route.parcels(start):
            send(parcel)
    except UserError as error:
        send(UserError(str(error)))


def produce_apart(route: Route, start: Position, pipe: Connection) -> None:
    start_process()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the run's own handler would only take note
    produce(route, start, pipe.send)


class Closed(Exception):
    """The lane's parcels are no longer wanted."""


class Lane:
    """Keeps up to `depth` parcels ready. Where processes are not forked, its thread does the work itself."""

    def __init__(self, route: Route, start: Position, depth: int) -> None:
        self.route = route
        self.position = start
        self.ready: queue.Queue[Parcel | Exception] = queue.Queue(depth)
        self.is_closed = False
        self.process: multiprocessing.process.BaseProcess | None = None
        if forks_processes():
            self.fork()

    def fork(self) -> None:
        self.pipe, far_end = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.Process(
            target=produce_apart, args=(self.route, self.position, far_end), daemon=True
        )
        self.process.start()
        far_end.close()

    def start(self) -> None:
        """Once all lanes have forked, which is safer without threads."""
        threading.Thread(target=self.run, daemon=True).start()

    def put(self, item: Parcel | Exception) -> None:
        self.ready.put(item)
        if self.is_closed or isinstance(item, Exception):
            raise Closed
        self.position = item.end

    def run(self) -> None:
        try:
            if self.process:
                self.receive()
            else:
                produce(self.route, self.position, self.put)
        except Closed:
            pass
        except Exception as error:  # for the thread that waits
            self.ready.put(error)

    def receive(self) -> None:
        """A process that has died, of a signal or of an image, is started again where it was."""
        deaths = 0
        while deaths < MOST_RESTARTS:
            try:
                self.put(self.pipe.recv())
                deaths = 0
            except (EOFError, OSError):
                time.sleep(1)  # the run itself may be ending
                if self.is_closed or not threading.main_thread().is_alive():
                    return
                deaths += 1
                self.fork()
        raise UserError(
            f"A decoder keeps crashing or running out of memory, after sample {self.position.record:,} of a shard."
        )

    def get(self) -> Parcel:
        item = self.ready.get()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        self.is_closed = True
        if self.process:
            self.process.kill()
            self.process.join()
        while not self.ready.empty():  # which frees its thread
            self.ready.get()
