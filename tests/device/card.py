"""What the device tests do to a card, real or emulated. Both are reached through torch.cuda."""

import contextlib
import gc

import torch


class Card:
    """The last device, on a stream of its own, so that code which assumes the first fails.

    Attributes:
        emulator: The runtime of tests/simt, or `None` on hardware.
    """

    def __init__(self, emulator=None):
        self.emulator = emulator
        self.device = torch.device("cuda", torch.cuda.device_count() - 1)

    @contextlib.contextmanager
    def in_use(self):
        with torch.cuda.stream(torch.cuda.Stream(self.device)), torch.cuda.device(0):
            yield self
        torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def running_behind(self):
        """Inside, the current stream lags the host. An emulated one moves only when waited for."""
        stream = torch.cuda.current_stream(self.device)
        if not self.emulator:
            with torch.cuda.device(self.device):
                torch.cuda._sleep(1_000_000_000)
            yield
            return
        stream.is_behind = True
        try:
            yield
        finally:
            stream.is_behind = False

    @contextlib.contextmanager
    def no_reads(self):
        trapped = self.emulator.trapped if self.emulator else []
        trapped.clear()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with self.running_behind():
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not trapped, "a wait sprang the trap, and the error was swallowed"

    def catch_up(self):
        """Waits for the device, without springing the trap of `no_reads`."""
        stream = torch.cuda.current_stream(self.device)
        while not stream.query():
            pass

    def capture(self, work):
        """Records the work without running it, and returns a function that replays it."""
        if not self.emulator:
            gc.collect()  # an earlier graph that is destroyed during a capture spoils it
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph):
            work()

        def replay():
            with torch.cuda.device(self.device):
                graph.replay()

        return replay

    def autocast(self):
        """Autocast works below the emulator's disguise, where its tensors are the CPU's."""
        return torch.autocast("cpu" if self.emulator else "cuda", torch.float16)
