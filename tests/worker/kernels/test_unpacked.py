import pytest
import torch

from tokenloom_worker.kernels.cpu import unpacked


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(1, 1, 16), (17, 70, 48), (300, 129, 592)])
def test_a_product_is_that_of_the_widened_factors(dtype, rows, outputs, depth):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, depth).to(dtype), torch.randn(outputs, depth).to(dtype)
    x[-1, 0] = torch.nan
    assert unpacked.can_multiply(weight) and not unpacked.can_multiply(weight[:, 1:].contiguous())

    product, expected = unpacked.multiply(x, weight), x.float() @ weight.float().T

    torch.testing.assert_close(product, expected, atol=1e-3, rtol=0, equal_nan=True)
