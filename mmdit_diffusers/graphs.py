"""CUDA graphs. A small model runs hundreds of short kernels, and launching them takes longer than running them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

WARM_UP_CALLS = 2  # compilation and the libraries' first allocations on a stream must not be recorded


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph:
    """`function`, recorded for inputs of these names and shapes. Making it runs the function a few times.

    A replay runs no Python. It reads all other tensors, such as weights, in place, and so sees their new values.
    With `beside`, it works in that graph's memory, which is safe since the output is copied at once.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        inputs: Mapping[str, Tensor],
        device: torch.device,
        beside: "Graph | None" = None,
    ) -> None:
        self.device = device
        self.inputs = {name: value.clone() for name, value in inputs.items()}
        self.graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        pool = beside.graph.pool() if beside else None
        caller = torch.cuda.current_stream(device)
        # Freed memory is used again only on the stream that it was taken on.
        self.stream: torch.cuda.Stream = beside.stream if beside else torch.cuda.Stream(device)
        stream = self.stream
        stream.wait_stream(caller)
        # Autocast's cached weights would be freed while the graph still reads them.
        uncached = torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream), uncached:
                for _ in range(WARM_UP_CALLS):
                    function(**self.inputs)
                # "thread_local" lets other threads, such as NCCL's watchdog, go on meanwhile.
                with torch.cuda.graph(self.graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    self.output = function(**self.inputs)
        finally:
            caller.wait_stream(stream)

    def __call__(self, **inputs: Tensor) -> Tensor:
        for name, value in inputs.items():
            self.inputs[name].copy_(value)
        with torch.cuda.device(self.device):
            self.graph.replay()
        return self.output.clone()  # which the next replay overwrites
