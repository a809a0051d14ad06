import pytest
import torch

from shrinklab.runtime import arithmetic


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("inputs", [0, 48])
def test_linear_is_torchs_on_sliced_and_transposed_tensors(rows, inputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 96)[:, 96 - inputs :], torch.randn(inputs, 40).T, torch.randn(40)
    torch.testing.assert_close(arithmetic.linear(x, weight, bias), x @ weight.T + bias, rtol=1e-4, atol=1e-4)


def test_a_method_that_learns_still_gets_its_gradients():
    layer, x = torch.nn.Linear(48, 8), torch.randn(64, 48)
    with arithmetic.fast_linears():
        layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(8, -1), rtol=1e-4, atol=1e-4)
