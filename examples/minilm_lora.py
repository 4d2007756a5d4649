"""Federated LoRA fine-tuning of MiniLM. Only the adapter and the classifier head travel.

    python examples/minilm_lora.py

Needs the `pretrained` extra, and downloads sentence-transformers/all-MiniLM-L6-v2.
"""

import itertools

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedet
from fedet.data import iid

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def build_model():
    base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    adapter = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    return get_peft_model(base, adapter).train()


def loss(output, y):
    return torch.nn.functional.cross_entropy(output.logits, y)


def reviews(things, opinions):
    """Made-up one-line reviews; `opinions` holds the bad ones, then the good ones."""
    rows = [
        (f"The {thing} was {opinion}.", label)
        for label, group in enumerate(opinions)
        for thing, opinion in itertools.product(things, group)
    ]
    texts, labels = zip(*rows, strict=True)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(list(texts), padding="max_length", max_length=12, return_tensors="np")
    return {key: tokens[key] for key in ("input_ids", "attention_mask")}, np.array(labels)


def main():
    torch.manual_seed(0)
    bad = ["awful", "boring", "a waste of money", "poor", "disappointing", "terrible"]
    good = ["great", "lovely", "worth every penny", "superb", "delightful", "excellent"]
    train = reviews(["film", "meal", "hotel", "book", "concert", "flight"], [bad, good])
    test = reviews(["museum", "coffee"], [["dreadful", "very bad"], ["wonderful", "very good"]])

    model = build_model()
    x, y = train
    program = fedet.export(model, loss, ({key: value[:8] for key, value in x.items()}, y[:8]))
    config = {"optimizer": "adamw", "lr": 3e-3, "local-epochs": 3}
    result = fedet.simulate(program, iid(train, 3), rounds=4, test=test, config=config)

    fedet.apply_state(model, result.state_dict)
    logits = model.eval()(**{key: torch.tensor(value) for key, value in test[0].items()}).logits
    accuracy = float(np.mean(logits.argmax(1).numpy() == test[1]))
    sent = sum(array.nbytes for array in result.state_dict.values())
    share = sent / sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"Accuracy in PyTorch: {accuracy:.0%}. An update is {share:.2%} of the model's bytes.")
    return accuracy, share


if __name__ == "__main__":
    main()
