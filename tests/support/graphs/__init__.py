"""Small random graphs with symbolic inputs, for tests that must hold on any model.

    @given(graphs())
    def test_something(graph):
        graph.model             # passes onnx's checker
        graph.sizes             # onnxruntime runs it at these
        graph.feeds(graph.sizes)

onnxruntime decides which steps are valid, so nothing here depends on shapewise.
"""

from hypothesis import HealthCheck, Phase, settings, strategies

from support.graphs import computing, control, redundant, rewritable, shaping
from support.graphs.builder import Builder, RandomGraph

__all__ = ["STEPS", "UNSHRUNK", "RandomGraph", "graph_to_rewrite", "graphs", "random_graph"]

STEPS = (*shaping.STEPS, *computing.STEPS, *control.STEPS)
OPSETS = (11, 12, 13, 14, 17, 18, 19, 21, 23)


def random_graph(rng, steps=STEPS, opsets=OPSETS):
    """A chain of 3 to 12 steps: each an operator, with the nodes that work out its arguments."""
    builder = Builder(rng, rng.choice(opsets))
    remaining = rng.randint(3, 12)
    while remaining:
        remaining -= builder.attempt(rng.choice(steps))
    return builder.finished()


def graph_to_rewrite(rng):
    """Half of its steps are what rules look for, or nearly so. Its opset may be an old one."""
    wanted = rewritable.STEPS + redundant.STEPS
    return random_graph(rng, STEPS + wanted * (len(STEPS) // len(wanted)), (7, 8, 9, 10, *OPSETS))


def graphs(steps=STEPS):
    return strategies.randoms(use_true_random=True).map(lambda rng: random_graph(rng, steps))


# A graph comes from one seed, which there is no point in shrinking.
UNSHRUNK = settings(deadline=None, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
