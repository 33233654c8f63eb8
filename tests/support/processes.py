"""Runs the real command, and follows a worker's log."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

COMMAND = [sys.executable, "-m", "orchestrator"]


class Process:
    def __init__(self, arguments, cwd, env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.popen = subprocess.Popen([*COMMAND, *arguments], cwd=cwd, env=env, text=True, **pipes)
        self.lines = []
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.popen.stderr:
            with self._changed:
                self.lines.append(line)
                self._changed.notify_all()

    def wait_for(self, *texts, count=1):
        """Block until that many lines of stderr hold all of the texts."""

        def seen():
            return sum(all(text in line for text in texts) for line in self.lines) >= count

        with self._changed:
            assert self._changed.wait_for(seen, 60), f"no {texts} in:\n{''.join(self.lines)}"
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        """With its children, which would keep its pipes open."""
        if self.popen.poll() is None:
            parent = psutil.Process(self.popen.pid)
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def exit_code(self):
        code = self.popen.wait(60)
        self._reader.join()
        return code


class Commands:
    def __init__(self, cwd):
        self.cwd = cwd
        self.env = {}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._started:
            process.kill()
            process.exit_code()
            process.popen.stdout.close()
            process.popen.stderr.close()

    def __call__(self, *arguments, code=0, input=None, **env):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=self.cwd,
            env=os.environ | self.env | env,
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start(self, *arguments, **env):
        process = Process(map(str, arguments), self.cwd, os.environ | self.env | env)
        self._started.append(process)
        return process

    def worker(self, *arguments, **env):
        return self.start("worker", *arguments, **env).wait_for('"started"')

    def serve(self, *arguments, **env):
        """Gives the process and its URL."""
        process = self.start("serve", "--port", 0, *arguments, **env).wait_for('"listening"')
        return process, next(
            json.loads(line)["url"] for line in process.lines if "listening" in line
        )


def until(check):
    """For a state that nothing announces. Gives the first answer that is true."""
    deadline = time.monotonic() + 60
    while not (answer := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return answer
