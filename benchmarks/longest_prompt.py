"""The longest prompt that the corpus's Llama fits in 2 GiB, with each option: python benchmarks/longest_prompt.py"""

from bisect import bisect_left

from common import corpus, print_header, print_row

import shapewise as sw

MEMORY, STEP, MOST = "2GiB", 512, 33_000


def longest_as_it_is(analysis):
    return analysis.at(batch=1, past=0, total="seq").largest("seq", MEMORY, runtime="arena")


def longest_with_tiling(model, start):
    """The model is tiled anew for each length, in steps."""

    def fails(length):
        try:
            sw.optimize(
                model,
                "DeadCode",
                memory=MEMORY,
                runtime="arena",
                at={"batch": 1, "seq": length, "past": 0, "total": length},
            )
        except sw.BudgetError:
            return True
        return False

    lengths = range(start // STEP * STEP, MOST, STEP)
    return lengths[bisect_left(lengths, True, key=fails) - 1]


if __name__ == "__main__":
    original = corpus().load("llama_script")
    print_header("Options", "Tokens", "With `--memory` too")
    print_row("The original", f"{longest_as_it_is(sw.analyze(original)):,}", "")
    for title, options in {
        "None": {},
        "`--last-token`": {"last_token": True},
        "`--target onnxruntime`": {"target": "onnxruntime"},
        "`--target onnxruntime --last-token`": {"target": "onnxruntime", "last_token": True},
        "The same with `--no-padding`": {"target": "onnxruntime", "last_token": True, "no_padding": True},
    }.items():
        result = sw.optimize(original, "default+ShapesFromInputs", **options)
        whole = longest_as_it_is(result.after)
        print_row(title, f"{whole:,}", f"{max(whole, longest_with_tiling(result.model, whole)):,}")
