"""Matrix exponentials and their derivatives: any small matrix, and the closed form for a planar affine field."""

from drmime.kernels.lanes import (
    Array,
    F,
    Value,
    WorkGroup,
    any_lane,
    broadcast_like,
    device_function,
    divmod_index,
    gather,
)

EXPM_SCRATCH_MATRICES = 6
_MAX_HALVINGS = 40
_TAYLOR_TERMS = 8


@device_function
def _multiply_entry(matrices: Array, left: int, right: int, side: int, entry: int) -> Value:
    """One entry of the product of the matrices that start at `left` and at `right`."""
    row, column = divmod_index(entry, side)
    total = gather(matrices, left + row * side) * gather(matrices, right + column)
    for k in range(1, side):
        total += gather(matrices, left + row * side + k) * gather(matrices, right + k * side + column)
    return total


@device_function
def compute_expm(group: WorkGroup, matrices: Array, side: int) -> int:
    """The exponential of a matrix and its derivative along a direction, by scaling and squaring.

    `matrices` starts with those two, and has room for `EXPM_SCRATCH_MATRICES`. Returns the index at which the
    exponential and then its derivative start. For a loss with gradient G at expm(A), the gradient at A is the
    derivative of expm(A.T) along G.
    """
    size = side * side
    source, target = 2 * size, 4 * size
    group.sync()
    norm = abs(gather(matrices, 0))
    for entry in range(1, size):
        norm += abs(gather(matrices, entry))
    scale, halvings = broadcast_like(norm, F(1)), 0
    while norm * scale > F(0.5) and halvings < _MAX_HALVINGS:
        scale *= F(0.5)
        halvings += 1
    for entry in group.each_single(size):
        matrices[source + entry], matrices[source + size + entry] = F(divmod_index(entry, side + 1)[1] == 0), F(0)
    for term in range(_TAYLOR_TERMS, -halvings, -1):
        group.sync()
        # The terms of Horner's rule multiply by the argument. The squarings that follow multiply by the result.
        left, factor = (0, scale / F(term)) if term > 0 else (source, broadcast_like(scale, F(1)))
        for entry in group.each_single(size):
            identity = F(term > 0 and divmod_index(entry, side + 1)[1] == 0)
            power = _multiply_entry(matrices, left, source, side, entry)
            derivative = _multiply_entry(matrices, left + size, source, side, entry)
            derivative += _multiply_entry(matrices, left, source + size, side, entry)
            matrices[target + entry], matrices[target + size + entry] = factor * power + identity, factor * derivative
        source, target = target, source
    group.sync()
    return source


@device_function
def compute_affine_exponential(trace: Value, determinant: Value) -> tuple[Value, Value, Value, Value]:
    """Closed form of the exponential of an affine field, whose 2 x 2 part M has this trace and determinant.

    expm([[M, t], [0, 0]]) moves x to x + phi(M) (M x + t), where phi(z) = (e^z - 1) / z. By Cayley-Hamilton,
    phi(M) = alpha I + beta M: the remainder of phi on division by M's characteristic polynomial p. Dividing the
    power series needs no eigenvalues, so nothing is singular at a zero field, a translation or a shear.

    Returns alpha, beta and the next remainder (r, s), with phi = alpha + beta z + (r + s z) p modulo p^2, from which
    the derivatives follow: d(alpha, beta) = (-s determinant, r + s trace) d trace - (r, s) d determinant.
    """
    scale, halvings = F(1), 0
    while halvings < _MAX_HALVINGS and any_lane((abs(trace) > F(0.4)) | (abs(determinant) > F(0.06))):
        trace, determinant = trace * F(0.5), determinant * F(0.25)
        scale *= F(0.5)
        halvings += 1

    # Horner's rule on 10! phi, whose coefficients are integers and so exact in either precision.
    alpha, beta, r, s = (
        broadcast_like(trace, F(1)),
        broadcast_like(trace, F(0)),
        broadcast_like(trace, F(0)),
        broadcast_like(trace, F(0)),
    )
    coefficient = F(1)
    for term in range(10, 1, -1):
        coefficient *= F(term)
        r, s = beta - determinant * s, r + trace * s
        alpha, beta = coefficient - determinant * beta, alpha + trace * beta
    unit = F(1) / broadcast_like(trace, coefficient)
    alpha, beta, r, s = alpha * unit, beta * unit, r * unit, s * unit

    # phi(2 w) = phi(w) + w phi(w)^2 / 2, with w = z, 2 z, 4 z and so on.
    half = F(0.5)
    for _ in range(halvings):
        a, b = alpha * alpha - determinant * beta * beta, beta * (alpha + alpha + trace * beta)
        c = beta * beta + F(2) * (alpha * r - determinant * beta * s)
        d = F(2) * (alpha * s + beta * (r + trace * s))
        alpha, beta = alpha - half * determinant * b, beta + half * (a + trace * b)
        r, s = r + half * (b - determinant * d), s + half * (c + trace * d)
        half *= F(2)
    return alpha, beta * scale, r * (scale * scale), s * (scale * scale * scale)
