"""Workers that are spawned, as they are on macOS."""

import pytest

from interpreters import run

SCRIPT = """
import torch

def collate(rows):
    return torch.tensor(rows).to("mps")

if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}
    list(torch.utils.data.DataLoader(range(2), 2, collate_fn=collate, **options))
"""


@pytest.mark.slow
def test_a_batch_that_a_worker_has_moved_is_an_error_and_not_an_endless_wait(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    finished = run(tmp_path / "script.py", simulate="mps", status=1)
    assert "RuntimeError: A data loader's worker has moved a batch to mps" in finished.stderr
