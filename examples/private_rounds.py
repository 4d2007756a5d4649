"""Train on handwritten digits with client-level differential privacy, and report what it cost.

Run it with `python examples/private_rounds.py`. It needs `pip install 'fedet[demo]'`.
"""

import torch
from torch import nn

import fedet
from fedet.data import digits, iid

CLIENTS = 200

train, test = digits()
torch.manual_seed(0)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
batch = tuple(torch.from_numpy(array[:8]) for array in train)
program = fedet.export(model, nn.CrossEntropyLoss(), batch)

strategy = fedet.central_dp(clients=CLIENTS, noise_multiplier=2.0, clipping_norm=2.0, max_epsilon=8)
result = fedet.simulate(
    program, iid(train, CLIENTS), rounds=20, strategy=strategy, config={"lr": 2.0}, test=test
)
accuracy = result.history[-1].metrics["accuracy"]
print(f"Accuracy {accuracy:.1%} after {len(result.history)} rounds, at ε = {result.epsilon:.2f}")
