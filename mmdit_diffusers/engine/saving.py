"""What a checkpoint holds besides the training state: the model that users load, its pictures and its card."""

from dataclasses import dataclass
from pathlib import Path

from ..hardware import is_out_of_memory
from ..hub import card
from ..storage import atomically
from ..tasks import Task
from .display import Display
from .monitor import plot_losses
from .provenance import Provenance
from .run_folder import RunFolder
from .state import TrainState


@dataclass
class Saver:
    task: Task
    state: TrainState
    folder: RunFolder
    provenance: Provenance
    display: Display
    previews: bool

    def save(self, in_a_hurry: bool) -> Path:
        """After a signal there are only seconds left, and none for pictures."""
        progress = self.state.progress
        progress.scaler = self.state.scaler.state_dict()

        def export(target: Path) -> None:
            self.task.export(self.state.ema.model, target, self.provenance.record(progress))
            if progress.losses and not in_a_hurry:
                plot_losses(progress, target / card.LOSS_PLOT)
            if self.previews and not in_a_hurry:
                self.draw_preview(target)
            card.write_card(target)

        checkpoint = self.folder.save(progress, self.state.tensors(), export)
        self.folder.publish(checkpoint, progress.step)
        return checkpoint

    def draw_preview(self, target: Path) -> None:
        step = self.state.progress.step
        try:
            picture = self.task.preview(self.state.ema.model).picture()
        except (FloatingPointError, RuntimeError, MemoryError) as error:  # no picture is worth a checkpoint
            if not isinstance(error, FloatingPointError) and not is_out_of_memory(error):
                raise
            self.display.note(f"No preview at step {step}: {error}")
            return
        self.display.show_preview(picture)
        with atomically(self.folder.preview_path(step)) as partial:
            picture.save(partial, "png")
        if self.task.draws_new_pictures:
            picture.save(target / card.SAMPLES)
