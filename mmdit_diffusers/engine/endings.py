"""What a run says when it is over."""

from collections.abc import Iterator
from pathlib import Path

from ..pipeline_mmdit import MOST_COPIES, copies_too_much, folder_copies
from .budget import Budget, Progress

REMEDIES = "More pictures would allow a longer run, and so would several to each caption or class"


def early_ending(budget: Budget, progress: Progress) -> str | None:
    """Why the run is over, if it ended itself."""
    if budget.is_ended_by_copies(progress) and progress.falls_back:
        reason = (
            f"It began to copy its training images, so it stopped, and keeps the model of step {progress.kept_step:,}"
        )
    elif budget.is_ended_by_copies(progress):
        reason = "It copied its training images from the first check on, so it stopped"
    elif budget.is_ended_by_passes(progress):
        reason = "It stopped there because more training on so few images would only teach it to copy them"
    else:
        return None
    return f"{reason}. {REMEDIES}; --allow_copies trains on."


def copies_lines(folder: Path, allow_copies: bool) -> Iterator[str]:
    copies = folder_copies(folder)
    if not copies or copies["share"] is None:
        return
    yield f"Copies of training images: {copies['share']:.1%} of {copies['samples']:,} samples."
    if copies_too_much(copies["share"]) and not allow_copies:
        yield f"That is over {MOST_COPIES:.0%}, so it will not be made public without --allow_copies."
