"""Torch modules that an export froze. `reshape` refuses each one, or its result equals the module at other sizes."""

import runpy
from pathlib import Path

import pytest

import shapewise as sw

from support.rewrites import assert_same, outputs_of

torch = pytest.importorskip("torch")

from support.frozen_modules import Module, traced  # noqa: E402

SHAPES = {  # as exported, as asked for, and others to try
    "seq": ((2, 16, 8), (2, "seq", 8), [(2, 8, 8), (2, 21, 8)]),
    "seq2": ((2, 2, 8), (2, "seq", 8), [(2, 5, 8)]),
    "same": ((4, 4, 4), (4, "seq", 4), [(4, 2, 4), (4, 7, 4)]),
    "img": ((1, 4, 16, 16), (1, 4, "height", "width"), [(1, 4, 8, 8), (1, 4, 32, 24)]),
    "photo": ((1, 3, 64, 96), (1, 3, "height", "width"), [(1, 3, 128, 160)]),
    "batch": ((1, 16, 8), ("batch", 16, 8), [(3, 16, 8)]),
    "batch2": ((2, 16, 8), ("batch", 16, 8), [(1, 16, 8), (3, 16, 8)]),
    "imgbatch": ((1, 4, 16, 16), ("batch", 4, 16, 16), [(2, 4, 16, 16)]),
    "both": ((1, 16, 8), ("batch", "seq", 8), [(3, 24, 8)]),
}
WITH_NO_OPTION = """attention attention_all_sizes_4 encoder_layer var_image running_mean token_shift assign_last flip sort
    view_minus_one stack_frames_2 lstm group_norm pixel_shuffle channel_shuffle windows_batch unet_skip aspp_pooling
    adaptive_pool_1 diagonal im2col resized_positions grid_after_pool anchor_head pos_linspace"""
ONCE_FOLLOWED = """sum_div_n div_n_then_sum gram last_step last_n roll_half index_last cat_zeros lstm_decoder two_streams
    pyramid_pooling"""
CASES = {}


def add(name, shapes, function, wanted=False, **parts):
    CASES[name] = Module(function, parts).eval(), *SHAPES[shapes]


runpy.run_path(str(Path(__file__).with_name("frozen_cases.py")), {"add": add})
del CASES["rfft"]  # which tracing cannot export


@pytest.mark.parametrize("name", CASES)
def test_a_frozen_module_is_refused_or_equals_itself(name):
    module, old, new, others = CASES[name]
    model = traced(module, old)
    options = {}
    if name not in WITH_NO_OPTION.split():
        with pytest.raises(sw.ShapeError):
            sw.reshape(model, {"x": new})
        options, others = {"follow": "all"}, others if name in ONCE_FOLLOWED.split() else []
    for shape in others:
        result, x = sw.reshape(model, {"x": new}, **options), torch.randn(shape)
        assert_same([module(x).detach().numpy()], outputs_of(result.model)({"x": x.numpy()}), 1e-3)
