def best_span(start: list[float], end: list[float], longest: int) -> tuple[int, int]:
    spans = [(i, j) for i in range(len(start)) for j in range(i, min(i + longest, len(end)))]
    return max(spans, key=lambda span: start[span[0]] + end[span[1]])
