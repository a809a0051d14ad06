"""What to do when the GPU's memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shrinklab.runtime import device

Item = TypeVar("Item")
Result = TypeVar("Result")
# torch's allocator raises its own error, but CUDA's libraries and ROCm's raise a RuntimeError.
SIGNS = ("CUDA out of memory", "CUDA error: out of memory", "HIP out of memory", "_STATUS_ALLOC_FAILED")


def is_exhausted(error: BaseException) -> bool:
    """Tell whether an error means that the GPU is out of memory."""
    if not isinstance(error, RuntimeError):
        return False
    return type(error).__name__ == "OutOfMemoryError" or any(sign in str(error) for sign in SIGNS)


def release_held_by(error: BaseException | None) -> None:
    """Free the tensors that an error's traceback refers to. Jupyter keeps the last traceback until the next error."""
    while error:
        # Clearing the frames is not enough: a finished frame keeps its function, and any copy of its local variables.
        entry = error.__traceback__
        while entry:
            entry.tb_next, entry = None, entry.tb_next
        error = error.__context__
    device.release_memory()


def in_batches(
    items: Sequence[Item], size: Callable[[Item], int], work: Callable[[Sequence[Item]], Result]
) -> Iterator[tuple[Sequence[Item], Result]]:
    """Yield each batch of the items with the result of `work` on it. `size` gives a batch's length from its first item.

    A batch that exhausts the GPU is tried again at half the length, and later batches are reduced in proportion.
    """
    share = 1.0
    while items:
        wanted = max(1, size(items[0]))
        batch = items[: max(1, round(share * wanted))]
        try:
            result = work(batch)
        except RuntimeError as error:
            if len(batch) == 1 or not is_exhausted(error):
                raise
            release_held_by(error)
            share = len(batch) // 2 / wanted
        else:
            items = items[len(batch) :]
            yield batch, result
