"""Whether this process can still use the GPU."""

import torch


def is_spoilt() -> bool:
    """After an illegal access it can launch nothing. After a failed capture, it may draw no random number.

    This also gives back the memory that torch has cached, which the next process may need.
    """
    if not torch.cuda.is_initialized():
        return False
    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            torch.rand(1, device="cuda")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return True
    return False
