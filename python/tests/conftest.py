"""The suites in `ranks/` run on every rank of a job. Those in `jobs/` start jobs of their own."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings

# Every rank must draw the same examples. Shrinking would lead a rank that failed down its own path.
settings.register_profile(
    "ranks",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate] if os.environ.get("EXPECTED_RANKS", "1") != "1" else list(Phase),
)
settings.load_profile("ranks")

pytest.register_assert_rewrite("support")
