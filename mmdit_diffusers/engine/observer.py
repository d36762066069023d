"""Everything that a run does besides training. All processes call each method, and the first does most of the work."""

from collections.abc import Callable
from dataclasses import dataclass

from ..hub.backups import Backups
from ..hub.uploads import Uploads
from ..storage import Json
from ..tasks.trained import Trained
from .gathering import Gatherer
from .monitor import Monitor
from .saving import Saver
from .state import TrainState
from .step import StepReport
from .validation import Validation
from .watch import Verdict, Watch


@dataclass
class RunObserver:
    state: TrainState
    places_in_data: Callable[[], list[dict[str, Json]]]  # of all processes
    gatherer: Gatherer
    monitor: Monitor
    validation: Validation | None
    watch: Watch | None
    saver: Saver
    uploads: Uploads
    backups: Backups

    def advance(self) -> None:
        self.monitor.advance()

    def record(self, report: StepReport) -> None:
        self.monitor.record(report)

    def validate(self) -> None:
        def measure(trained: Trained) -> None:
            assert self.validation is not None
            self.monitor.record_validation(self.validation.measure(trained))

        self.gatherer.on_main(measure)

    def check_copies(self) -> None:
        """Only a model that passes is kept, for the run to fall back on."""

        def judge(trained: Trained) -> Verdict:
            assert self.watch is not None
            return self.watch.judge(trained)

        progress = self.state.progress
        verdict = self.gatherer.on_main(judge)
        if verdict is Verdict.PASSES:
            self.state.keep()
            progress.kept_step = progress.step
        elif verdict is Verdict.COPIES:
            progress.copying_step = progress.step
        else:
            self.monitor.display.note(f"No check for copies at step {progress.step}: the samples are not finite.")

    def save(self, finished: bool, in_a_hurry: bool) -> None:
        self.state.progress.sources = self.places_in_data()
        checkpoint = self.saver.save(finished, in_a_hurry)
        if not finished and not in_a_hurry:  # the last one goes up after the loop
            self.uploads.offer(checkpoint)
            self.backups.offer(checkpoint)
