"""Writes tiny-bert/: the checkpoint of a one-layer text classifier with untrained weights. Needs transformers."""

from pathlib import Path

import torch
from transformers import BertConfig, BertForSequenceClassification

if __name__ == "__main__":
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=128,
    )
    BertForSequenceClassification(config).save_pretrained(Path(__file__).with_name("tiny-bert"))
