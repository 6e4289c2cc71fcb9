"""A Hugging Face model, downloaded by name on first use. It skips without `transformers`."""

import importlib.util

import torch

import torchrig


@torchrig.benchmark([{"name": "distilbert/distilgpt2"}], modes=["eval", "train"], tags=["download"])
def language_model(name, device):
    if importlib.util.find_spec("transformers") is None:
        raise NotImplementedError("needs `pip install transformers`")
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    tokens = torch.randint(model.config.vocab_size, (1, 32), device=device)
    return torchrig.Model(model, {"input_ids": tokens, "labels": tokens}, loss=lambda out: out.loss)
