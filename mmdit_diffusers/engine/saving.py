"""What a checkpoint holds besides the training state: the model that users load, its pictures and its card."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..hardware import is_out_of_memory
from ..hub import card
from ..pipeline_mmdit import Copies
from ..storage import PARTIAL, atomically, rename
from ..tasks import Task
from ..tasks.preview import Preview
from ..tasks.trained import Trained
from . import state_files
from .copy_check import CopyCheck
from .gathering import Gatherer
from .monitor import Monitor, plot_losses
from .provenance import Provenance
from .run_folder import RunFolder
from .runtime import Runtime
from .state import TrainState


@dataclass
class Saver:
    task: Task
    state: TrainState
    runtime: Runtime
    gatherer: Gatherer
    folder: RunFolder
    provenance: Provenance
    monitor: Monitor
    copy_check: CopyCheck | None  # a model that is meant to give its input back has none, and no public samples
    previews: bool

    def save(self, is_final: bool, in_a_hurry: bool) -> Path:
        """All processes call this. After a signal there are only seconds left, and none for drawing."""
        self.state.progress.scaler = self.state.scaler.state_dict()
        try:
            if self.state.sharding:
                self.runtime.on_each(self.stage_shards)
            return self.gatherer.on_main(lambda trained: self.write_checkpoint(trained, is_final, in_a_hurry))
        finally:
            if self.state.sharding and self.runtime.is_main:
                shutil.rmtree(self.staged_shards, ignore_errors=True)

    @property
    def staged_shards(self) -> Path:
        return self.folder.path / f"{PARTIAL}shards"

    def stage_shards(self) -> None:
        """They join the checkpoint only once every process has written its own."""
        assert self.state.sharding is not None
        self.state.optimizer.drop_gradients()  # which makes room
        if writers := self.state.sharding.writers:
            try:
                state_files.write_shards(self.state.tensors(), self.staged_shards, writers)
            except OSError as error:
                raise self.folder.not_saved(self.state.progress.step, error) from error

    def write_checkpoint(self, trained: Trained, is_final: bool, in_a_hurry: bool) -> Path:
        progress = self.state.progress
        copies = Copies(share=None, samples=0) if self.copy_check else None
        public_preview = None
        if not in_a_hurry:
            with self.saving_regardless():
                copies, public_preview = self.draw(trained, is_final)

        def write(target: Path) -> None:
            self.task.export(trained, target, self.provenance.record(progress, copies))
            if progress.losses and not in_a_hurry:
                plot_losses(progress, target / card.LOSS_PLOT)
            if public_preview:
                public_preview.picture().save(target / card.SAMPLES)
            card.write_card(target)
            if self.state.sharding:
                rename(self.staged_shards, target / state_files.SHARDS)
            else:
                state_files.write_whole(self.state.tensors(), target)

        checkpoint = self.folder.save(progress, write)
        self.folder.publish(checkpoint, progress.step)
        return checkpoint

    def draw(self, trained: Trained, is_final: bool) -> tuple[Copies | None, Preview | None]:
        """The share of copies, and the part of the preview that may go into the card."""
        step = self.state.progress.step
        preview = None
        if self.previews:
            preview = self.task.preview(trained)
            self.show(preview)
        copies = None
        public_preview = None
        trained_images = step * self.folder.run.recipe.batching.batch_size
        if self.copy_check and ((self.task.draws_slowly and not is_final) or self.copy_check.is_blind(trained_images)):
            copies = Copies(share=None, samples=0)
        elif self.copy_check:
            count = self.copy_check.sample_count(trained_images, is_final)
            copies = self.copy_check.measure(trained, count, preview)
            self.state.progress.copies = copies["share"]
            if preview and self.task.draws_new_pictures:
                public_preview = self.copy_check.fit_to_publish(preview, copies)
        if preview:
            self.monitor.log_preview(preview, public_preview)
        return copies, public_preview

    def show(self, preview: Preview) -> None:
        picture = preview.picture()
        self.monitor.display.show_preview(picture)
        with self.saving_regardless(), atomically(self.folder.preview_path(self.state.progress.step)) as partial:
            picture.save(partial, "png")

    @contextlib.contextmanager
    def saving_regardless(self) -> Iterator[None]:
        """No picture is worth a checkpoint."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, FloatingPointError | OSError) and not is_out_of_memory(error):
                raise
            self.monitor.display.note(f"No samples at step {self.state.progress.step}: {error}")
