"""usage, on two ranks: with_a_wrapper.py (accelerate | fabric) FAULT [FIX]"""

import sys

import torch
import torch.nn.functional as F
from remedy_kit import Net, assert_trained, sgd, target
from torch import nn
from torch.utils.data import DataLoader

framework, fault, fix = [*sys.argv[1:], None][:3]
net = Net()
if fault == "unused":
    net.side = nn.Linear(4, 1)
optimizer, loader = sgd(net), DataLoader(torch.randn(320, 4), batch_size=16, shuffle=True)
searches = fault == "unused" and bool(fix)

if framework == "accelerate":
    from accelerate import Accelerator, DistributedDataParallelKwargs

    runner = Accelerator(
        cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=searches)]
    )
    model, optimizer, loader = runner.prepare(net, optimizer, loader)
else:
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    runner = Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy(find_unused_parameters=searches))
    runner.launch()
    (model, optimizer), loader = runner.setup(net, optimizer), runner.setup_dataloaders(loader)

if fault == "attribute":
    print((runner.unwrap_model(model) if fix else model).head)  # attribute

if fault == "gather" and (fix or runner.is_main_process):  # gather
    runner.gather(torch.ones(1))  # gather

for _ in range(4):
    for x in loader:
        optimizer.zero_grad()
        if fault != "bypass" or fix:
            out = model(x)
        elif framework == "accelerate":
            out = runner.unwrap_model(model)(x)  # bypass
        else:
            out = net(x)  # bypass
        runner.backward(F.mse_loss(out, target(x)))  # bypass
        optimizer.step()
if fix or fault == "none":
    assert_trained(net)
