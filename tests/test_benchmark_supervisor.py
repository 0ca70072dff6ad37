import contextlib
import sys

import psutil

from benchmarks.supervisor import Supervisor


def test_a_part_that_fails_or_hangs_is_stopped_with_its_children_and_the_rest_run(tmp_path):
    supervisor, child = Supervisor(seconds=200), tmp_path / "child"
    hanging = supervisor.start("hanging", "sh", "-c", f"sleep 600 & echo $! >{child}.new; mv {child}.new {child}; wait")
    crashing = supervisor.start("crashing", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)")
    waiting = supervisor.start("waiting", "sh", "-c", f"cat; until [ -e {child} ]; do sleep 0.01; done")
    supervisor.finish(crashing, 1)
    supervisor.finish(waiting, 1)
    grandchild = psutil.Process(int(child.read_text()))
    supervisor.finish(hanging, 0)
    assert supervisor.failures == ["crashing ended with status -9", "hanging ran out of time"]
    with contextlib.suppress(psutil.NoSuchProcess):
        while grandchild.status() != psutil.STATUS_ZOMBIE:
            pass
