"""Size, speed and error of `--quantize`, beside onnxruntime's `quantize_dynamic` on the same optimised model.

python benchmarks/quantizing.py [--folder FOLDER] [--prepare] [NAME...]

Needs torch and transformers, and downloads the models, which FOLDER keeps.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path

import numpy as np
from common import print_header, print_row
from runs import MIB, session

import shapewise as sw
from shapewise.runtime.runner import Job, take_turns

DECODERS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
NAMES = ["embedder", "classifier", "mpnet_embedder", *DECODERS]
FORMS = ["float", "int8", "int4", "quantize_dynamic"]
TOKENS, SECONDS = 40, 3
# Written by a language model. Each is cut to TOKENS tokens.
TEXTS = [
    "The river had risen overnight, and by morning the lower fields were under a foot of brown water that smelled "
    "of clay, so the farmer moved his sheep up to the old orchard behind the church and waited for the rain to "
    "stop.",
    "A compiler translates source code into machine instructions, usually in several passes: it parses the text, "
    "checks the types, optimises an intermediate form, and finally allocates registers and writes an object file "
    "for the linker to read.",
    "I wanted to like this film, because the cast is wonderful and the first half hour is very funny, but the plot "
    "falls apart in the middle and the ending is so sentimental that half the audience was laughing for the wrong "
    "reason.",
    "To make the soup, fry two chopped onions in butter until they are soft, add the carrots and a litre of stock, "
    "and let it simmer for twenty minutes before you blend it and season it with salt, pepper and a little lemon "
    "juice.",
    "The central bank left interest rates unchanged on Thursday, saying that inflation had fallen faster than "
    "expected, but it warned that wages were still rising quickly and that it was too early to talk about cuts in "
    "the coming year.",
    "Photosynthesis takes place in the chloroplasts of plant cells, where light energy is used to split water and "
    "to turn carbon dioxide into sugars, while oxygen is released into the atmosphere as a by-product of the "
    "reaction in the leaves.",
    "After the war ended in 1945, many European cities had to be rebuilt almost from nothing, and governments "
    "borrowed heavily from the United States in order to repair the railways, ports and factories on which their "
    "economies depended.",
    "She scored twice in the second half, first with a header from a corner and then with a long shot that went in "
    "off the post, and the home side held on through six minutes of added time to win the cup for the first time.",
]


def export(name, path):
    from decoder import export_decoder
    from encoders import export_checkpoint
    from transformers import AutoModelForCausalLM

    if name in DECODERS:
        export_decoder(
            AutoModelForCausalLM.from_pretrained(DECODERS[name], dtype="float32", attn_implementation="eager"), path
        )
    else:
        export_checkpoint(name, path)


def prepared(name, folder):
    """The models by their forms, and the ids of the texts."""
    paths = {form: folder / f"{name}_{form}.onnx" for form in ("original", *FORMS)}
    if not (tokens := folder / f"{name}.npy").exists():
        import transformers
        from encoders import CHECKPOINTS
        from onnxruntime.quantization import quantize_dynamic

        checkpoint = (CHECKPOINTS | DECODERS)[name]
        if not paths["original"].exists():
            export(name, paths["original"])
        for form, kind in ("float", None), ("int8", "int8"), ("int4", "int4"):
            sw.optimize(paths["original"], target="onnxruntime", quantize=kind).save(paths[form])
        quantize_dynamic(paths["float"], paths["quantize_dynamic"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        np.save(tokens, tokenizer(TEXTS, truncation=True, max_length=TOKENS)["input_ids"])
    return {form: paths[form] for form in FORMS}, np.load(tokens)


def feeds_for(model, ids, past=0):
    rows, length = ids.shape
    feeds = {"input_ids": ids, "attention_mask": np.ones((rows, past + length), np.int64)}
    for each in model.get_inputs()[2:]:
        if each.name == "position_ids":
            feeds[each.name] = np.tile(np.arange(past, past + length), (rows, 1))
        else:
            feeds[each.name] = np.zeros((rows, each.shape[1], past, each.shape[3]), np.float32)
    return feeds


def perplexity(logits, ids):
    shifted = logits[:, :-1] - logits[:, :-1].max(-1, keepdims=True)
    chosen = np.take_along_axis(shifted, ids[:, 1:, None], -1)[..., 0]
    return np.exp(np.mean(np.log(np.exp(shifted).sum(-1)) - chosen))


def rows_for(name, paths, ids):
    first, is_decoder = session(paths["float"]), name in DECODERS
    batch, step = feeds_for(first, ids), feeds_for(first, ids[:1, :1], past=128)
    outputs = [session(path).run(None, batch)[0] for path in paths.values()]
    scores = [each - each.mean(-1, keepdims=True) if is_decoder else each for each in outputs]
    timed = (
        take_turns([Job(x, feeds) for x in paths.values()], SECONDS, 3) for feeds in [batch, step][: 1 + is_decoder]
    )
    times = [[f"{1000 * statistics.median(seconds):.1f}" for seconds in each] for each in timed]
    for at, (form, path) in enumerate(paths.items()):
        error = np.linalg.norm(scores[at] - scores[0]) / np.linalg.norm(scores[0])
        of_decoder = (times[1][at], f"{perplexity(outputs[at], ids):.1f}") if is_decoder else ("", "")
        size = f"{path.stat().st_size / MIB:.1f}"
        yield "" if at else name, form, size, times[0][at], f"{error:.1%}" if at else "", *of_decoder


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--prepare", action="store_true", help="only write the models")
    given = parser.parse_args()
    logging.disable()
    print_header("Model", "Form", "MiB", "Batch, ms", "Error", "Step, ms", "Perplexity")
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.names:
            paths, ids = prepared(name, given.folder or Path(scratch))
            for row in () if given.prepare else rows_for(name, paths, ids):
                print_row(*row)
