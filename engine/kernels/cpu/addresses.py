import torch
from torch import Tensor


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the C++ kernels need a contiguous {dtype} tensor here")
    return tensor.data_ptr()
