"""Networks that run out of memory on large inputs, after published designs, with random weights."""

import warnings

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class DenseBlock(nn.Module):
    def __init__(self, width=64, growth=32):
        super().__init__()
        self.layers = nn.ModuleList(conv(width + at * growth, growth) for at in range(4))
        self.last = conv(width + 4 * growth, width)

    def forward(self, x):
        seen = [x]
        for layer in self.layers:
            seen.append(F.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(seen, 1))


def dense_upscaler():
    """As ESRGAN, with six dense blocks."""
    doubling = [x for _ in range(2) for x in (nn.Upsample(scale_factor=2), conv(64, 64), nn.LeakyReLU(0.2))]
    trunk = Residual(*(DenseBlock() for _ in range(6)), conv(64, 64))
    return nn.Sequential(conv(3, 64), trunk, *doubling, conv(64, 64), nn.LeakyReLU(0.2), conv(64, 3))


def shuffling_upscaler():
    """As EDSR, with eight blocks."""
    trunk = Residual(*(Residual(conv(64, 64), nn.ReLU(), conv(64, 64)) for _ in range(8)), conv(64, 64))
    doubling = [x for _ in range(2) for x in (conv(64, 256), nn.PixelShuffle(2))]
    return nn.Sequential(conv(3, 64), trunk, *doubling, conv(64, 3))


class Branches(nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self) / len(self)


def vocoder():
    """As HiFi-GAN's second version."""

    def block(width, kernel, dilation):
        convs = (nn.Conv1d(width, width, kernel, dilation=d, padding=d * (kernel // 2)) for d in (dilation, 1))
        return Residual(*(x for each in convs for x in (nn.LeakyReLU(0.1), each)))

    layers, width = [nn.Conv1d(80, 128, 7, padding=3)], 128
    for stride in 8, 8, 2, 2:
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(width, width := width // 2, 2 * stride, stride, stride // 2)]
        layers.append(Branches(nn.Sequential(*(block(width, k, d) for d in (1, 3, 5))) for k in (3, 7, 11)))
    return nn.Sequential(*layers, nn.LeakyReLU(0.1), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh())


def two_convs(inputs, outputs):
    return nn.Sequential(conv(inputs, outputs), nn.ReLU(), conv(outputs, outputs), nn.ReLU())


class Level(nn.Module):
    """One level of a U-Net. It pads what comes up to the size of the skip, so any size runs."""

    def __init__(self, inputs, width, depth):
        super().__init__()
        self.down, self.up = two_convs(inputs, width), two_convs(2 * width, width)
        below = Level(width, 2 * width, depth - 1) if depth > 1 else two_convs(width, 2 * width)
        self.below = nn.Sequential(nn.MaxPool2d(2), below, nn.ConvTranspose2d(2 * width, width, 2, 2))

    def forward(self, x):
        skip = self.down(x)
        x = self.below(skip)
        rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
        x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        return self.up(torch.cat([skip, x], 1))


class Labels(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(1)


def unet_segmenter():
    return Labels(Level(3, 32, 4), conv(32, 21, 1))


class ResizingSegmenter(nn.Module):
    """As DeepLab: logits at an eighth of the size, which are resized to that of the input."""

    def __init__(self):
        super().__init__()
        layers, width = [conv(3, 32, stride=2), nn.ReLU()], 32
        for _ in range(2):
            layers += [Residual(two_convs(width, width)), conv(width, width := 2 * width, stride=2), nn.ReLU()]
        layers += [Residual(nn.Conv2d(width, width, 3, padding=d, dilation=d), nn.ReLU()) for d in (2, 4, 8)]
        self.layers = nn.Sequential(*layers, conv(width, 21, 1))

    def forward(self, x):
        return F.interpolate(self.layers(x), x.shape[2:], mode="bilinear").argmax(1)


def fcn_segmenter():
    """Logits at a quarter of the size, which are resized by a fixed scale."""
    stem = conv(3, 32, stride=2), nn.ReLU(), conv(32, 64, stride=2), nn.ReLU()
    return Labels(*stem, two_convs(64, 64), conv(64, 21, 1), nn.Upsample(scale_factor=4, mode="bilinear"))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inward, self.outward = (
            nn.GroupNorm(8, width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        query, key, value = self.inward(self.norm(x).flatten(2).transpose(1, 2)).chunk(3, -1)
        mixed = (query @ key.transpose(1, 2) * x.shape[1] ** -0.5).softmax(-1) @ value
        return x + self.outward(mixed).transpose(1, 2).reshape(x.shape)


def image_decoder():
    """As the decoder of a latent diffusion model, at a quarter of its width."""

    def normed(inputs, outputs):
        return nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), conv(inputs, outputs))

    def block(width):
        return Residual(normed(width, width), normed(width, width))

    layers, width = [conv(4, 128), block(128), Attention(128), block(128)], 128
    for narrower in 128, 64, 32:
        layers += [nn.Upsample(scale_factor=2), conv(width, narrower), block(narrower), block(narrower)]
        width = narrower
    return nn.Sequential(*layers, normed(width, 3))


IMAGE, SOUND = {0: "batch", 2: "height", 3: "width"}, {0: "batch", 2: "frames"}
NETWORKS = {
    "dense_upscaler": (dense_upscaler, (1, 3, 16, 16), IMAGE),
    "shuffling_upscaler": (shuffling_upscaler, (1, 3, 16, 16), IMAGE),
    "vocoder": (vocoder, (1, 80, 16), SOUND),
    "fcn_segmenter": (fcn_segmenter, (1, 3, 32, 32), IMAGE),
    "unet_segmenter": (unet_segmenter, (1, 3, 32, 32), IMAGE),
    "resizing_segmenter": (ResizingSegmenter, (1, 3, 32, 32), IMAGE),
    "image_decoder": (image_decoder, (1, 4, 8, 8), IMAGE),
}


def export_network(name, path):
    build, shape, axes = NETWORKS[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": axes}, "opset_version": 17}
        torch.onnx.export(build().eval(), (torch.randn(shape),), path, dynamo=False, **options)
