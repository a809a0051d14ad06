def pareto_front(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    front: list[tuple[float, float]] = []
    for size, divergence in sorted(points):
        if not front or divergence < front[-1][1]:
            front.append((size, divergence))
    return front
