"""What an engine needs of a pretended sm_89 GPU, beyond building the model."""

from unittest.mock import MagicMock

import torch

from vllm_hybrid_moe.plugin.description.pretence import pretend_gpu


def pretend():
    """Before anything else imports vLLM."""
    pretend_gpu()

    from vllm.platforms import current_platform
    from vllm.triton_utils import triton
    from vllm.utils import system_utils, torch_utils
    from vllm.v1.worker import utils
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
    from vllm.v1.worker.gpu import buffer_utils, model_runner

    type(current_platform).is_pin_memory_available = classmethod(lambda cls: False)
    triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    # Workers must be forked, to inherit all this.
    system_utils.cuda_is_in_bad_fork = lambda: False
    utils._zero_kv_blocks_kernel = MagicMock()
    torch_utils._aux_stream = MagicMock()
    buffer_utils.is_uva_available, buffer_utils.UvaBuffer = lambda: True, UvaBuffer
    model_runner.new_d2h_stream = model_runner.Sampler = MagicMock()
    torch.ops._C.gptq_marlin_repack = lambda codes, k, n, bits: codes.new_empty(
        k // 16, n * bits // 2
    )
