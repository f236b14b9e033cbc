import torch
from torch import nn

import gradclinic


def _call(module, *arguments):
    return gradclinic.DataParallel(module)(torch.randn(4, 2), *arguments)


def read_from_outside():
    """`attention`"""

    class Net(nn.Linear):
        def forward(self, x):
            self.attention = x.softmax(1)  # cause
            return super().forward(x)

    net = Net(2, 2)
    _call(net)
    return net.attention


def read_through_the_wrapper():
    class Net(nn.Linear):
        def forward(self, x):
            self.attention = x.softmax(1)  # cause
            return super().forward(x)

    model = gradclinic.DataParallel(Net(2, 2))
    model(torch.ones(4, 2))
    return model.attention


def still_none():
    class Net(nn.Linear):
        kl = None

        def forward(self, x):
            self.kl = self.weight.pow(2).sum()  # cause
            return super().forward(x)

    net = Net(2, 2)
    out = _call(net)
    penalty = net.kl
    return out.sum() + 0.1 * penalty


def in_a_submodule_and_nothing_raises():
    class Router(nn.Linear):
        def forward(self, x):
            self.balance = self.weight.pow(2).sum()  # cause
            return super().forward(x)

    net = nn.Sequential(nn.Linear(2, 2), Router(2, 2))
    net[1].balance = 0.0
    (_call(net).sum() + net[1].balance).backward()


def counter_that_stays_at_zero():
    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1  # cause
            return super().forward(x)

    net = Net(2, 2)
    _call(net), _call(net)
    return net.calls


def buffer_rebound():
    class Net(nn.Linear):
        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean()  # cause
            return super().forward(x)

    net = Net(2, 2)
    net.register_buffer("mean", torch.zeros(()))
    _call(net)
    return net.mean.item()


def set_by_a_method_that_forward_calls():
    class Net(nn.Linear):
        def remember(self, x):
            self.memory = x  # cause

        def forward(self, x, first):
            if first:
                self.remember(x)
            return self.memory + 1

    net = Net(2, 2)
    _call(net, True)
    _call(net, False)


def set_by_a_forward_hook():
    def keep(module, inputs, output):
        module.seen = output  # cause

    net = nn.Linear(2, 2)
    net.register_forward_hook(keep)
    _call(net)
    return net.seen


def recurrent_state_never_carried():
    class Net(nn.Linear):
        def forward(self, x):
            self.state = super().forward(x + self.state).mean().detach()  # cause
            return x

    net = Net(2, 2)
    net.state = torch.zeros(())
    _call(net), _call(net)
