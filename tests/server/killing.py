"""Run as `python -m tests.server.killing SCHEDULE FOLDER`. It forks, so a restart costs little."""

import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from itertools import count
from pathlib import Path

from fedcl.runner.simulation import launch, relaunch
from tests.server.interruptions import Watch, stateful

KILLS = 20
REACH = 4
"""No life gets further than this many rounds, so the run outlasts all the kills."""
FILE_EVENTS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate"}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Doomed(Watch):
    def __init__(self, delay_s):
        super().__init__()
        self.delay_s = delay_s

    def begin(self, rounds, done):
        self.after = {done + REACH: die}
        if self.delay_s is not None:
            threading.Timer(self.delay_s, die).start()


def live(scenario, out, delay_s, operations):
    """Dies so long into its training, or else at its nth operation on a file of the run."""
    seen = count(1)

    def audit(event, arguments):
        # `rmtree` names its files from their folder.
        ours = event in FILE_EVENTS and (event != "open" or str(out) in str(arguments[0]))
        if ours and next(seen) == operations:
            die()

    sys.addaudithook(audit)
    if (out / "scenario.yaml").exists():
        relaunch(out, device="cpu", watch=Doomed(delay_s))
    else:
        launch(scenario, out, device="cpu", watch=Doomed(delay_s))


def main(schedule, folder):
    scenario = stateful(schedule, schedule__rounds_per_task=8, tasks__count=8)
    began = time.perf_counter()
    rounds = launch(scenario, folder / "whole", device="cpu").summary["rounds"]
    round_s, draw, lives = (time.perf_counter() - began) / rounds, random.Random(schedule), []
    assert rounds > KILLS * (REACH - 1)
    for life in range(KILLS):
        moment = (draw.uniform(0, 3 * round_s), 0) if life % 2 else (None, draw.randint(1, 140))
        if not (child := os.fork()):
            try:
                live(scenario, folder / "out", *moment)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        lives.append({"code": code, "mid_save": (folder / "out/checkpoint/partial").exists()})
    relaunch(folder / "out", device="cpu", watch=(watch := Watch()))
    print(json.dumps({"lives": lives, "reached": watch.began_at, "notes": watch.notes}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
