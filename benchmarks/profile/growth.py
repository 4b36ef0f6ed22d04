"""What ten times the size costs, in bytes written to Kafka and in the worker's CPU."""

from collections.abc import AsyncIterator

from benchmarks.drivers.callyard import asker
from benchmarks.load import Load
from benchmarks.profile.stage import Row, stage
from benchmarks.report import number
from benchmarks.script import TOOL_NAME, Script
from callyard import Client
from callyard.log.port import Place
from callyard.log.reading import places_of, scan

HEADINGS = ["Ten times the", "Kafka bytes", "Ratio", "Worker CPU", "Ratio"]

SIZES = {
    "rounds, 5 to 50": [Load(100, count=100, script=Script(rounds=rounds)) for rounds in (5, 50)],
    "calls in a round, 10 to 100": [Load(100, count=300, script=Script(calls=calls)) for calls in (10, 100)],
    "backlog, 2,000 to 20,000": [Load(count, count=count) for count in (2_000, 20_000)],
}


async def rows(brokers: str) -> AsyncIterator[Row]:
    async with stage(brokers, max_rounds=60) as s:
        await s.until_served([TOOL_NAME])
        await s.measure(asker(s.client), Load(64, seconds=2))
        for title, loads in SIZES.items():
            megabytes, seconds = [], []
            for load in loads:
                starts = await _ends(s.client)
                cost = await s.measure(asker(s.client), load)
                seconds.append(cost.cpu_ms["worker"] * load.count / 1000)
                records = scan(s.client.log, await _ends(s.client), starts)
                megabytes.append(sum([len(r.key or b"") + len(r.value or b"") async for r in records]) / 1e6)
            yield [title, *_growth(megabytes, " MB"), *_growth(seconds, " s")]


async def _ends(client: Client) -> dict[Place, int]:
    topics = client.settings.topics
    written = (*topics.inputs, topics.journal, topics.events, topics.results, topics.tool(TOOL_NAME))
    return await client.log.ends([place for topic in written for place in await places_of(client.log, topic)])


def _growth(figures: list[float], unit: str) -> Row:
    small, large = figures
    return [f"{number(small)} to {number(large, unit)}", number(large / small, "x")]
