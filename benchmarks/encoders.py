"""Encoders with their published weights, exported as their users export them."""

import torch
import transformers

CHECKPOINTS = {
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "mpnet_embedder": "sentence-transformers/all-mpnet-base-v2",
}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class MaskedMean(Logits):
    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).expand(states.size()).to(states.dtype)
        return torch.nn.functional.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


def export(module, path, *, dynamo=False):
    names, ids = ["input_ids", "attention_mask"], torch.full((2, 9), 5)
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    axes = {name: {0: "batch", 1: "seq"} for name in names}
    how = {"dynamic_shapes": axes, "external_data": False} if dynamo else {"dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(module.eval(), (ids, mask), path, input_names=names, output_names=["y"], dynamo=dynamo, **how)


def export_checkpoint(name, path, *, dynamo=False):
    if name.endswith("embedder"):
        module = MaskedMean(transformers.AutoModel.from_pretrained(CHECKPOINTS[name]))
    else:
        module = Logits(transformers.AutoModelForSequenceClassification.from_pretrained(CHECKPOINTS[name]))
    export(module, path, dynamo=dynamo)
