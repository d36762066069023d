"""A training step that is replayed as CUDA graphs."""

from collections.abc import Callable

from torch import Size, Tensor

from ..data.fields import Batch
from ..graphs import Graph
from ..trials import reason_of
from .step import Step, split_batch


def shapes_of(batch: Batch) -> tuple[Size, ...]:
    return tuple(value.shape for value in batch.values())


class GraphedStep(Step):
    """One graph is a pass, and the other the update. So passes can add up, and processes can talk between the two.

    Recording runs both a few times, and so changes the training state. A pass of another shape, such as another
    aspect bucket's, gets a graph of its own when it first comes.
    """

    def __init__(self, plain: Step, example: Batch) -> None:
        super().__init__(plain.state, plain.state.model, plain.objective, plain.runtime, plain.passes)
        self.state.optimizer.zero_gradients()  # the graphs will use these very tensors
        part = split_batch(example, self.passes)[0]
        self.pass_graphs = {shapes_of(part): Graph(self.backward, part, self.runtime.device)}
        self.update_graph = None
        if not self.state.optimizer.needs_other_processes:  # then it is large, and launching it costs little
            self.update_graph = Graph(self.state.apply_gradients, {}, self.runtime.device)

    def pass_for(self, part: Batch) -> Callable[..., Tensor]:
        shapes = shapes_of(part)
        if self.pass_graphs and shapes not in self.pass_graphs:
            first, *_ = self.pass_graphs.values()
            try:
                self.pass_graphs[shapes] = Graph(self.backward, part, self.runtime.device, first)
            except RuntimeError as error:  # most likely for want of memory, which the other graphs hold
                self.pass_graphs.clear()
                self.runtime.say(f"Training goes on without --cuda_graph: {reason_of(error)}.")
        return self.pass_graphs.get(shapes, self.backward)

    def compute_gradients(self, batch: Batch) -> Tensor:
        parts = split_batch(batch, self.passes)
        run_pass = self.pass_for(parts[0])  # first, since recording adds to the gradients
        self.state.optimizer.zero_gradients()
        first, *rest = (run_pass(**part) for part in parts)
        return sum(rest, first)

    def share_gradients(self) -> None:
        self.runtime.average(self.state.optimizer.gradients())

    def apply_gradients(self) -> Tensor:
        return self.update_graph() if self.update_graph else super().apply_gradients()
