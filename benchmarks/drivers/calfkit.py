"""calfkit, laid out as Callyard is: the agent, the tool and the client (no argument) each in a process."""

import os
import sys

import uvloop
from calfkit import (
    Agent,
    Client,
    FanoutConfig,
    KTableReaderTuning,
    OpenAIModelClient,
    ProvisioningConfig,
    Worker,
    agent_tool,
)

from benchmarks.drivers.plain import openai_client
from benchmarks.load import serve
from benchmarks.script import get_weather

AGENT_NAME = f"benchmark-{os.environ['RUN_ID']}"


def connect() -> Client:
    # Without `logger=None`, FastStream logs two lines for every message.
    return Client.connect(provisioning=ProvisioningConfig(enabled=True), logger=None)


async def host(role: str) -> None:
    model = OpenAIModelClient("scripted")
    model.client = openai_client()  # on aiohttp, like the other peers
    tool = agent_tool(get_weather)
    nodes = {"agent": Agent(AGENT_NAME, model_client=model, tools=[tool]), "tool": tool}
    # Collecting parallel results waits out these polls several times: p50 is 260 ms at 20, 100 at 5 and 70 at 1.
    fanout = FanoutConfig(reader_tuning=KTableReaderTuning(poll_timeout_ms=1, fetch_max_wait_ms=1))
    # The default is one message at a time. Throughput is the same from 256 up; a burst can use more.
    await Worker(connect(), [nodes[role]], max_workers=1024, fanout=fanout).run()


async def main() -> None:
    async with connect() as client:
        agent = client.agent(AGENT_NAME)

        async def ask(question: str) -> str:
            return (await agent.execute(question)).output

        await serve(ask)


if __name__ == "__main__":
    uvloop.run(host(sys.argv[1]) if sys.argv[1:] else main())
