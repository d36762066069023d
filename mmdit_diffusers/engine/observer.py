"""Everything that a run does besides training."""

from dataclasses import dataclass

from ..hub.uploads import Uploads
from .monitor import Monitor
from .runtime import Runtime
from .saving import Saver
from .state import TrainState
from .step import StepReport
from .validation import Validation
from .watch import Verdict, Watch


@dataclass
class RunObserver:
    runtime: Runtime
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

    def check_copies(self) -> None:
        """Only a model that passes is kept, for the run to fall back on."""

        def judge() -> Verdict:
            assert self.watch is not None
            return self.watch.judge(self.state.trained())

        progress = self.state.progress
        verdict = self.runtime.on_main(judge)
        if verdict is Verdict.PASSES:
            self.state.keep()
            progress.kept_step = progress.step
        elif verdict is Verdict.COPIES:
            progress.copying_step = progress.step
        else:
            self.monitor.display.note(f"No check for copies at step {progress.step}: the samples are not finite.")

    def save(self, finished: bool, in_a_hurry: bool) -> None:
        checkpoint = self.saver.save(finished, in_a_hurry)
        if not finished and not in_a_hurry:  # the last one is pushed from the run's folder
            self.uploads.offer(checkpoint)
