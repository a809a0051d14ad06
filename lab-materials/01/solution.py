def int4_bytes(rows: int, columns: int, group_size: int) -> int:
    return rows * columns // 2 + 2 * rows * (columns // group_size)
