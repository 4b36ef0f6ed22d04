"""Memory, idleness, more workers, and how long a command takes to start."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator

from benchmarks.deployment import CALLYARD
from benchmarks.drivers.callyard import asker
from benchmarks.load import Load
from benchmarks.profile.stage import Row, stage
from benchmarks.report import number
from benchmarks.rig import Env, run_to_end
from benchmarks.script import TOOL_NAME, Question, Script

HEADINGS = ["Measure", "Figure"]
IDLE_SECONDS = 10


async def rows(brokers: str) -> AsyncIterator[Row]:
    async with stage(brokers) as s:
        await s.until_served([TOOL_NAME])
        await s.measure(asker(s.client), Load(64, seconds=2))

        await asyncio.sleep(1)
        before = s.rig.cpu_seconds()
        await asyncio.sleep(IDLE_SECONDS)
        for process in ("worker", "executor"):
            share = (s.rig.cpu_seconds()[process] - before[process]) / IDLE_SECONDS
            yield [f"Idle {process}", number(share * 100, "% of a core")]

        question = Question.new(Script()).text
        for arguments in (["--help"], ["ask", question, "--tools", TOOL_NAME], ["ls"]):
            yield [f"`callyard {arguments[0]}`", _duration(arguments, s.deployment.env)]
        yield ["`callyard demo`", _duration(["demo"], {})]

        crowd = asyncio.create_task(s.measure(asker(s.client), Load(10_000, 10_000, script=Script(delay_seconds=15))))
        peak = 0.0
        while not (await asyncio.wait([crowd], timeout=0.5))[0]:
            peak = max(peak, s.rig.memory_bytes()["worker"])
        crowd.result()
        yield ["A worker with 10,000 model calls open, at its peak", number(peak / 1e6, " MB")]

    rates = []
    for workers in (1, 4):
        async with stage(brokers, workers=workers, max_concurrency=16) as s:
            await s.until_served([TOOL_NAME], workers)
            await s.measure(asker(s.client), Load(8, seconds=3))
            load = Load(256 * workers, seconds=12, script=Script(delay_seconds=0.25))
            rates.append((await s.measure(asker(s.client), load)).outcome.per_second)
    scaling = f"{number(rates[0])} to {number(rates[1])} conversations/s, {number(rates[1] / rates[0], 'x')}"
    yield ["One worker to four, each allowed 16 calls to a 0.25 s model", scaling]


def _duration(arguments: list[str], env: Env) -> str:
    seconds = []
    for _ in range(5):
        began_at = time.perf_counter()
        run_to_end([CALLYARD, *arguments], env)
        seconds.append(time.perf_counter() - began_at)
    return number(statistics.median(seconds), " s")
