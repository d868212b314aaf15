"""Detectors, position tables and pooling pyramids for test_grids.py, which gives this file `add`. Model-written.

Each case says what `reshape` must do with a square export, and then with an oblong one. That is "free", "refuse",
or the choice that settles its doubts. Once it is folded, a "table" must be followed, and "unfolded" is refused.
"""

# ruff: noqa: E731, F821

import math

import torch
import torch.nn.functional as F
from torch import nn

P = lambda *shape: nn.Parameter(torch.randn(*shape))
hw = lambda x: tuple(map(int, x.shape[2:]))  # Python numbers, which tracing bakes in
STRIDES = (4, 8, 16)


class Levels(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, channels, stride + 1, stride, stride // 2) for stride in STRIDES)

    def forward(self, x):
        return [(conv(x), stride) for conv, stride in zip(self.convs, STRIDES)]


def mesh(ys, xs):
    return torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], -1)


def cells(f):
    return mesh(*(torch.arange(n, dtype=torch.float32) for n in hw(f)))


def rows(f, width):
    return f.permute(0, 2, 3, 1).reshape(1, -1, width)


def yolov5(s, x):
    found, anchors = [], [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]
    for (f, stride), sizes in zip(s.levels(x), anchors):
        h, w = hw(f)
        xy, wh, rest = f.view(1, 3, 6, h, w).permute(0, 1, 3, 4, 2).sigmoid().split([2, 2, 2], 4)
        xy = (xy * 2 + (cells(f).expand(1, 3, h, w, 2) - 0.5)) * stride
        wh = (wh * 2) ** 2 * torch.tensor(sizes).float().view(1, 3, 1, 1, 2).expand(1, 3, h, w, 2)
        found.append(torch.cat([xy, wh, rest], 4).view(1, 3 * h * w, 6))
    return torch.cat(found, 1)


def yolov8(s, x):
    levels = s.levels(x)
    points = torch.cat([(cells(f) + 0.5).view(-1, 2) for f, _ in levels]).T
    strides = torch.cat([torch.full((math.prod(hw(f)), 1), float(stride)) for f, stride in levels]).T
    before, after = torch.cat([f.view(1, 4, -1) for f, _ in levels], 2).chunk(2, 1)
    return torch.cat([points[None] - before, points[None] + after], 1) * strides


def yolox(s, x):
    levels = s.levels(x)
    y = torch.cat([f.flatten(2) for f, _ in levels], 2).permute(0, 2, 1)
    grids = torch.cat([cells(f).view(1, -1, 2) for f, _ in levels], 1)
    strides = torch.cat([torch.full((1, math.prod(hw(f)), 1), stride) for f, stride in levels], 1).float()
    return torch.cat([(y[..., :2] + grids) * strides, y[..., 2:4].exp() * strides, y[..., 4:]], -1)


def fcos(s, x):
    found = []
    for f, stride in s.levels(x):
        points, reach = cells(f).view(-1, 2) * stride + stride // 2, rows(f, 4).relu() * stride
        found.append(torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1))
    return torch.cat(found, 1)


def decoded(deltas, corners):
    sides = corners[:, 2:] - corners[:, :2]
    return torch.cat([deltas[..., :2] * sides + (corners[:, :2] + 0.5 * sides), deltas[..., 2:].exp() * sides], -1)


def retina_anchors(f, stride, step):
    ratios = torch.tensor([0.5, 1, 2]).sqrt()
    halves = torch.stack([-1 / ratios, -ratios, 1 / ratios, ratios], 1) * 2 * stride
    return ((cells(f) * step).repeat(1, 1, 2).view(-1, 1, 4) + halves).view(-1, 4)


def retinanet(s, x, decode=decoded):
    levels = s.levels(x)
    anchors = torch.cat([retina_anchors(f, stride, stride) for f, stride in levels])
    return decode(torch.cat([rows(f, 4) for f, _ in levels], 1), anchors)


def priors(s, x, sides, scale=1):
    """Centres from 0 to 1, with each level's `sides`."""
    levels, boxes = s.levels(x), []
    for at, (f, _) in enumerate(levels):
        centres = ((cells(f) + 0.5) / torch.tensor(hw(f)[::-1])).view(-1, 1, 2).expand(-1, 2, 2)
        boxes.append(torch.cat([centres, sides(at).expand_as(centres)], -1).view(-1, 4))
    return torch.cat([rows(f, 4) for f, _ in levels], 1), torch.cat(boxes) * scale


def shares(at):
    return (0.2 + 0.15 * at) * torch.tensor([[1, 1], [2**0.5, 0.5**0.5]])


def ssd_in_pixels(s, x, decode):
    deltas, boxes = priors(s, x, shares, torch.tensor(hw(x)[::-1] * 2))
    return decode(deltas, torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1))


def retinaface(s, x):
    return sum(priors(s, x, lambda at: torch.tensor([[6.0], [14.0]]) * 2**at / torch.tensor(hw(x)[::-1])))


def best(s, x, pick):
    """Decodes only the anchors that the scores pick."""
    levels = s.levels(x)
    deltas = torch.cat([rows(f, 4) for f, _ in levels], 1)[0]
    chosen = pick(deltas[:, 0])
    return deltas[chosen] + torch.cat([retina_anchors(f, stride, stride) for f, stride in levels])[chosen]


def warp(s, x, line, aligned):
    base = mesh(*map(line, hw(x)))
    return F.grid_sample(x, base + s.flow(x).permute(0, 2, 3, 1) * 0.1, align_corners=aligned)


def positions(s, x, mode, token=True, offset=None, **options):
    f, side = s.patches(x), math.isqrt(s.table.shape[1] - 1)
    size = {"size": hw(f)} if offset is None else {"scale_factor": [(n + offset) / side for n in hw(f)]}
    table = F.interpolate(s.table[:, 1:].reshape(1, side, side, 6).permute(0, 3, 1, 2), mode=mode, **size, **options)
    if not token:
        return f + table
    tokens = torch.cat([s.token, f.flatten(2).transpose(1, 2)], 1)
    return tokens + torch.cat([s.table[:, :1], table.permute(0, 2, 3, 1).reshape(1, -1, 6)], 1)


def pyramid(s, x, pools):
    return torch.cat([x, *(F.interpolate(s.c(pool(x)).tanh(), hw(x), mode="bilinear") for pool in pools)], 1)


def on_cells(function):
    """Adds a function of the cells, their counts as (width, height), to a flattened level of stride 4."""
    return lambda s, x: rows(f := s.c(x), 2) + function(cells(f), torch.tensor(hw(f)[::-1])).reshape(-1, 2)


def on_levels(function):
    def forward(s, x):
        levels = s.levels(x)
        stored = [function(cells(f), torch.tensor(hw(f)[::-1]), stride).view(-1, 2) for f, stride in levels]
        return torch.cat([rows(f, 2) for f, _ in levels], 1) + torch.cat(stored)

    return forward


def assigned(s, x):
    """YOLOX's own way, which tracing turns into a ScatterND with an index for every element."""
    levels = s.levels(x)
    y = torch.cat([rows(f, 4) for f, _ in levels], 1)
    y[..., :2] = y[..., :2] + torch.cat([cells(f).view(-1, 2) for f, _ in levels])
    return y


def follow_flow(s, x):
    moved, (h, w) = cells(x) + s.flow(x).permute(0, 2, 3, 1), hw(x)
    base = torch.stack([2 * moved[..., 0] / (w - 1) - 1, 2 * moved[..., 1] / (h - 1) - 1], -1)
    return F.grid_sample(x, base, align_corners=True)


def soft_argmax(s, x):
    return (f := s.c(x)).flatten(2).softmax(-1) @ mesh(*map(between(-1, 1), hw(f))).view(-1, 2)


def smooth(table, *size):
    """Tracing cannot export antialiasing, so there the result is stored."""
    resized = F.interpolate(table, size, mode="bilinear", antialias=True)
    return torch.tensor(resized.detach().numpy()) if torch.jit.is_tracing() else resized


def affine(s, x):
    theta = x.mean((2, 3))[:, None] + torch.eye(2, 3)
    return x + F.grid_sample(x, F.affine_grid(theta, (1, 3, *hw(x)), align_corners=False), align_corners=False)


vit = lambda side: {"patches": nn.Conv2d(3, 6, 8, 8), "table": P(1, 1 + side * side, 6), "token": P(1, 1, 6)}
adaptive = lambda *counts: [nn.AdaptiveAvgPool2d(each) for each in counts]
level, mix = nn.Conv2d(3, 2, 5, 4, 2), nn.Conv2d(3, 2, 1)
between = lambda low, high: lambda n: torch.linspace(low, high, n)
centres = lambda n: (2 * torch.arange(n) + 1) / n - 1

add("yolov5", yolov5, "free free", levels=Levels(18))
add("yolov8", yolov8, "free free", levels=Levels(4))
add("yolox", yolox, "free free", levels=Levels(6))
add("assigned", assigned, "free free", levels=Levels(4))
add("fcos", fcos, "keep keep", levels=Levels(4))
add("retinanet", retinanet, "keep keep", levels=Levels(12))
add("retinanet_corners", lambda s, x: retinanet(s, x, torch.add), "keep keep", levels=Levels(12))
add("over_a_threshold", lambda s, x: best(s, x, lambda scores: scores > 0.9), "keep keep", levels=Levels(12))
add("top_anchors", lambda s, x: best(s, x, lambda scores: scores.topk(7)[1]), "keep keep", levels=Levels(12))
add("ssd", lambda s, x: sum(priors(s, x, shares)), "follow follow", levels=Levels(8))
add("ssd_corners", lambda s, x: ssd_in_pixels(s, x, torch.add), "follow follow", levels=Levels(8))
add("ssd_decoded", lambda s, x: ssd_in_pixels(s, x, decoded), "refuse refuse", levels=Levels(8))
add("retinaface", retinaface, "follow follow", levels=Levels(8))

add("warp_aligned", lambda s, x: warp(s, x, between(-1, 1), True), "free free", flow=mix)
add("warp", lambda s, x: warp(s, x, centres, False), "free free", flow=mix)
add("follow_flow", follow_flow, "refuse free", flow=mix)
add("affine", affine, "free free")
add("soft_argmax", soft_argmax, "follow free", c=level)
add("coord_conv", lambda s, x: torch.cat([x[0], mesh(*map(between(0, 1), hw(x))).permute(2, 0, 1)]), "follow free")
add("normalised", on_cells(lambda at, n: (at + 0.5) / n), "follow follow", c=level)

add("bicubic", lambda s, x: positions(s, x, "bicubic"), "table table", **vit(5))
add("bilinear", lambda s, x: positions(s, x, "bilinear"), "table table", **vit(4))
add("bicubic_no_token", lambda s, x: positions(s, x, "bicubic", False), "table table", **vit(7))
add("aligned_no_token", lambda s, x: positions(s, x, "bilinear", False, align_corners=True), "table table", **vit(5))
add("by_scale", lambda s, x: positions(s, x, "bicubic", offset=0.1), "table table", **vit(5))
add("shrunk", lambda s, x: positions(s, x, "bicubic"), "unfolded unfolded", **vit(14))

add("aspp", lambda s, x: pyramid(s, x, adaptive(1)), "free free", c=mix)
add("aspp_by_scale", lambda s, x: x * F.interpolate(x.mean((2, 3), keepdim=True), scale_factor=hw(x)), "free free")
add("aspp_by_window", lambda s, x: pyramid(s, x, [lambda y: F.avg_pool2d(y, hw(y))]), "follow follow", c=mix)
add("psp", lambda s, x: pyramid(s, x, adaptive(1, 2, 4)), "follow follow", c=mix)
add("psp_alone", lambda s, x: pyramid(s, x, adaptive(2)), "follow follow", c=mix)
add("fixed_windows", lambda s, x: pyramid(s, x, [nn.AvgPool2d(16), nn.AvgPool2d(8)]), "keep keep", c=mix)

# Each of these gives the very file that another source gives.
in_steps = lambda step, offset=0: lambda s, x: rows(f := s.c(x), 2) + ((cells(f) + offset) * step(f, x)).view(-1, 2)
size = lambda x: torch.tensor(hw(x)[::-1])
add("floored_stride", in_steps(lambda f, x: size(x) // size(f)), "- follow", c=level)
add("exact_stride", in_steps(lambda f, x: size(x) / size(f), 0.5), "- size/cells", c=level)
add("stride_over_size", in_steps(lambda f, x: 4 / size(x), 0.5), "stride/size stride/size", c=level)
add("row_first", on_cells(lambda at, n: at.flip(-1)), "upright free", c=level)
add("width_by_height", on_cells(lambda at, n: at.transpose(0, 1)), "transposed refuse", c=level)
add(
    "times_the_rows",
    lambda s, x: (f := s.c(x).tanh()) * hw(f)[0] + cells(f)[..., 0],
    "- follow",
    c=nn.Conv2d(3, 2, 9, 8, 4),
)
with_sides = lambda sides: (
    lambda s, x: (y := rows(f := s.c(x), 2))[0, :, None].exp() * sides(x) + (y + cells(f).view(-1, 2)).mean()
)
anchors = torch.tensor([[10.0, 13], [17, 30], [33, 23]])
add("anchors_in_pixels", with_sides(lambda x: anchors), "free free", c=level)
add("anchors_over_the_size", with_sides(lambda x: anchors / size(x)), "refuse refuse", c=level)
add("anchors_times_the_size", with_sides(lambda x: anchors / 100 * size(x)), "refuse refuse", c=level)
add("anchors_of_another_size", with_sides(lambda x: anchors * 9 * hw(x)[1] / 416), "- refuse", c=level)
in_each_cell = lambda x: torch.tensor((anchors / size(x)).expand(math.prod(hw(x)) // 16, 3, 2).tolist())
add("stored_in_each_cell", with_sides(in_each_cell), "refuse -", c=level)
with_table = lambda made: lambda s, x: (f := s.patches(x)) + made(s.table, *hw(f))
bicubic = lambda table, *size: F.interpolate(table, size, mode="bicubic")
small = {"patches": nn.Conv2d(3, 6, 8, 8), "table": P(1, 6, 5, 5)}
add("antialiased", with_table(smooth), "- antialiased", **small)
add("cropped", with_table(lambda t, h, w: bicubic(t, max(h, w), max(h, w))[..., :h, :w]), "- refuse", **small)
loaded = {"patches": small["patches"], "table": nn.Parameter(bicubic(small["table"], 8, 8).detach())}
add("enlarged_on_loading", with_table(lambda t, h, w: t if h == w == 8 else bicubic(t, h, w)), "keep -", **loaded)

# These only look like grids.
add("over_a_constant", on_cells(lambda at, n: (at + 0.5) / 16), "keep refuse", c=level)
add("over_the_longer", on_cells(lambda at, n: at / (n.max() - 1)), "refuse refuse", c=level)
for name, function in {
    "over_the_width": lambda at, n: at / n[0],
    "centred": lambda at, n: at - n // 2,
    "from_the_end": lambda at, n: n - 1 - at,
    "flat_index": lambda at, n: (at[..., 1:] * n[0] + at[..., :1]).expand_as(at),
    "times_the_size": lambda at, n: at * n,
    "beside_the_size": lambda at, n: torch.stack([at[..., 0], at[..., 1] * 0 + n[1]], -1),
    "squares": lambda at, n: at**2,
    "wrapped": lambda at, n: at % 12,
    "nearly_a_grid": lambda at, n: at + 1e-3 * at.sin(),
}.items():
    add(name, on_cells(function), "refuse refuse", c=level)
for name, function in {
    "level_areas": lambda at, n, stride: at * 0 + n.prod().log() + 0.3,
    "level_shares": lambda at, n, stride: at * 0 + n * stride * stride / 37,
    "a_share_further": lambda at, n, stride: at + 1 / n,
}.items():
    add(name, on_levels(function), "refuse refuse", levels=Levels(2))
sliced = lambda s, x: (f := s.c(x)) + s.table[:, : hw(f)[0], : hw(f)[1]]
add("learnt", sliced, "refuse refuse", c=level, table=P(2, 40, 40))
picked = lambda s, x: s.table[: math.prod(hw(f := s.c(x)))][rows(f, 2)[0].argmax(0)]
add("picked_rows", picked, "refuse refuse", c=level, table=P(999, 2))
