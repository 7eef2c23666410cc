"""The default's equations from docs/rotated.md in plain NumPy, with a dense H.

For a smooth loss of one vector, far from rounding, so no axes and no kinks.
"""

import numpy as np


def inverse_hessian(diagonal, pairs):
    """BFGS updates of a diagonal matrix. Each pair is s, y and the inverse curvature c."""
    inverse = np.diag(diagonal)
    for s, y, c in pairs:
        left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        inverse = left @ inverse @ left.T + c * np.outer(s, s)
    return inverse


def made_conjugate(s, y, last):
    s0, y0, c0 = last
    along, across = s @ y0 / (s0 @ y0), y @ s0
    left = s @ y - along * across
    if (along - c0 * across) ** 2 / c0 < 1e-2 * left and left > 1e-4 * (s @ y):
        return s - along * s0, y - across * y0 / (s0 @ y0)
    return s, y


def rotated_rprop(evaluate, x, steps, memory):
    """The points that it tries, and how many of those it rejected and did not learn from."""
    f, g = evaluate(x)
    sizes = np.minimum(np.where(x == 0, 0.01, 0.1 * abs(x)), abs(f / g))
    responses, signs, pairs, points, outcomes = 0 * x, np.sign(g), [], [], []
    s = -sizes * signs
    for _ in range(steps):
        points.append(x + s)
        new_f, new_g = evaluate(x + s)
        y, slope, rejected = new_g - g, s @ g, new_f > f
        q = 2 * (new_f - f - slope) / (s @ y)
        plateau = q > 1.01 and np.sum(abs(new_g) < 0.05 * abs(g)) >= 2
        convex = 0.3 < q < 2.2 and s @ new_g > 0.1 * abs(slope)
        rejected, informative = rejected or plateau, not plateau and (convex or not rejected)
        outcomes.append("accepted" if not rejected else "learned" if informative else "repeated")

        agreement, old_sizes = signs * np.sign(new_g), sizes
        sizes = sizes * np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1)
        signs = np.where(agreement < 0, 0, np.sign(new_g))
        if informative:
            sizes = np.sqrt(0.7 * sizes**2 + 0.3 * s**2)
            responses = np.sqrt(0.7 * responses**2 + 0.3 * (y / (abs(s) @ abs(y))) ** 2)
        if responses.any():
            floor = 0.5 / len(x) / responses
            sizes = np.maximum(sizes, np.minimum(old_sizes, floor))
        if not informative:
            t = 0.1 if plateau else np.clip(-slope / (2 * (new_f - f - slope)), 0.1, 0.5)
            s, sizes = t * s, np.sqrt(t) * sizes
            continue

        curvature = s @ y * (1 if rejected or s @ y <= 0 else np.clip(4 - 3 * q, 0.5, 2))
        pairs = [(*pair, 1.01 * c) for *pair, c in pairs]
        if curvature > 0:
            effect = abs(s) * (abs(g) + abs(y))
            kept = np.where(effect < 0.01 * min(abs(slope), abs(s @ y)) / len(x), 0, s)
            new_s, new_y = made_conjugate(kept, y, pairs[-1]) if pairs else (kept, y)
            pairs = [*pairs, (new_s, new_y, (s @ y / curvature) / (new_s @ new_y))][-memory:]
        if not rejected:
            x, f, g = x + s, new_f, new_g

        diagonal = sizes / responses
        gamma = np.sqrt((s @ (s / diagonal)) / (y @ (y * diagonal)))
        unexplained = g
        for old_s, old_y, _ in reversed(pairs):
            unexplained = unexplained - old_y * (old_s @ unexplained) / (old_s @ old_y)
        with np.errstate(divide="ignore"):
            initial = np.minimum(gamma * diagonal, 3 * sizes / abs(unexplained))
        direction = -inverse_hessian(initial, pairs) @ g
        same_promise = abs(slope / (direction @ g))
        if curvature > 0:
            t = min(1, same_promise * np.clip(np.sqrt(1.25 * abs(slope) / curvature), 0.1, 10))
        else:
            t = 4 * same_promise
        s = t * direction
    return np.array(points), set(outcomes)
