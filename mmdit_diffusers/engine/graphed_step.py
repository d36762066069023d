"""A training step that is replayed as CUDA graphs."""

from torch import Tensor

from ..data.fields import Batch
from ..graphs import Graph
from .step import Step, split_batch


class GraphedStep(Step):
    """One graph is a pass, and the other the update. So passes can add up, and processes can talk between the two.

    Recording runs both a few times, and so changes the training state.
    """

    def __init__(self, plain: Step, example: Batch) -> None:
        super().__init__(plain.state, plain.state.model, plain.objective, plain.runtime, plain.passes)
        self.state.optimizer.zero_gradients()  # the graphs will use these very tensors
        self.pass_graph = Graph(self.backward, split_batch(example, self.passes)[0], self.runtime.device)
        self.update_graph = Graph(self.state.apply_gradients, {}, self.runtime.device)

    def compute_gradients(self, batch: Batch) -> Tensor:
        self.state.optimizer.zero_gradients()
        first, *rest = (self.pass_graph(**part) for part in split_batch(batch, self.passes))
        return sum(rest, first)

    def share_gradients(self) -> None:
        self.runtime.average(self.state.optimizer.gradients())

    def apply_gradients(self) -> Tensor:
        return self.update_graph()
