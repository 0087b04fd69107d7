"""Inputs for `**`, shared by the tests of each target."""

import numpy as np


def hard_powers(dtype, count):
    """Bases of every size and near 1, with exponents that spread the results over the range of normal numbers."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    spreads = random.choice([info.maxexp - 2, 4, 1, 0.5, 2.0**-8], count)
    x = (2 ** (random.uniform(-1, 1, count) * spreads)).astype(dtype)
    x[x == 1] = 3
    reach = random.choice([info.maxexp - 30, 3], count)
    return x, (random.uniform(-1, 1, count) * reach / np.log2(x.astype(float))).astype(dtype)


def exact_powers(dtype):
    """x, p and xᵖ, where that is a float: whole powers, roots of perfect powers, and the powers of two."""
    info, cases = np.finfo(dtype), []
    for base in range(2, 200):
        for count in range(1, 60):
            if base**count < 2 ** (info.nmant + 1):
                cases += [(base, count, base**count), (-base, count, (-base) ** count)]
                cases += [(base / 4, count, base**count / 4**count), (base**2, count / 2, base**count)]
    cases += [(2, n, 2.0**n) for n in range(info.minexp, info.maxexp)]
    cases += [(2.0**n, -0.25, 2.0 ** (-n / 4)) for n in range(-120, 120, 4)]
    return np.array(cases, float).astype(dtype).T.copy()


def ulps_from(got, x, p):
    want = x.astype(np.longdouble) ** np.asarray(p, np.longdouble)
    return abs(got - want) / np.ldexp(np.longdouble(np.finfo(x.dtype).eps), np.frexp(want)[1] - 1)
