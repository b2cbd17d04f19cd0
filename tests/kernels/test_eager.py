import pytest
import torch

from launcher.kernels.eager import without_hidden_compiles


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="torch has no such kernels before 2.13")
def test_pytorchs_own_triton_kernels_and_cudnns_attention_are_off_only_within_the_block():
    def are_on():
        return torch.backends.python_native.triton.enabled, torch.backends.cuda.cudnn_sdp_enabled()

    with without_hidden_compiles():
        assert are_on() == (False, False)
    assert are_on() == (True, True)
