"""The check before saved values go into a tensor of another dtype."""

import torch

from distckpt.errors import StateMismatchError
from distckpt.tensors.sharding import DTYPE_NAMES


def check_range(values: torch.Tensor, destination: torch.Tensor, name: str) -> None:
    """Raise if finite `values` would overflow in `destination`, which has their shape and still holds its own.

    A mask that the model has built from a huge number is infinite there already, and may stay so.
    """
    if not (values.is_floating_point() and destination.is_floating_point()) or not values.numel():
        return
    # bfloat16 has the range of float32, but for its last bits.
    largest = torch.finfo(destination.dtype).max
    if torch.finfo(values.dtype).max < 2 * largest:
        return
    values = values.float() if values.itemsize == 1 else values
    low, high = map(float, torch.aminmax(values))
    if -largest <= low and high <= largest:
        return
    converted = values.to(destination.dtype).float()
    lost = values.isfinite() & ~converted.isfinite()
    if lost.any() and (lost := lost & (destination.to(values.device).float() != converted)).any():
        raise StateMismatchError(
            f"{name} holds values as large as {float(values[lost].abs().max()):g}, which do not fit in "
            f"{DTYPE_NAMES[destination.dtype]}: load it as {DTYPE_NAMES[values.dtype]} or bfloat16"
        )
