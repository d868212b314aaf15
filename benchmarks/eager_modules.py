"""The modules of benchmarks/eager.py. A case is a constructor, its inputs, and the sizes that stay fixed."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

IMAGE, TOKENS = ("batch", 3, 128, 128), (("batch", "seq"), torch.int64)


def mlp(*widths):
    return nn.Sequential(*(x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.GELU())))


def block(taken, made, stride=1):
    return nn.Sequential(nn.Conv2d(taken, made, 3, stride, 1), nn.BatchNorm2d(made), nn.ReLU(inplace=True))


def cnn():
    stages = block(3, 32), block(32, 32), nn.MaxPool2d(2), block(32, 64), block(64, 128, 2)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64)):
        super().__init__()
        self.downs = nn.ModuleList(nn.Sequential(block(a, b), block(b, b)) for a, b in zip((3, *widths), widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merges = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.downs[-1](x)
        for up, merge, skip in zip(self.ups, self.merges, reversed(skips)):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x)


class Attention(nn.Module):
    """Written out, with a variable for each step."""

    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(128, 384) for _ in range(4))

    def forward(self, x):
        for projection in self.projections:
            q, k, v = projection(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
            scores = q @ k.mT / 32**0.5
            weights = scores.softmax(-1)
            x = x + (weights @ v).transpose(1, 2).flatten(2)
        return x


def encoder(batch_first=True):
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=batch_first)


def from_transformers(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


class Inverted(nn.Module):
    """A block of a MobileNet, with squeeze-and-excite."""

    def __init__(self, width):
        super().__init__()
        wide = 4 * width
        depthwise = nn.Conv2d(wide, wide, 5, padding=2, groups=wide)
        self.widen = nn.Sequential(nn.Conv2d(width, wide, 1), nn.SiLU(), depthwise, nn.GroupNorm(4, wide))
        self.gate, self.narrow = nn.Conv2d(wide, wide, 1), nn.Conv2d(wide, width, 1)

    def forward(self, x):
        wide = self.widen(x)
        return x + self.narrow(wide * self.gate(wide.mean((2, 3), keepdim=True)).sigmoid())


def mobile():
    return nn.Sequential(block(3, 24, 2), Inverted(24), Inverted(24), block(24, 40, 2), Inverted(40))


def vocoder():
    def stage(n):
        return nn.ConvTranspose1d(2 * n, n, 8, 4, 2), nn.LeakyReLU(), nn.Conv1d(n, n, 3, padding=3, dilation=3)

    return nn.Sequential(nn.Conv1d(80, 128, 7), *stage(64), *stage(32), nn.Conv1d(32, 1, 7), nn.Tanh())


def upscaler():
    return nn.Sequential(block(3, 48), nn.Conv2d(48, 48, 3, padding=1), nn.PixelShuffle(2), nn.Conv2d(12, 3, 3))


def volume():
    def stage(taken, made, stride):
        return nn.Conv3d(taken, made, 3, stride, 1), nn.InstanceNorm3d(made), nn.PReLU()

    grow = nn.Upsample(scale_factor=2, mode="trilinear")
    return nn.Sequential(*stage(1, 8, 1), *stage(8, 24, 2), grow, nn.Conv3d(24, 4, 1), nn.Softmax(1))


def decoder():
    def stage(taken, made):
        mirrored = nn.Conv2d(taken, made, 3, padding=1, padding_mode="reflect")
        return nn.GroupNorm(8, taken), nn.SiLU(), nn.Upsample(scale_factor=2), mirrored

    return nn.Sequential(nn.Conv2d(4, 64, 1), *stage(64, 32), *stage(32, 16), nn.Conv2d(16, 3, 1)).half()


class Spotter(nn.Module):
    """Finds keywords in a spectrogram."""

    def __init__(self):
        super().__init__()
        self.mel, self.rnn = nn.Linear(257, 40, bias=False), nn.RNN(40, 32, batch_first=True)

    def forward(self, x):
        power = torch.stft(x, 512, 128, window=torch.hann_window(512), return_complex=True).abs() ** 2
        return self.rnn(self.mel(power.mT).abs().log1p())[0].amax(1)


class Neighbours(nn.Module):
    """An edge convolution over a cloud of points."""

    def __init__(self):
        super().__init__()
        self.embed, self.edge = nn.Linear(3, 32), mlp(64, 64)

    def forward(self, x):
        nearest = torch.cdist(x, x).topk(8, largest=False).indices
        own = self.embed(x)
        others = own[nearest]
        return self.edge(torch.cat([others - own[:, None], others], -1)).max(1).values


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.Parameter(torch.ones(2, 200, 96))
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(96, 4, 256, batch_first=True), 2)
        self.align = nn.MultiheadAttention(96, 4, batch_first=True)

    def forward(self, x):
        x = self.decoder(x, self.memory)
        return self.align(x, x, x)


class Warp(nn.Module):
    """Predicts a flow, warps by it, and filters each patch."""

    def __init__(self):
        super().__init__()
        self.flow, self.filters = nn.Sequential(block(3, 12), nn.Conv2d(12, 2, 3, padding=1)), nn.Linear(75, 75)

    def forward(self, x):
        warped = functional.grid_sample(x, self.flow(x).permute(0, 2, 3, 1).tanh(), align_corners=False)
        patches = self.filters(functional.unfold(warped, 5, stride=2).mT).mT
        return functional.interpolate(functional.fold(patches, (128, 128), 5, stride=2), scale_factor=3, mode="bicubic")


TEXT = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
PIXELS = {"pixel_values": IMAGE}
SMALL = {"vocab_size": 4000, "n_embd": 128, "n_layer": 3, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
CASES = {
    "MLP": (lambda: mlp(256, 1024, 1024, 512, 10), [("batch", 256)], {}),
    "CNN": (cnn, [IMAGE], {}),
    "U-Net": (UNet, [(1, 3, "height", 256)], {}),
    "Attention, written out": (Attention, [(2, "seq", 128)], {}),
    "TransformerEncoder": (encoder, [(2, "seq", 128)], {}),
    "TransformerEncoder, time first": (lambda: encoder(False), [(128, "batch", 128)], {}),
    "LSTM": (lambda: nn.LSTM(64, 128, 2, batch_first=True), [(16, "seq", 64)], {}),
    "GRU, bidirectional": (lambda: nn.GRU(64, 128, 2, bidirectional=True), [("seq", 32, 64)], {}),
    "BERT": (lambda: from_transformers("BertModel", vocab_size=1000, **TEXT), {"input_ids": TOKENS}, {"seq": 128}),
    "Llama": (
        lambda: from_transformers("LlamaForCausalLM", vocab_size=1000, use_cache=False, **TEXT),
        {"input_ids": TOKENS},
        {"seq": 128},
    ),
    "MobileNet blocks": (mobile, [IMAGE], {}),
    "Vocoder": (vocoder, [(1, 80, "frames")], {}),
    "Upscaler": (upscaler, [(1, 3, "height", 320)], {}),
    "MLP, bfloat16": (lambda: mlp(64, 256, 64, 256, 64).bfloat16(), [("batch", 64)], {}),
    "LSTM, bidirectional": (lambda: nn.LSTM(40, 96, 2, bidirectional=True), [("seq", 4, 40)], {}),
    "GPT-2": (lambda: from_transformers("GPT2LMHeadModel", **SMALL), {"input_ids": TOKENS}, {"seq": 128}),
    "ViT": (lambda: from_transformers("ViTModel", image_size=128, patch_size=8, **TEXT), PIXELS, {}),
    "ConvNeXt": (
        lambda: from_transformers("ConvNextModel", num_stages=2, hidden_sizes=[48, 96], depths=[2, 2]),
        PIXELS,
        {},
    ),
    "3D segmenter": (volume, [(1, 1, "depth", 64, 64)], {}),
    "Image decoder, float16": (decoder, [("batch", 4, 24, 24)], {}),
    "Keyword spotter": (Spotter, [("batch", 16000)], {}),
    "Point cloud": (Neighbours, [("points", 3)], {}),
    "TransformerDecoder": (Translator, [(2, "seq", 96)], {}),
    "Warp and patches": (Warp, [IMAGE], {}),
}
