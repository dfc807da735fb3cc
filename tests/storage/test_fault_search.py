"""A seeded sample of `benchmarks/storage_faults.py`."""

import random

import pytest
from support.fault_search import FaultCase, FaultSearch


@pytest.mark.parametrize(("command", "sample_size"), [("rescore", 5), ("train", 2)])
def test_injected_faults_do_not_change_the_results(command, sample_size, proxy, bucket, monkeypatch):
    search = FaultSearch(command, bucket, proxy, monkeypatch)
    persistent_cases = [case for case in search.list_cases() if case.request_type and not case.skipped_count]
    for case in [FaultCase("reset reply"), *random.Random(0).sample(persistent_cases, sample_size)]:
        injected_count, violations = search.run_case(case)
        assert injected_count and not violations, case
    _, violations = search.run_case(FaultCase("InvalidObjectState"))  # never retried, so it must be detected
    assert any(violation.startswith("predictions/") for violation in violations)
