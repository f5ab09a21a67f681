"""outcomes.py FILE MODULE...: runs unittest modules, and lists each outcome in FILE."""

import os
import sys
import time
import unittest
from unittest import mock


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.started = []

    def startTest(self, test):
        super().startTest(test)
        self.started.append(test.id())

    def lines(self):
        found = dict.fromkeys(self.started, "passed")
        found.update((test.id(), "skipped") for test, _ in self.skipped)
        found.update((test.id(), "failed") for test, _ in self.errors + self.failures)
        return [f"{outcome} {name}\n" for name, outcome in found.items()]


def let_sends_complete():
    """test_resize_cq takes a posted send for complete, but Soft-RoCE completes it later."""
    from tests import test_cq, utils

    def send_and_wait(*args, send=utils.send, **kwargs):
        send(*args, **kwargs)
        time.sleep(0.1)

    waiting = mock.patch.object(utils, "send", send_and_wait)
    test_cq.CQTest.test_resize_cq = waiting(test_cq.CQTest.test_resize_cq)


if __name__ == "__main__":
    path, *modules = sys.argv[1:]
    del sys.argv[1:]
    sys.path.insert(0, os.getcwd())
    if "tests.test_mr" in modules:
        # rdma-core's tests take their device from their own parser.
        sys.path.insert(0, "tests")
        sys.argv += ["--dev", "rxe0", "--gid", "1"]
        __import__("args_parser").parser.parse_args()
    if "tests.test_cq" in modules:
        let_sends_complete()
    outcomes, process = Outcomes(), os.getpid()
    unittest.defaultTestLoader.loadTestsFromNames(modules).run(outcomes)
    for test, trace in outcomes.errors + outcomes.failures:
        print(test, trace, file=sys.stderr)
    if os.getpid() == process:
        with open(path, "a") as file:
            file.writelines(outcomes.lines())
