"""A service for a ProcessPool, with a method for each way in which work can go wrong."""

import os
import signal
import time

from sdcpd.processes.forking.limits import Activity, doing, extra_time, refund
from sdcpd.processes.forking.wire import NeedsWarmUp


class UnrulyService:
    warmed_by = None

    def warm_up(self, wanted):
        self.warmed_by = self.warmed_by or os.getpid()

    def who_warmed_up(self):
        if not self.warmed_by:
            raise NeedsWarmUp(1)
        return self.warmed_by

    def pid(self):
        return os.getpid()

    def writes_nowhere(self):
        return [os.path.samestat(os.fstat(stream), os.stat(os.devnull)) for stream in (1, 2)]

    def parse_number(self, text):
        return int(text)

    def wait_while_exists(self, path, padding):
        path.write_text(str(os.getpid()))
        while path.exists():
            sum(range(100_000))  # so as not to be taken for frozen
            time.sleep(0.02)

    def spin(self):
        # Nearly all the time that the pool allowed is skipped, to keep the test short.
        left_s, _ = signal.getitimer(signal.ITIMER_PROF)
        assert 3 < left_s < 5
        with doing(Activity.TOKENISING):
            signal.setitimer(signal.ITIMER_PROF, 0.01)
            sum(range(1 << 60))

    def use_extra_time(self):
        """Works for longer than its limit, and returns what is left of that."""
        signal.setitimer(signal.ITIMER_PROF, 0.1)
        with extra_time(3):
            start_s = time.process_time()
            while time.process_time() < start_s + 0.2:
                pass
        return signal.getitimer(signal.ITIMER_PROF)[0]

    def time_left_after_refund(self, seconds):
        signal.setitimer(signal.ITIMER_PROF, 1)
        refund(seconds)
        return signal.getitimer(signal.ITIMER_PROF)[0]

    def overflow_stack(self):
        nested = ()
        for _ in range(100_000):
            nested = (nested,)
        with doing(Activity.COMPILING):
            hash(nested)  # recurses in C, and never checks how deep

    def recurse(self):
        self.recurse()

    def allocate(self):
        return len(bytes(2 << 30))

    def grow(self):
        self.kept = b"x" * (80 << 20)

    def hold(self, num_bytes, path):
        """Takes this much memory, notes that in the file, and keeps it until the file is gone."""
        held = b"x" * num_bytes
        self.wait_while_exists(path, held)
        return len(held)

    def return_too_much(self):
        return bytes(65 << 20)

    def abort(self):
        os.abort()

    def kill_self(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def exit(self):
        os._exit(7)
