"""Federated fine-tuning of a pretrained ResNet-18 on handwritten digits, at 32 x 32.

    python examples/resnet18.py          # a new head on the frozen backbone
    python examples/resnet18.py --full   # every layer, BatchNorm statistics included

Needs the `pretrained` and `demo` extras, and downloads timm/resnet18.a1_in1k.
"""

import sys

import timm
import torch
from torch.nn import functional as F

import fedet
from fedet.data import digits, iid


def build_model(full):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    if not full:
        model.requires_grad_(False).eval()  # In eval mode BatchNorm keeps its statistics.
        model.get_classifier().requires_grad_(True).train()
    return model


def enlarged(data):
    x, y = data
    return F.interpolate(torch.tensor(x), size=32, mode="bilinear").repeat(1, 3, 1, 1), y


def main(full=False):
    torch.manual_seed(0)
    train, test = map(enlarged, digits())
    model = build_model(full)
    program = fedet.export(model, F.cross_entropy, (train[0][:32], train[1][:32]))

    def config(number):
        return {"optimizer": "adamw", "lr": 5e-3 if number <= 3 else 1e-3}

    result = fedet.simulate(program, iid(train, 3), rounds=6, test=test, config=config)

    fedet.apply_state(model, result.state_dict)
    accuracy = (model.eval()(test[0]).argmax(1).numpy() == test[1]).mean()
    print(f"Accuracy in PyTorch: {accuracy:.1%}. {len(result.state_dict)} tensors travel.")
    return accuracy, result


if __name__ == "__main__":
    main(full="--full" in sys.argv)
