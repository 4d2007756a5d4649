import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fedet
from fedet.compiler import check_parity
from tests.compiler.support import ROWS, Lambda, few


@few(12)
@given(
    st.sampled_from([(), (3,), (2, 3)]),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from(["mean", "sum"]),
    st.sampled_from(["plain", "ignore", "soft"]),
    st.booleans(),
    st.booleans(),
)
def test_cross_entropy(tokens, smoothing, reduction, targets, weighted, optimize):
    torch.manual_seed(0)
    y = torch.randint(0, 4, (ROWS, *tokens))
    if targets == "soft":
        y = torch.randn(ROWS, 4, *tokens).softmax(1)
    elif targets == "ignore":
        y[1] = -100
    weight = torch.rand(4) + 0.5 if weighted else None
    loss = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
    model = Lambda(lambda m, x: m.linear(x).movedim(-1, 1), linear=nn.Linear(3, 4))
    check_parity(model, loss, (torch.randn(ROWS, *tokens, 3), y), optimize=optimize)


def focal(output, y):
    entropy = F.cross_entropy(output, y.argmax(1), reduction="none")
    return ((1 - (-entropy).exp()) ** 2 * entropy).mean()


LOSSES = {
    "mse": nn.MSELoss(),
    "l1": nn.L1Loss(),
    "huber": nn.HuberLoss(delta=0.5),
    "smooth l1": nn.SmoothL1Loss(),
    "bce with logits": nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])),
    "bce": lambda output, y: F.binary_cross_entropy(output.sigmoid(), y),
    "kl": lambda output, y: F.kl_div(output.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "cosine": lambda output, y: 1 - F.cosine_similarity(output, y).mean(),
    "focal": focal,
    "rows mixed": lambda output, y: F.cross_entropy(output @ y.T, torch.arange(len(y))),
    "root of batch size": lambda output, y: (output - y).norm() / output.shape[0] ** 0.5,
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_other_losses(name, optimize):
    torch.manual_seed(0)
    example = torch.randn(ROWS, 4), torch.rand(ROWS, 3)
    check_parity(nn.Linear(4, 3), LOSSES[name], example, optimize=optimize)


def test_a_loss_that_reads_the_models_weights():
    model = nn.Linear(4, 3)
    weights = list(model.parameters())

    def loss(output, y):
        return F.mse_loss(output, y) + sum(weight.square().sum() for weight in weights)

    check_parity(model, loss, (torch.randn(ROWS, 4), torch.rand(ROWS, 3)))


@pytest.mark.parametrize(
    ("loss", "good", "bad"),
    [
        (lambda out, y: (out * F.one_hot(y, 3)).mean(), [0, 2], [0, 3]),
        (lambda out, y: (out * F.one_hot(y - 1, 3)).mean(), [1, 3], [0, 3]),
        (lambda out, y: F.binary_cross_entropy(out[:, 0].sigmoid(), y), [0.0, 1.0], [-1.0, 1.0]),
    ],
)
@pytest.mark.filterwarnings("ignore:The program reports no accuracy")
def test_labels_that_pytorch_refuses_are_refused(loss, good, bad):
    x = torch.randn(2, 4)
    trainer = fedet.Trainer(check_parity(nn.Linear(4, 3), loss, (x, torch.tensor(good))))
    with pytest.raises(fedet.DataError, match="range"):
        trainer.fit((x, bad))
