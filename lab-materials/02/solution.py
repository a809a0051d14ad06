def round_asymmetric(values: list[float], bits: int) -> list[float]:
    low = min(values)
    step = (max(values) - low) / (2**bits - 1)
    return [low + round((value - low) / step) * step for value in values] if step else values
