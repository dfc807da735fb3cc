"""The Python API in a real Jupyter kernel that has no ipywidgets."""

import sys

import pytest
from jupyter_client import KernelManager
from support.blocks import write_run

CELLS = [
    "import sys; sys.modules['ipywidgets'] = None",
    "import boxscore; boxscore.synth('data', count=12)",
    "boxscore.score('data', run='blocks', out='scores', checks={'none': 'FROM runs WHERE false'})",
    "assert len(boxscore.query('scores', 'FROM predictions')) == 12",
    "boxscore.report('scores'), boxscore.export('scores', out='coco')",
    "presets = {'tiny': {'backbone': 'mobilenetv4', 'cut_after': 'blocks.0', 'head': 'regressor'}}",
    "boxscore.train('data', out='run', presets=presets, models='tiny', weights='random', epochs=1, size=64)",
]


@pytest.mark.integration
def test_commands_run_in_a_kernel(tmp_path):
    write_run(tmp_path / "blocks")
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=600)["content"]
            assert reply["status"] == "ok", (cell, reply["evalue"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (tmp_path / "run/_SUCCESS").exists() and (tmp_path / "scores/report.html").exists()
