"""Finds joint angles that put a Franka Panda arm's flange at thousands of poses.

Every start of every pose is one small problem with the joint limits as bounds, and all are
minimised together. Many starts converge to a wrong pose, so each pose gets several, and is judged
by its error and not by the solver's status. The objective is NumPy, so this runs on the CPU.
"""

import time
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop import lbfgs
from hotloop.examples import Report

Floats: TypeAlias = NDArray[np.float64]

POSES = 2000
STARTS = 8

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
ROTATION_WEIGHT = 0.1


def forward(angles: Floats) -> tuple[Floats, Floats, list[tuple[Floats, Floats]]]:
    """The flange's position [3, B] and axes [3, 3, B], and each joint's axis and a point on it."""
    x, y, z = np.eye(3)[:, :, None].repeat(len(angles), axis=2)
    position = np.zeros_like(x)
    joints = []
    for (a, d, twist), cos, sin in zip(LINKS, np.cos(angles.T), np.sin(angles.T), strict=True):
        if twist:
            y, z = twist * z, -twist * y
        position = position + a * x + d * z
        x, y = cos * x + sin * y, cos * y - sin * x
        joints.append((z, position))
    return position, np.stack([x, y, z]), joints


def cross(a: Floats, b: Floats) -> Floats:
    """Along the first axis; several times faster than np.cross."""
    return np.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)])


def run(device: str) -> Report:
    random = np.random.default_rng(0)
    reachable = random.uniform(LOWER, UPPER, (POSES, 7))
    goal_position, goal_axes, _ = forward(reachable.repeat(STARTS, axis=0))

    def objective(angles: Floats) -> tuple[Floats, Floats]:
        position, axes, joints = forward(angles)
        miss = position - goal_position
        cost = (miss**2).sum(0) / 2 + ROTATION_WEIGHT * ((axes - goal_axes) ** 2).sum((0, 1)) / 4
        # The gradient is the torque that this miss, as a force and a twist, puts on each joint.
        twist = ROTATION_WEIGHT / 2 * cross(goal_axes.swapaxes(0, 1), axes.swapaxes(0, 1)).sum(1)
        torques = [(axis * (cross(position - at, miss) + twist)).sum(0) for axis, at in joints]
        return cost, np.stack(torques, axis=1)

    start = time.perf_counter()
    starts = random.uniform(LOWER, UPPER, (POSES * STARTS, 7))
    result = lbfgs.minimize(objective, starts, bounds=(LOWER, UPPER), gtol=1e-6, max_iter=100)
    seconds = time.perf_counter() - start

    position, axes, _ = forward(result.x)
    distance = np.linalg.norm(position - goal_position, axis=0)
    angle = np.arccos(np.clip(((axes * goal_axes).sum((0, 1)) - 1) / 2, -1, 1))
    legal = ((result.x >= LOWER) & (result.x <= UPPER)).all(axis=1)
    reached = (legal & (distance < 1e-3) & (angle < 0.01)).reshape(POSES, STARTS).any(axis=1).mean()
    return Report(
        job="Franka arm poses (lbfgs; NumPy objective)",
        device="cpu",
        size=f"{POSES:,} poses x {STARTS} starts",
        seconds=seconds,
        check=f"{reached:.1%} within 1 mm and 0.01 rad",
        passed=bool(reached >= 0.95),
    )
