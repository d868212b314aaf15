"""Generates text with a result of `--shared-cache`, whose KV cache stays in one set of buffers.

shapewise optimize examples/masked_decoder.onnx -o shared.onnx --target onnxruntime --shared-cache
python examples/generate.py shared.onnx "Once upon a time"

That model is untrained, and its tokens are bytes. For a real one, add `--tokenizer owner/repo` (needs transformers).
A model with a chat template is then asked the prompt as a question.
"""

import argparse
import json
from itertools import takewhile

import numpy as np
import onnxruntime

TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def generate(path, prompt, count):
    """Yields the likeliest `count` tokens after those of the prompt."""
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    if "shapewise.shared_cache" not in metadata:
        raise SystemExit(f"{path} has no shared cache: make it with --target onnxruntime --shared-cache")
    shared = json.loads(metadata["shapewise.shared_cache"])
    inputs, logits = {each.name: each for each in session.get_inputs()}, session.get_outputs()[0].name

    # Each past and its present are bound once, to one buffer with room for the whole text. It needs no clearing.
    binding = session.io_binding()
    binding.bind_output(logits)
    for past, present in shared["pairs"].items():
        _, heads, _, width = inputs[past].shape
        shape = 1, heads, len(prompt) + count, width
        buffer = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, TYPES[inputs[past].type])
        binding.bind_ortvalue_input(past, buffer)
        binding.bind_ortvalue_output(present, buffer)

    new, total = list(prompt), 0
    for _ in range(count):
        total += len(new)
        # The mask's length says how many tokens the buffers hold, the new ones included.
        feeds = {"input_ids": new, shared["mask"]: [1] * total, "position_ids": range(total - len(new), total)}
        arrays = {name: np.array([row], np.int64) for name, row in feeds.items() if name in inputs}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(logits)  # again, since its shape may change
        session.run_with_iobinding(binding)
        new = [int(binding.get_outputs()[0].numpy()[0, -1].argmax())]
        yield new[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--tokenizer")
    given = parser.parse_args()
    if given.tokenizer:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(given.tokenizer)
        question = [{"role": "user", "content": given.prompt}]
        chat = tokenizer.chat_template and tokenizer.apply_chat_template(question, add_generation_prompt=True)
        tokens = generate(given.model, chat["input_ids"] if chat else tokenizer.encode(given.prompt), given.tokens)
        answer = tokenizer.decode(list(takewhile(lambda token: token != tokenizer.eos_token_id, tokens)))
        print(answer if chat else given.prompt + answer)
    else:
        prompt = given.prompt.encode()
        print(prompt + bytes(generate(given.model, prompt, given.tokens)))
