"""The plain loop as a DBOS workflow, with each model call and tool call a checkpointed step."""

import os

import uvloop
from dbos import DBOS

from benchmarks.drivers.plain import call_model, converse
from benchmarks.load import serve
from benchmarks.script import get_weather

model_step = DBOS.step()(call_model)
tool_step = DBOS.step()(get_weather)


@DBOS.workflow()
async def conversation(question: str) -> str:
    return await converse(question, model_step, tool_step)


async def main() -> None:
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": os.environ["DATABASE_URL"],
            "log_level": "WARNING",
            "enable_otlp": False,
            # Together about 1.6x the defaults' throughput. The ping is a round trip before every checkpoint, and with
            # a database this close, more threads only contend for the GIL: 1 to 4 are alike, 16 and up slower.
            "db_engine_kwargs": {"pool_pre_ping": False},
            "max_executor_threads": 1,
        }
    )
    DBOS.launch()
    try:
        # Called directly, a workflow is just as durable as a queued one and waits for no queue to be polled.
        await serve(conversation)
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    uvloop.run(main())
