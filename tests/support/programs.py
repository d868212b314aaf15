"""Exports small torch programs, and checks an analysis against what torch does on real tensors."""

import logging

import pytest

torch = pytest.importorskip("torch", reason="these tests need torch")
# pytest gives a handler to each logger that does not propagate, and with one here torch dumps every graph it traces.
logging.getLogger("torch.__trace").propagate = True


class Program(torch.nn.Module):
    """A function of the module itself and of the inputs, with layers by name."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *xs):
        return self.function(self, *xs)


def export(function, inputs, sizes=None, **layers):
    """`sizes` has a mapping from axes to `Dim`s for each input."""
    return torch.export.export(Program(function, **layers).eval(), inputs, dynamic_shapes=sizes and (sizes,))


def counted_macs(module, *inputs):
    """torch's counter knows no fused attention or recurrent kernel on a CPU, so the plain ones run."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops() // 2


def real_tensors(program, *inputs):
    """What each node gives when the program runs."""
    interpreter = torch.fx.Interpreter(program.module(check_guards=False), garbage_collect_values=False)
    interpreter.run(*inputs)
    made = {node.name: value for node, value in interpreter.env.items() if node.op != "get_attr"}
    return {name: value for name, value in made.items() if isinstance(value, torch.Tensor)}


def assert_true_to_torch(analysis, program, *inputs):
    """Each tensor has its real shape, and a node moves no bytes just where torch gives a view."""
    sized = analysis.with_inputs({name: tuple(x.shape) for name, x in zip(analysis.inputs, inputs)})
    real = real_tensors(program, *inputs)
    made = [(node, name) for node in sized.nodes for name in node.outputs if name in real]
    assert made
    assert {name: sized.shape(name) for _, name in made} == {name: tuple(real[name].shape) for _, name in made}
    for node, name in made:
        if not node.load_time and node.inputs[0] in real and not node.op_type.endswith("_"):
            first, second = (real[each].untyped_storage().data_ptr() for each in (name, node.inputs[0]))
            assert (node.traffic == 0) == (first == second), name
    return sized
