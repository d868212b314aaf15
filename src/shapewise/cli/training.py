"""--train, and the settings of a step of training."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from shapewise.errors import UsageError

if TYPE_CHECKING:
    from shapewise.io.training import Training
    from shapewise.render.page import Page

_NAMES: dict[str, Any] = {"action": "append", "metavar": "NAMES"}
# Each sets the field of `Training` that has its name. `Training` checks the values.
_SETTINGS: dict[str, dict[str, Any]] = {
    "--device": {
        "help": "the device whose kernels are counted: a preset (t4, a100, h100 ...), cuda, or cpu (the default)"
    },
    "--dtype": {"metavar": "TYPE", "help": "the weights' type: bfloat16, float16 or float32 (default: as stored)"},
    "--autocast": {
        "nargs": "?",
        "const": "bfloat16",
        "metavar": "TYPE",
        "help": "keep float32 weights, and run matrix products in this type (default: bfloat16)",
    },
    "--fused": {"action": "store_true", "default": None, "help": "use the optimiser's fused kernel"},
    "--freeze": _NAMES | {"help": "modules or parameters that do not train: embed_tokens,'layers.1*'"},
    "--lora": {"type": int, "metavar": "RANK", "help": "train only LoRA adapters of this rank"},
    "--lora-on": _NAMES | {"help": "layers that get adapters: q_proj,v_proj (default: all linear but the head)"},
    "--quantize": {"metavar": "TYPE", "help": "with --lora, store the frozen weights as nf4 or int8"},
    "--checkpointing": _NAMES
    | {"nargs": "?", "help": "recompute these modules in the backward pass (default: each repeated block)"},
    "--accumulate": {"type": int, "metavar": "N", "help": "accumulate the gradients of N batches in each step"},
    "--devices": {"type": int, "metavar": "N", "help": "shard the training state over N devices, as FSDP does"},
    "--keep-outputs": {
        "action": "store_true",
        "default": None,
        "help": "assume that your training loop keeps the logits as well as the loss",
    },
    "--padded": {"action": "store_true", "default": None, "help": "pass a decoder an attention mask"},
}


def add_training_options(parser: argparse.ArgumentParser, *, also_for_inference: tuple[str, ...] = ()) -> None:
    """`also_for_inference` are the settings that the command has added itself, since they need no --train there."""
    also = f"{' and '.join(also_for_inference)} can also be given for the training step" if also_for_inference else None
    group = parser.add_argument_group("training (of a checkpoint)", also)
    about = "analyse one step of training, with sgd, sgd-momentum, adam, adamw or adam8bit"
    group.add_argument("--train", metavar="OPTIMISER", help=about)
    own = [option for option in _SETTINGS if option not in also_for_inference]
    for option in own:
        group.add_argument(option, **_SETTINGS[option])
    parser.set_defaults(needing_train=own)


def training_from(options: argparse.Namespace) -> Training | None:
    if "train" not in options:
        return None
    given = {option: value for option in _SETTINGS if (value := getattr(options, _field(option))) is not None}
    if options.train is None:
        if stray := [option for option in given if option in options.needing_train]:
            raise UsageError(f"{stray[0]} is a setting of training: give --train too, as in --train adamw")
        return None
    from shapewise.io.training import Training

    return Training(options.train, **{_field(option): _joined(value) for option, value in given.items()})


def device_to_time(options: argparse.Namespace, is_sized: bool) -> str | None:
    """The device for a bound on time. For a step it may have been named only for its kernels."""
    from shapewise.cost.devices import has_rates

    device: str | None = options.device
    return device if device is None or options.train is None or (is_sized and has_rates(device)) else None


def note_lack_of_time(page: Page, options: argparse.Namespace) -> None:
    """For where `device_to_time` gave none."""
    from shapewise.cost.devices import has_rates

    if options.device is not None and has_rates(options.device):
        page.heading("Lower bound on the time of a step", "it needs every size: give them with --at")


def _field(option: str) -> str:
    return option.removeprefix("--").replace("-", "_")


def _joined(value: Any) -> Any:
    """The names from each use of an option, or True where it has none."""
    if not isinstance(value, list):
        return value
    # The command prompt of Windows passes single quotes on.
    return ",".join(each.replace("'", "") for each in value if each is not None) if value != [None] else True
