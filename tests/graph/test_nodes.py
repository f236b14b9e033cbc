import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gradclinic.graph.nodes import saved_tensors, storage_of, walk


def states(node):
    return {saved.name: saved.state for saved in saved_tensors(node)}


class ExpOfProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        result = (a * b).exp()
        ctx.save_for_backward(a, None, b, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        a, _, b, result = ctx.saved_tensors
        return grad * result * b, grad * result * a


@pytest.fixture
def w():
    return torch.ones(3, 4, requires_grad=True)


def test_only_the_tensors_that_backward_needs_are_listed(w):
    x = torch.ones(2, 3)
    (saved,) = saved_tensors((x @ w).grad_fn)
    assert (saved.name, saved.state, saved.shape, saved.nbytes) == ("self", "live", (2, 3), 24)
    assert saved.storage == storage_of(x)[0]


def test_backward_frees_saved_tensors_unless_the_graph_is_retained(w):
    y = w.tanh()
    y.sum().backward(retain_graph=True)
    assert states(y.grad_fn) == {"result": "live"}
    y.sum().backward()
    assert states(y.grad_fn) == {"result": "freed"}


@pytest.mark.parametrize("shape", [(), (3,), (3, 4)])
@pytest.mark.parametrize("leaf", [True, False])
def test_a_stale_tensor_has_its_shape_and_both_versions(shape, leaf):
    x = torch.ones(shape, requires_grad=True)
    x = x if leaf else x + 1
    with torch.no_grad():
        x.add_(1)
    y = x.sin()
    with torch.no_grad():
        x.add_(1).add_(1)
    (saved,) = saved_tensors(y.grad_fn)
    assert (saved.state, saved.shape, saved.saved_version, saved.current_version) == ("stale", shape, 1, 3)


def test_a_custom_function_is_read_in_each_state(w):
    b = torch.ones(3, 4)
    y = ExpOfProduct.apply(w, b)
    assert states(y.grad_fn) == {"tensors[0]": "live", "tensors[2]": "live", "tensors[3]": "live"}
    y.sum().backward()
    assert states(y.grad_fn) == {"tensors": "freed"}
    y = ExpOfProduct.apply(w, b)
    b.add_(1)
    assert list(states(y.grad_fn).values()).count("stale") == 1


def test_a_custom_functions_own_output_can_go_stale(w):
    y = ExpOfProduct.apply(w, w)
    node = y.grad_fn
    y.add_(1)
    assert list(states(node).values()).count("stale") == 1


def test_a_list_of_indices_is_read(w):
    y = w[:, torch.tensor([0, 1])]
    assert states(y.grad_fn) == {"indices[1]": "live"}
    y.sum().backward()
    assert states(y.grad_fn) == {"indices": "freed"}


def test_reading_a_checkpoint_does_not_run_its_forward_again(w):
    calls = []
    y = checkpoint(lambda t: (calls.append(1), t.sin())[1], w, use_reentrant=False)
    assert states(y.grad_fn) == {"self": "packed"}
    assert calls == [1]
    y.sum().backward()
    assert torch.equal(w.grad, w.detach().cos())
    assert states(y.grad_fn) == {"self": "freed"}


def test_sparse_and_meta_tensors_are_read(w):
    sparse = torch.sparse.mm(torch.eye(3).to_sparse(), w)
    meta = torch.ones(2, device="meta", requires_grad=True).sin()
    assert [saved.storage for saved in saved_tensors(meta.grad_fn)] == [None]
    assert set(states(sparse.grad_fn).values()) == {"live"}


def test_walk_visits_a_shared_node_once_and_has_no_depth_limit(w):
    y = w
    for _ in range(3000):
        y = y + y
    assert sum(1 for _ in walk([y.grad_fn, None, y.grad_fn])) == 3001
