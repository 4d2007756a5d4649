"""The heartbeat beside steps that keep the GIL. Its thread lasts as long as its process."""

import subprocess
import sys

SCRIPT = """
import ctypes, time
from types import SimpleNamespace
from fedet.node.heartbeat import Heartbeat

step, beats = 0, []

def try_once(method, request):
    began = step
    for _ in range(20):
        time.sleep(0.001)  # As each system call of a real one, this gives up the GIL.
    beats.append((step - began, request.heartbeat_interval))
    return True

settings = SimpleNamespace(heartbeat=0.1)
Heartbeat(SimpleNamespace(settings=settings, heartbeat=0.1, looked_at=0, try_once=try_once)).keep(7)
for step in range(1, 30):
    ctypes.PyDLL(None).usleep(300_000)
    if len(beats) == 3:
        break
steps_waited, interval = beats[2]
assert steps_waited <= 1 and interval > 0.3, beats
"""


def test_a_beat_leaves_between_two_steps_and_asks_for_time_for_the_next():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=120)
