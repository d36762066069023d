"""A training step that is replayed as CUDA graphs."""

from torch import Size, Tensor

from ..data.fields import Batch
from ..graphs import Graph
from .step import Step, split_batch


class GraphedStep(Step):
    """One graph is a pass, and the other the update. So passes can add up, and processes can talk between the two.

    Recording runs both a few times, and so changes the training state. A pass of another shape, such as another
    aspect bucket's, gets a graph of its own when it first comes.
    """

    def __init__(self, plain: Step, example: Batch) -> None:
        super().__init__(plain.state, plain.state.model, plain.objective, plain.runtime, plain.passes)
        self.state.optimizer.zero_gradients()  # the graphs will use these very tensors
        self.pass_graphs: dict[tuple[Size, ...], Graph] = {}
        self.pass_graph(split_batch(example, self.passes)[0])
        self.update_graph = Graph(self.state.apply_gradients, {}, self.runtime.device)

    def pass_graph(self, part: Batch) -> Graph:
        shapes = tuple(value.shape for value in part.values())
        if shapes not in self.pass_graphs:
            self.pass_graphs[shapes] = Graph(self.backward, part, self.runtime.device)
        return self.pass_graphs[shapes]

    def compute_gradients(self, batch: Batch) -> Tensor:
        parts = split_batch(batch, self.passes)
        graph = self.pass_graph(parts[0])  # first, since recording adds to the gradients
        self.state.optimizer.zero_gradients()
        first, *rest = (graph(**part) for part in parts)
        return sum(rest, first)

    def share_gradients(self) -> None:
        self.runtime.average(self.state.optimizer.gradients())

    def apply_gradients(self) -> Tensor:
        return self.update_graph()
