def group_size_for(widths: list[int]) -> int | None:
    return next((size for size in (128, 64, 32) if all(width % size == 0 for width in widths)), None)
