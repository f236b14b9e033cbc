"""Work that spans `%%ddp` cells."""

import pytest

DDP = "%%ddp --backend gloo"

MAKE = """\
def make():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

x = torch.arange(8.0).view(4, 2)
model, optimizer, scheduler = make()
"""
TRAIN = """\
ddp = DDP(model)
optimizer.zero_grad()
ddp(x[rank::2]).pow(2).mean().backward()
optimizer.step()
"""
ALL = "--keep model,optimizer,scheduler"


@pytest.fixture(autouse=True)
def fresh_variables(run):
    run("%reset_selective -f ^(trainer|net|epoch|order|mine)$")
    assert run(MAKE).out == ""


def test_three_cells_train_as_one_process_does_in_three_steps(run):
    for _ in range(3):
        ran = run(f"{DDP} {ALL}\n{TRAIN}scheduler.step()")
        assert (ran.out, ran.stream("stderr")) == ("", "")
    compare = """\
def alone():
    model, optimizer, scheduler = make()
    for _ in range(3):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
        scheduler.step()
    return model

torch.testing.assert_close(model.state_dict(), alone().state_dict())
print(optimizer.param_groups[0]["params"][0] is model[0].weight, scheduler.optimizer is optimizer)
"""
    assert run(compare).out == "True True\n"


def test_a_scheduler_that_steps_first_still_gets_torchs_warning(run):
    assert "scheduler.step()` before `optimizer.step()`" in run(f"{DDP}\nscheduler.step()").stream("stderr")


def test_a_variable_that_the_cell_does_not_use_stays_tied(run):
    assert run(f"{DDP} {ALL}\nmodel(x);").out == ""
    assert run("print(optimizer.param_groups[0]['params'][0] is model[0].weight)").out == "True\n"


def test_a_wrapper_comes_back_as_its_module_and_says_so(run):
    for _ in range(2):
        assert run(f"{DDP} {ALL}\nmodel = DDP(model)").out == (
            "--keep: `model` came back without its DDP wrapper. Wrap it again in the next cell.\n"
        )
    assert run("print(type(model).__name__)").out == "Sequential\n"


def test_parameters_that_differ_are_named(run):
    assert run(f"{DDP} {ALL}\n{TRAIN.replace('DDP(model)', 'model')}").out.startswith(
        "--keep: the parameters of rank 1 differ from rank 0's (model.0.weight and "
    )


def test_buffers_and_plain_values_may_differ(run):
    body = "net = nn.BatchNorm1d(2)\nnet(x * rank)\nmine = torch.tensor(rank)"
    assert run(f"{DDP} --keep net,mine\n{body}").out == ""
    assert run("print(mine)").out == "tensor(0)\n"


@pytest.mark.parametrize(
    ("kept", "stray", "old"),
    [
        ("model", "optimizer", "model"),
        ("optimizer,scheduler", "model", "optimizer"),
        ("model,optimizer", "scheduler", "optimizer"),
    ],
)
def test_what_is_left_tied_to_an_old_value_is_named(run, kept, stray, old):
    assert run(f"{DDP} --keep {kept}\n{TRAIN}").out == (
        f"--keep: `{stray}` is still tied to the old `{old}`, not to the kept one. Keep `{stray}` too.\n"
    )


def test_a_new_optimizer_without_its_model_is_named(run):
    run("del optimizer, scheduler")
    assert run(f"{DDP} --keep optimizer\noptimizer = torch.optim.SGD(model.parameters())").out == (
        "--keep: `optimizer` came back with its own copy of the parameters. Keep their model too.\n"
    )


def test_a_repeated_shuffle_is_pointed_out_and_the_advice_ends_it(run):
    shuffle = "order = next(iter(torch.utils.data.DataLoader(range(50), 50, shuffle=True))).tolist()"

    def twice(start):
        orders, said = [], []
        for _ in range(2):
            said.append(run(f"{DDP} {ALL},order,epoch\n{start}\n{shuffle}\nepoch += 1").out)
            orders.append(run("print(order)").out)
        return orders[0] == orders[1], said

    run("epoch = 0")
    advice = "torch.manual_seed(epoch * world_size + rank)"
    repeats, (first, second) = twice("")
    assert repeats and first == "" and advice in second
    assert twice(advice) == (False, ["", ""])


@pytest.mark.parametrize(("option", "shown"), [("--keep", "0"), ("--pull", "[0, 1]")])
def test_a_value_that_cannot_travel_is_named_and_the_others_arrive(run, option, shown):
    body = (
        "from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh\n"
        "spread = distribute_tensor(x, init_device_mesh('cpu', (2,)), [Shard(0)])\nmine = rank"
    )
    assert run(f"{DDP} {option} spread,mine\n{body}").error == (
        "CannotSend: cannot send `spread` (a DTensor) back from the ranks: a DTensor is spread over the "
        "ranks, though its `.full_tensor()` can travel.\nThese did come back: mine."
    )
    assert run("print(mine, 'spread' in globals())").out == f"{shown} False\n"


def test_a_misspelt_name_loses_no_other(run):
    assert run(f"{DDP} --keep mine,absent\nmine = 7").error == (
        "ValueError: --keep: rank 0 has no variable named absent\nThese did come back: mine."
    )
    assert run("print(mine)").out == "7\n"


def test_a_cell_that_fails_keeps_nothing(run):
    run("mine = 'old'")
    assert "ZeroDivisionError" in run(f"{DDP} --keep mine\nmine = 'new'\n1 / (1 - rank)").error
    assert run("print(mine)").out == "old\n"


def test_a_kept_class_shows_its_own_cells_lines_in_a_later_traceback(run):
    define = "class Trainer:\n    def fit(self):\n        raise ValueError('mine')\ntrainer = Trainer()"
    run(f"{DDP} --keep trainer\n{define}")
    ran = run(f"{DDP}\npass\npass\ninnocent = 1\ntrainer.fit()")
    assert "line 4, in fit\n    raise ValueError('mine')" in ran.traceback


@pytest.mark.parametrize("header", [f"{DDP}\n", ""], ids=["on ranks", "in the notebook"])
def test_a_name_from_an_earlier_cell_gets_a_hint_that_works(run, header):
    run("%reload_ext gradclinic")
    run(f"{DDP}\nmine = 3")
    ran = run(f"{header}print(mine)")
    assert ran.error.endswith("NameError: name 'mine' is not defined")
    assert ran.stream("stderr").count("`%%ddp --keep mine`") == 1
    assert run(f"{header}print(never_made)").stream("stderr") == ""
    run(f"{DDP} --keep mine\nmine = 3")
    assert run(f"{header}print(mine)").out.endswith("3\n")
