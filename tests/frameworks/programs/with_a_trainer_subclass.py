"""usage, on two ranks: with_a_trainer_subclass.py FAULT [FIX]"""

import sys

import torch
import torch.nn.functional as F
from remedy_kit import Net, assert_trained, target
from torch import nn
from transformers import Trainer, TrainingArguments

fault, fix = [*sys.argv[1:], None][:2]


class Towers(Net):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(4, 1)

    def forward(self, x, main, side):
        return (super().forward(x) if main else 0) + (0.01 * self.side(x) if side else 0)


class Regression(Trainer):
    def compute_loss(self, model, inputs, **_):
        x = inputs["x"]
        if fault == "static":
            return F.mse_loss(model(x, True, self.state.global_step != 3), target(x))
        first = model(x, True, False)  # twice
        second = model(x, False, True)  # twice
        return F.mse_loss(first + second, target(x))


if fault == "static":
    options = {"ddp_static_graph": not fix, "ddp_find_unused_parameters": bool(fix)}
else:
    options = {"ddp_find_unused_parameters": False} if fix else {}
quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
arguments = TrainingArguments("out", use_cpu=True, learning_rate=0.03, **quiet, **options)
model = Towers()
Regression(model, arguments, train_dataset=[{"x": row} for row in torch.randn(320, 4)]).train()
assert_trained(model)
