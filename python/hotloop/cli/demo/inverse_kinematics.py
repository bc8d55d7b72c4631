"""Finds joint angles that put a Franka Panda arm's flange at thousands of poses.

Every start of every pose is one small problem with the joint limits as bounds. The objective is
traced and compiled into the solver, so on a GPU they are all solved by one kernel. Half of the
starts converge to a wrong pose, so each pose gets 16, and is judged by its error, not its status.
"""

import time
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop import lbfgs, synchronize, to_device, to_host
from hotloop.cli.demo.report import Report

Floats: TypeAlias = NDArray[np.float64]

POSES = 10_000
STARTS = 16

# The arm's published modified Denavit-Hartenberg parameters (a, d, twist in quarter turns), and its
# limits. The last d includes the flange.
LINKS = [
    (0.0, 0.333, 0),
    (0.0, 0.0, -1),
    (0.0, 0.316, 1),
    (0.0825, 0.0, 1),
    (-0.0825, 0.384, -1),
    (0.0, 0.0, 1),
    (0.088, 0.107, 1),
]
LOWER = np.array([-2.8973, -1.7628, -2.8973, -3.0718, -2.8973, -0.0175, -2.8973])
UPPER = np.array([2.8973, 1.7628, 2.8973, -0.0698, 2.8973, 3.7525, 2.8973])

# Square metres of position error that count as much as a square radian.
TURN_WEIGHT = 0.1


def forward(angles: Any) -> list[Any]:
    """The flange's position and its three axes, for one arm [7] or for many [7, B, 1]."""
    x, y, z = np.eye(3)
    position = np.zeros(3)
    for (a, d, twist), cos, sin in zip(LINKS, np.cos(angles), np.sin(angles), strict=True):
        if twist:
            y, z = twist * z, -twist * y
        position = position + a * x + d * z
        x, y = cos * x + sin * y, cos * y - sin * x
    return [position, x, y, z]


def pose_error(angles: Any, goal: Any) -> Any:
    """A goal is 12 numbers, in the order that `forward` gives them."""
    miss, *turns = np.sum((np.stack(forward(angles)) - goal.reshape(4, 3)) ** 2, axis=1)
    return miss / 2 + TURN_WEIGHT / 4 * sum(turns)


POSE_ERROR = lbfgs.Objective.trace(pose_error)


def poses_of(angles: Floats) -> Floats:
    """[B, 4, 3]"""
    return np.stack(forward(angles.T[:, :, None]), axis=1)


def solve(goals: Floats, device: str) -> tuple[Floats, float]:
    """Each goal's best joint angles, and the seconds that the solver took."""
    starts = np.random.default_rng(1).uniform(LOWER, UPPER, (len(goals) * STARTS, 7))
    x0 = to_device(starts.astype(np.float32), device)
    data = to_device(goals.reshape(-1, 12).repeat(STARTS, axis=0).astype(np.float32), device)
    bounds = LOWER.tolist(), UPPER.tolist()

    lbfgs.minimize(POSE_ERROR, x0, data=data, bounds=bounds, max_iter=0)  # Compiles it.
    synchronize()
    start = time.perf_counter()
    result = lbfgs.minimize(POSE_ERROR, x0, data=data, bounds=bounds, gtol=1e-6, max_iter=100)
    synchronize()
    seconds = time.perf_counter() - start

    best = to_host(result.fun).reshape(-1, STARTS).argmin(axis=1)
    angles = to_host(result.x).reshape(-1, STARTS, 7)[np.arange(len(goals)), best]
    return angles.astype(np.float64), seconds


def run(device: str) -> Report:
    goals = poses_of(np.random.default_rng(0).uniform(LOWER, UPPER, (POSES, 7)))
    angles, seconds = solve(goals, device)

    poses = poses_of(angles)
    distance = np.linalg.norm(poses[:, 0] - goals[:, 0], axis=1)
    angle = np.arccos(np.clip(((poses[:, 1:] * goals[:, 1:]).sum((1, 2)) - 1) / 2, -1, 1))
    legal = ((angles >= LOWER) & (angles <= UPPER)).all(axis=1)
    reached = (legal & (distance < 1e-3) & (angle < 0.01)).mean()
    return Report(
        job="Franka arm poses (lbfgs)",
        device=device,
        size=f"{POSES:,} poses x {STARTS} starts",
        seconds=seconds,
        check=f"{reached:.2%} within 1 mm and 0.01 rad",
        passed=bool(reached >= 0.99),
    )
