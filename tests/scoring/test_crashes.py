import pytest
from support.trials import FaultScenario


@pytest.mark.parametrize(
    ("storage_url", "faults"),
    [("disk", ["kill_worker", "start_two"]), ("s3", ["kill_driver", "freeze_driver_and_workers"])],
    indirect=["storage_url"],
)
@pytest.mark.integration
def test_the_output_after_faults_equals_a_fault_free_output(storage_url, faults):
    faulted, clean = FaultScenario(storage_url, seed=0).inject_faults(faults)
    assert faulted == clean
    assert len(clean["predictions"]) > 300
