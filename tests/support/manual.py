"""The manual's pages, and the samples in them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from orchestrator.db.binaries import find_binaries

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Reader:
    """Runs a page's shell samples as they stand, and fails if it has left one out."""

    def __init__(self, name, cli):
        self.page = ROOT / "docs" / name
        self._cli = cli
        self._samples = blocks(self.page, "sh")
        self._left = set(self._samples)

    def __enter__(self):
        return self

    def __exit__(self, error, *more):
        assert error or not self._left

    def run(self, words, code=0, **env):
        """The one sample that has these words. Gives all that it printed."""
        [sample] = (sample for sample in self._samples if words in sample)
        self._left.discard(sample)
        done = subprocess.run(
            ["sh", "-ec", sample],
            cwd=self._cli.cwd,
            env=os.environ | self._cli.env | {"PATH": path_of_programs()} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )
        assert done.returncode == code, done.stdout
        return done.stdout


def path_of_programs():
    ours = [Path(sys.executable).parent, Path(sys.prefix, "aws", "bin"), find_binaries()]
    return os.pathsep.join([*map(str, ours), os.environ["PATH"]])
