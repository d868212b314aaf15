"""Every decoder that transformers has, sized from config.json and then really run. Needs the `bench` extra.

python benchmarks/checkpoints.py [--defaults] [-n 100] [--seed 0] [MODEL_TYPE...]

Each default configuration is narrowed, but keeps its depth. Its parameters, its cache and its MACs must be those of a
real run, within a sliding window and beyond it. With --defaults nothing is narrowed or run, and the parameters must be
those of `num_parameters()`.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from common import apart, print_header, print_row
from transformers.models.auto import modeling_auto

import shapewise as sw
from shapewise.torch.checkpoints.building import fetching_nothing

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import BASE, GROUPED, TINY, against_a_run, real_model, real_step
from support.shrinking import shrunk

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MOST_PARAMETERS = 400_000_000


def configurations(kind, narrow):
    """In the order in which they are tried."""
    default = transformers.AutoConfig.for_model(kind)
    if default.is_encoder_decoder:
        return
    named = {"model_type": kind, "architectures": [CLASSES[kind]]}
    entries = default.to_dict() | named
    if "is_decoder" in entries:
        entries["is_decoder"] = True
    yield shrunk(entries) if narrow else entries
    if narrow and not default.sub_configs:  # some defaults lack a size
        yield named | BASE | TINY.get(kind, GROUPED)


def runnable(kind, narrow, folder):
    """The first of them whose model runs. At its full size, it is only built."""
    failure = "an encoder-decoder"
    for entries in configurations(kind, narrow):
        try:
            transformers.AutoConfig.for_model(**entries).save_pretrained(folder)
            with torch.device("meta"):
                model = real_model(transformers.AutoConfig.from_pretrained(folder))
            if not narrow:
                return model
            if model.num_parameters() > MOST_PARAMETERS:
                raise ValueError(f"{model.num_parameters():,} parameters are left")
            real_step(model := real_model(model.config), 2, 1)
        except Exception as error:
            failure = f"{error!r:.150}" if failure == "an encoder-decoder" else failure
        else:
            return model
    raise ValueError(failure)


def judge(kind, narrow):
    with tempfile.TemporaryDirectory() as folder:
        try:
            with fetching_nothing():
                model = runnable(kind, narrow, folder)
        except Exception as error:
            return "unbuilt", str(error).strip().partition("\n")[0][:150]
        try:
            analysis = sw.analyze(folder, trace_cache=False)
            llm = analysis.llm()
        except sw.ShapewiseError as error:
            return "refused", str(error)
    pairs = against_a_run(analysis, model) if narrow else {"parameters": (llm.parameters, model.num_parameters())}
    if faults := [f"{name}: {ours} for {real}" for name, (ours, real) in pairs.items() if ours not in (real, None)]:
        return "wrong", "; ".join(faults)
    verdict = "for long contexts only" if any(ours is None for ours, _ in pairs.values()) else "equal"
    return verdict, "; ".join([*map(str, analysis.requirements), *sorted({gap.reason for gap in analysis.gaps})])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="these, in place of a draw")
    parser.add_argument("--defaults", action="store_true", help="at their full size, without a run")
    parser.add_argument("-n", type=int, help="how many to draw (all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=600, help="the time limit for each")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a forked child would wait for ever on the threads of its parent
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    judge("gpt2", narrow=True)  # each child then starts with everything imported
    gc.freeze()
    verdicts = Counter()
    print_header("Model type", "Verdict", "Seconds", "Remarks")
    for kind in options.types or random.Random(options.seed).sample(sorted(CLASSES), len(CLASSES)):
        start = time.monotonic()
        verdict, remarks = apart(judge, (kind, not options.defaults), options.seconds)
        print_row(kind, verdict, f"{time.monotonic() - start:.0f}", remarks)
        verdicts[verdict] += 1
        if verdicts.total() - verdicts["unbuilt"] == options.n:
            break
    print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
