"""What bounds a layer's time, and the tuning that follows from it."""

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.graph import Collective, Graph, Project

# Both measured on an H100. A hand-over includes the least time of the task that it starts.
STREAM_BYTES_PER_SECOND = 3.23e12
HAND_OVER_SECONDS = 3.6e-6
HAND_OVERS_A_LAYER = 5


def untuned(graph: Graph) -> Tuning:
    """A layer lasts as long as its stream of weights or its chain of hand-overs, which overlap.

    Where the chain is the longer, the ring is never short of weights, so a prefetch only delays
    the polls, and the SMs are free to finish attention sooner in shorter spans. So it is
    in a mixture of experts, where no stream can run ahead of the router.
    """
    *_, last = (node for node in graph.nodes if isinstance(node, Project))
    head_bytes = last.elements * graph.dtype.itemsize if graph.logits.size else 0
    stream = (graph.weight_bytes - head_bytes) / STREAM_BYTES_PER_SECOND
    collectives = sum(isinstance(node, Collective) for node in graph.nodes)
    chain = (len(graph.attentions) * HAND_OVERS_A_LAYER + collectives) * HAND_OVER_SECONDS
    return (
        Tuning(lookahead_stages=0, min_span=128) if chain > stream or graph.mixtures else Tuning()
    )
