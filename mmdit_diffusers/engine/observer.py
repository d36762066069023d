"""Everything that a run does besides training."""

from dataclasses import dataclass

from ..hub.uploads import Uploads
from .monitor import Monitor
from .saving import Saver
from .state import TrainState
from .step import StepReport
from .validation import Validation
from .watch import Watch


@dataclass
class RunObserver:
    state: TrainState
    monitor: Monitor
    validation: Validation | None
    watch: Watch | None
    saver: Saver
    uploads: Uploads

    def advance(self) -> None:
        self.monitor.advance()

    def record(self, report: StepReport) -> None:
        self.monitor.record(report)

    def validate(self) -> None:
        assert self.validation is not None
        self.monitor.record_validation(self.validation.measure(self.state.trained()))

    def finds_copies(self) -> bool:
        assert self.watch is not None
        return self.watch.finds_copies()

    def save(self, finished: bool, in_a_hurry: bool) -> None:
        checkpoint = self.saver.save(finished, in_a_hurry)
        if not finished and not in_a_hurry:  # the last one is pushed from the run's folder
            self.uploads.offer(checkpoint)
