"""Architectures drawn at random, each analysed from its default config.json. Needs the `bench` extra.

python benchmarks/architectures.py [-n 100] [--seed 0] [--causal] [--layers 2] [MODEL_TYPE[:CLASS]...]

A result is wrong if its parameters are not those of `num_parameters()`. A model without a cache is also run on fake
tensors at other sizes, where the MACs must be those of torch's FlopCounterMode, and the outputs have the same shapes.
"""

import argparse
import logging
import random
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from common import apart, print_header, print_row
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shapewise as sw
from shapewise.torch.checkpoints.building import fetching_nothing, levels_of
from shapewise.torch.checkpoints.classes import automatic_classes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.forward import SIZES, differences

DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth")


def draw(options):
    """Each model type once, in random order, with one of its classes."""
    if options.types:
        kinds = options.types
    else:
        kinds = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if options.causal else transformers.CONFIG_MAPPING.keys())
        random.Random(options.seed).shuffle(kinds)
    for kind, _, named in (each.partition(":") for each in kinds):
        names = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]] if options.causal else sorted(automatic_classes(kind))
        if named or names:
            yield kind, named or random.Random(f"{options.seed} {kind}").choice(names)


def build(kind, name, layers, folder):
    transformers.AutoConfig.for_model(kind, architectures=[name]).save_pretrained(folder)
    config, chosen = transformers.AutoConfig.from_pretrained(folder), getattr(transformers, name)
    if layers:
        shorten(config, layers)
        config.save_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
    part = next((each for each in levels_of(config) if type(each) is chosen.config_class), config)
    with torch.device("meta"):
        return chosen(part).to("meta").eval()


def shorten(config, layers):
    """It leaves a stack alone if the configuration names some of its layers."""
    for level in levels_of(config):
        has_stages = any(key.endswith(("indices", "layer_ids", "hook_ids", "visual_indexes")) for key in vars(level))
        for key in DEPTHS:
            depth = vars(level).get(key)
            if isinstance(depth, int) and depth > layers and not has_stages:
                setattr(level, key, layers)
                for other, each in list(vars(level).items()):
                    if isinstance(each, list) and len(each) == depth:
                        setattr(level, other, each[-layers:])


def judge(kind, name, layers, runs):
    with tempfile.TemporaryDirectory() as folder:
        try:
            with fetching_nothing():
                model = build(kind, name, layers, folder)
        except Exception as error:
            return "unbuilt", str(error).strip().partition("\n")[0][:100]
        try:
            analysis = sw.analyze(folder, trace_cache=False)
        except sw.ShapewiseError as error:
            return "refused", str(error)
    if analysis.parameters != model.num_parameters():
        return "wrong", f"{analysis.parameters:,} parameters for {model.num_parameters():,}"
    remarks = [" ".join(analysis.symbols), *sorted({str(gap).rpartition(": ")[2] for gap in analysis.gaps})]
    if not any(each.startswith("past.") for each in analysis.inputs):
        for level in levels_of(model.config):
            level.pad_token_id = getattr(level, "pad_token_id", None) or 0  # without which a classifier takes no batch
        with suppress(ValueError):  # it has no experts
            model.set_experts_implementation("batched_mm")  # whose products the counter sees
        faults, compared = differences(analysis, model, SIZES[:runs])
        if faults:
            return "wrong", faults[0]
        remarks.append(f"equal to {compared} runs")
    return "analysed", "; ".join(remarks)


def cause(message):
    """A refusal without its model's name, its line and its numbers."""
    return re.sub(r"\b[A-Z]\w*[a-z0-9][A-Z]\w+|\d+", "…", re.sub(r"^cannot .*?(, at .*\))?: ", "", message))[:90]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE[:CLASS]", help="these, in place of a draw")
    parser.add_argument("-n", type=int, default=100, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--causal", action="store_true", help="causal language models alone")
    parser.add_argument("--layers", type=int, help="cut each stack to this depth, which is quicker")
    parser.add_argument("--runs", type=int, default=len(SIZES), help="at how many sizes to compare with torch")
    parser.add_argument("--seconds", type=int, default=600, help="the time limit for each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a forked child would wait for ever on the threads of its parent
    logging.disable(logging.CRITICAL)
    judge("bert", "BertModel", 1, 1)  # each child then starts with everything imported
    verdicts, causes = Counter(), Counter()
    print_header("Model type", "Class", "Verdict", "Seconds", "Remarks")
    for kind, name in draw(options):
        if verdicts.total() == options.n and not options.types:
            break
        start = time.monotonic()
        verdict, remarks = apart(judge, (kind, name, options.layers, options.runs), options.seconds)
        if verdict != "unbuilt" or options.types:
            print_row(kind, name, verdict, f"{time.monotonic() - start:.0f}", remarks)
        if verdict != "unbuilt":
            verdicts[verdict] += 1
        if verdict == "refused":
            causes[cause(remarks)] += 1
    print("\n" + ", ".join(f"{verdicts[each]} {each}" for each in ("analysed", "refused", "unfinished", "wrong")))
    for text, count in causes.most_common():
        print(f"{count:4}  {text}")
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
