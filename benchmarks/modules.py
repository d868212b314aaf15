"""Modules from named sizes alone, against torch's count at three sizes: python benchmarks/modules.py"""

import torch
import transformers as hf
from common import print_header, print_row
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shapewise as sw

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
EAGER = {"attn_implementation": "eager"}  # whose products the counter sees
IMAGE, TEXT = {"pixel_values": ("batch", 3, "height", "width")}, {"input_ids": (("batch", "seq"), torch.int64)}
SIZES = [(1, 64, 96, 7), (2, 128, 64, 33), (3, 96, 96, 2)]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, 2, 1)
        self.up, self.last = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.first(x).relu()
        return self.last(torch.cat([skip, self.up(self.down(skip).relu())], 1))


def built(config, **options):
    return hf.AutoModel.from_config(config, **options)


MODULES = {
    "ResNet": (lambda: built(hf.ResNetConfig(depths=[1, 1, 1, 1], hidden_sizes=[16, 32, 64, 64])), IMAGE),
    "ConvNeXt": (lambda: built(hf.ConvNextConfig(depths=[1, 1, 1, 1], hidden_sizes=[8, 16, 32, 32])), IMAGE),
    "RegNet": (lambda: built(hf.RegNetConfig(depths=[1, 1, 1, 1], hidden_sizes=[16] * 4, groups_width=8)), IMAGE),
    "SegFormer": (lambda: built(hf.SegformerConfig(depths=[1, 1, 1, 1]), **EAGER), IMAGE),
    "ViT": (lambda: built(hf.ViTConfig(**SMALL), **EAGER), {"pixel_values": ("batch", 3, 224, 224)}),
    "BERT": (lambda: built(hf.BertConfig(**SMALL), **EAGER), TEXT),
    "GPT-2": (lambda: built(hf.GPT2Config(**SMALL, use_cache=False), **EAGER), TEXT),
    "LSTM": (lambda: nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True), {"x": ("batch", "seq", 8)}),
    "GRU": (lambda: nn.GRU(8, 16), {"x": ("seq", "batch", 8)}),
    "U-Net": (UNet, {"x": ("batch", 3, "height", "width")}),
}


def counted(module, given, sizes):
    shape, dtype = given if isinstance(given[0], tuple) else (given, torch.float32)
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        module.eval()(torch.ones([sizes.get(dim, dim) for dim in shape], dtype=dtype))
    return counter.get_total_flops() // 2


if __name__ == "__main__":
    print_header("Module", "Parameters", "MACs at three sizes")
    for name, (make, inputs) in MODULES.items():
        analysis, outcomes = sw.analyze(module := make(), inputs), []
        for sizes in (dict(zip(("batch", "height", "width", "seq"), each)) for each in SIZES):
            ours = analysis.at({each: sizes[each] for each in analysis.symbols}).macs
            outcomes.append(
                "equal" if ours == (real := counted(module, *inputs.values(), sizes)) else f"{ours} for {real}"
            )
        is_equal = analysis.parameters == sum(each.numel() for each in module.parameters())
        print_row(name, "equal" if is_equal else "differ", ", ".join(outcomes))
