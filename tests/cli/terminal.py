import signal
import sys

import pexpect


def _heed_signals():
    """Tests that are run under nohup or in the background ignore these, and a child would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Terminal:
    """A `handrail` process on a pseudo-terminal."""

    def __init__(self, *words):
        command = ["-m", "handrail.cli", *words]
        self._process = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=90, preexec_fn=_heed_signals)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.close(force=True)

    def answer(self, prompt, keys):
        self._process.expect_exact(prompt)
        self._process.send(keys)

    def hang_up(self):
        """Closes the terminal, as closing its window does, and gives the signal that ended the process."""
        self._process.ptyproc.fileobj.close()
        self._process.wait()
        return self._process.signalstatus

    def exit_status(self):
        self._process.expect(pexpect.EOF)
        assert "Traceback" not in self._process.before
        return self._process.wait()
