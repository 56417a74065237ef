"""Dense NumPy transcriptions of the mathematics. They share no code with the library."""

import warnings

import cvxpy as cp
import numpy as np
import scipy.linalg as la
import scipy.optimize


def random_plant(rng, dx, du, dy, radius=0.8):
    A = rng.normal(size=(dx, dx))
    return (A * radius / max(abs(la.eigvals(A))), rng.normal(size=(dx, du)), rng.normal(size=(dy, dx)))


def minimise_in_ball(root, target, shape, radius):
    """argmin |root z - target| with the sum of the blocks' operator norms at most `radius`."""
    blocks = [cp.Variable(shape[1:]) for _ in range(shape[0])]
    z, scale = cp.hstack([cp.vec(block, order="C") for block in blocks]), la.norm(root, 2)
    limit = sum(cp.sigma_max(block) for block in blocks) <= radius
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        problem = cp.Problem(cp.Minimize(cp.norm((root @ z - target) / scale)), [limit])
        problem.solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return z.value


def nominal_matrices(A, B, C, Q, R, K=None):
    """A0, B0, Bu, C0, D0 and Cw of a static gain or, with none, of LQG at unit covariances."""
    (dx, du), dy = B.shape, len(C)
    if K is not None:
        return (np.zeros((0, 0)), np.zeros((0, dy)), np.zeros((0, du)), np.zeros((du, 0)), K, np.zeros((dy, 0)))
    X, P = (la.solve_discrete_are(A, B, C.T @ Q @ C, R), la.solve_discrete_are(A.T, C.T, np.eye(dx), np.eye(dy)))
    F, Lf = -la.solve(R + B.T @ X @ B, B.T @ X @ A), P @ C.T @ la.inv(C @ P @ C.T + np.eye(dy))
    C0, D0 = F @ (np.eye(dx) - Lf @ C), F @ Lf
    return A - A @ Lf @ C + B @ C0, A @ Lf + B @ D0, B, C0, D0, -C


class FixedRule:
    def __init__(self, size, regularizer):
        self.metric = regularizer * np.eye(size)

    def add(self, t, curvature, energies):
        self.metric = self.metric + curvature
        return self.metric


class PeakRule:
    """One regulariser that follows the peak energy: the rule behind the stored `default_` cases."""

    def __init__(self, size):
        self.sum, self.peak, self.ridge = np.zeros((size, size)), 0.0, 0.0

    def add(self, t, curvature, energies):
        energy = max(np.trace(curvature), energies.sum())
        self.sum, self.peak = self.sum + curvature, max(self.peak, energy)
        if (t + 1) & t == 0 or energy > 4 * self.ridge:
            self.ridge = self.peak
        return self.sum + self.ridge * np.eye(len(self.sum)) if self.ridge else None


class DefaultRule:
    """The rule of docs/settings.md, in the signals' own units."""

    def __init__(self, memory, pairs, settling, constrained):
        self.memory, self.caution, self.drop = (memory, np.clip(settling / 8, 0.5, 2.5), 16 if constrained else 1024)
        self.peak = np.zeros(pairs)
        self.restart()

    def restart(self):
        self.page, self.ceiling, self.unit = 0, np.inf, 0.0
        self.relative = self.caution * np.eye(self.memory * len(self.peak))

    def add(self, t, curvature, energies):
        energies = np.maximum(energies, np.diag(curvature).reshape(self.memory, -1).sum(0))
        self.peak = np.maximum(self.peak, energies)
        total, turning = self.peak.sum(), t % 32 == 0 and t > 0
        if total == 0:
            return None
        if (energies > self.ceiling).any():
            self.restart()
        else:
            self.page += turning
        if self.page < 2:
            self.relative = self.relative + curvature / total
            return total * self.relative
        sizes = np.maximum(self.peak, 1e-6 * total)
        ridge = np.tile(sizes, self.memory) / 16
        if turning and self.page == 2:
            scaling = np.sqrt(ridge / self.caution)
            self.metric, self.ridge, self.ceiling = (np.outer(scaling, scaling) * self.relative, ridge, 16 * sizes)
        if turning and self.page == 8:
            self.metric, self.ceiling = (self.metric + np.diag(ridge / self.drop - self.ridge), 16 * sizes)
        self.metric = self.metric + curvature
        return self.metric


def drc_ons(case, peak_rule=False):
    """Inputs, costs and the final filter of a case in the format of cases/drc_ons.json."""
    A, B, C, Q, R, w, e = (np.array(case[name], float) for name in ("A", "B", "C", "Q", "R", "w", "e"))
    A0, B0, Bu, C0, D0, Cw = nominal_matrices(A, B, C, Q, R, np.array(case["K"]) if "K" in case else None)
    du, dy, memory, steps, radius = B.shape[1], len(C), case["memory"], len(w), case["radius"]
    loop, entry = np.block([[A + B @ D0 @ C, B @ C0], [B0 @ C, A0]]), np.vstack([B, Bu])
    to_v, to_omega = np.block([[C, np.zeros((dy, len(A0)))], [D0 @ C, C0]]), np.hstack([C, Cw])
    reached = [np.linalg.matrix_power(loop, i) @ entry for i in range(case["horizon"] or 3000)]
    Gv = np.array([np.eye(dy + du, du, -dy)] + [to_v @ x for x in reached])
    Gw = np.array([np.zeros((dy, du))] + [to_omega @ x for x in reached])
    weight = la.block_diag(Q, R)
    W = 2 * weight if case["weighted"] else np.eye(dy + du)
    reach, size = np.einsum("ipa,pq,iqa->a", Gv, W, Gv), memory * du * dy
    if case["regularizer"] is not None:
        rule = FixedRule(size, case["regularizer"])
    elif peak_rule:
        rule = PeakRule(size)
    else:
        rule = DefaultRule(memory, du * dy, 1 / (1 - max(abs(la.eigvals(loop)))), radius is not None)

    x, s, z = np.zeros(len(A)), np.zeros(len(A0)), np.zeros(size)
    recent, extras, contexts, inputs, costs = np.zeros((memory, dy)), [], [], [], []
    convolve = lambda G, past: sum(tap @ value for tap, value in zip(G, past[::-1], strict=False))
    for t in range(steps):
        y = C @ x + e[t]
        recent = np.vstack([Cw @ s + y - convolve(Gw[1:], extras), recent[:-1]])
        contexts.append(np.hstack([np.kron(np.eye(du), omega) for omega in recent]))
        extras.append(contexts[-1] @ z)
        u = C0 @ s + D0 @ y + extras[-1]
        v, H = np.concatenate([y, u]), convolve(Gv, contexts)
        gradient = 2 * H.T @ weight @ (v - convolve(Gv, extras) + H @ z)
        metric = rule.add(t, H.T @ W @ H, np.outer(reach, (recent**2).sum(0)).ravel())
        if metric is not None:
            z = z - case["step_size"] * np.linalg.solve(metric, gradient)
            if radius is not None and np.linalg.norm(z.reshape(memory, du, dy), 2, (1, 2)).sum() > radius:
                z = minimise_in_ball(la.cholesky(metric), la.cholesky(metric) @ z, (memory, du, dy), radius)
        x, s = A @ x + B @ u + w[t], A0 @ s + B0 @ y + Bu @ extras[-1]
        inputs.append(u)
        costs.append(v @ weight @ v)
    return dict(u=np.array(inputs), cost=np.array(costs), final_filter=z.reshape(memory, du, dy))


NORMS = {
    "static": lambda G: np.eye(len(G)),
    "full": lambda G: 2 * np.eye(len(G)) + G,
    "adagrad": lambda G: la.sqrtm(np.eye(len(G)) + G).real,
    "diagonal": lambda G: np.diag(np.sqrt(1 + np.diag(G))),
}


def project_on_ball(p, A, radius):
    if la.norm(p) <= radius:
        return p
    values, vectors = la.eigh(A)
    shrunk = lambda nu: vectors @ (values * (vectors.T @ p) / (values + nu))
    low, high = 0.0, values.max() * la.norm(p) / radius
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if la.norm(shrunk(middle)) > radius else (low, middle)
    return shrunk(high)


def parameter_free(norm, gradients, eps=1.0, lipschitz=0.0, radius=None):
    """The iterate after each gradient, in the gradients' own units."""
    d = gradients.shape[1]
    h, wealth, a, b, S = lipschitz, eps * lipschitz, 0.0, 5.0, 0.0
    theta, x, p, w, G, A, path = (*np.zeros((4, d)), np.zeros((d, d)), h**2 * norm(np.zeros((d, d))), [])
    for g in gradients:
        raised = max(h, la.norm(g))
        if h > 0:
            clipped = surrogate = g * h / raised
            if radius is not None:
                n = A @ (p - w) / np.sqrt((p - w) @ A @ (p - w)) if (p != w).any() else 0
                surrogate = (clipped + np.sqrt(clipped @ la.solve(A, clipped)) * n) / 2
            s, beta = surrogate @ x, np.clip(-a / b, -0.5, 0.5)
            wealth, a, b = (wealth * (1 - s * beta), a + s / (1 - s * beta), b + (s / (1 - s * beta)) ** 2)
            theta, S, G = (theta + surrogate, S + surrogate @ la.solve(A, surrogate), G + np.outer(clipped, clipped))
        wealth, h = wealth + eps * (raised - h), raised
        if h > 0:
            A = h**2 * norm(G / h**2)
            x = -la.solve(A, theta) / max(np.sqrt(2 * (1 + S)), np.sqrt(theta @ la.solve(A, theta)))
            p = np.clip(-a / b, -0.5, 0.5) * wealth * x
            w = p if radius is None else project_on_ball(p, A, radius)
        path.append(w)
    return np.array(path)


def nearest_in_a_box(point, metric, lower, upper):
    root = np.linalg.cholesky(metric).T
    return scipy.optimize.lsq_linear(root, root @ point, (lower, upper), method="bvls", tol=1e-14).x
