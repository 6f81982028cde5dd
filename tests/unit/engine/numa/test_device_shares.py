"""The values of free shares come from an optimal solution of the cutting stock problem's linear program."""

import itertools
import random

import numpy as np
import pytest

from shardsched.engine.numa.device_shares import free_share_values


def fewest_devices(frequencies):
    """Solve the linear program by trying every set of patterns (ways to fill one device)."""
    sizes, demand = np.array(list(frequencies)), np.array(list(frequencies.values()))
    counts = itertools.product(*(range(1000 // size + 1) for size in sizes))
    patterns = [pattern for pattern in counts if 0 < sizes @ pattern <= 1000]
    matrices = (np.array(chosen).T for chosen in itertools.combinations(patterns, len(sizes)))
    solutions = (np.linalg.solve(matrix, demand) for matrix in matrices if abs(np.linalg.det(matrix)) > 0.5)
    return min(devices.sum() for devices in solutions if (devices > -1e-9).all())


@pytest.mark.parametrize("seed", range(20))
def test_the_requested_shares_are_worth_as_many_devices_as_they_need(seed):
    rng = random.Random(seed)
    frequencies = {size: rng.uniform(0.01, 1) for size in rng.sample(range(200, 900), 3)}
    values = free_share_values(frequencies)
    total = sum(values[size] * frequency for size, frequency in frequencies.items())
    assert total == pytest.approx(fewest_devices(frequencies))
    assert (np.diff(values) >= 0).all()


def test_a_share_is_worth_the_requests_that_fit_in_it():
    assert free_share_values({650: 1, 320: 1})[[210, 350, 680, 1000]] == pytest.approx([0, 1 / 3, 2 / 3, 1])


def test_only_a_whole_device_has_a_value_if_no_share_is_requested():
    assert free_share_values({}).nonzero()[0].tolist() == [1000]
