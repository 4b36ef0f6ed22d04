"""The command line, as real processes."""

import asyncio
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from callyard import Client, Settings

ROOT = Path(__file__).parents[2]


@dataclass
class Finished:
    status: int
    out: str
    err: str


class Processes:
    """Each one runs in `folder` and writes its output to a file there. All are killed at the end."""

    def __init__(self, folder, brokers, prefix, model_url):
        self.folder = folder
        self.settings = Settings(brokers=brokers, topic_prefix=prefix)
        self.variables = {
            "CALLYARD_BROKERS": brokers,
            "CALLYARD_TOPIC_PREFIX": prefix,
            "CALLYARD_MODEL": "scripted",
            "CALLYARD_MODEL_BASE_URL": model_url,
            "PYTHONPATH": str(ROOT),
        }
        self._logs = {}

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for process in self._logs:
            if process.returncode is None:
                process.kill()
            await process.wait()

    def client(self):
        return Client(self.settings)

    async def spawn(self, *command, variables=None, **streams):
        """Any program. A variable whose value is None is unset."""
        merged = os.environ | self.variables | (variables or {})
        environment = {name: value for name, value in merged.items() if value is not None}
        path = self.folder / f"process-{len(self._logs)}.log"
        with path.open("wb") as log:
            streams = {"stdout": log, "stderr": log} | streams
            process = await asyncio.create_subprocess_exec(*command, env=environment, cwd=self.folder, **streams)
        self._logs[process] = path
        return process

    async def start(self, *arguments, **variables):
        return await self.spawn(sys.executable, "-m", "callyard", *arguments, variables=variables)

    async def run(self, *arguments, stdin=b"", **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await self.spawn(sys.executable, "-m", "callyard", *arguments, variables=variables, **pipes)
        out, err = await asyncio.wait_for(process.communicate(stdin), 90)
        return Finished(process.returncode, out.decode(errors="surrogateescape"), err.decode())

    async def ok(self, *arguments, **options):
        """The standard output of a command that must succeed."""
        finished = await self.run(*arguments, **options)
        assert finished.status == 0, finished
        return finished.out

    def output_of(self, process):
        return self._logs[process].read_text()
