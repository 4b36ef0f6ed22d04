"""The plain loop as a Temporal workflow, with each model call and tool call a local activity."""

import os
import uuid
from datetime import timedelta
from functools import partial

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.drivers.plain import call_model, converse
from benchmarks.load import serve
from benchmarks.script import get_weather

TASK_QUEUE = "benchmark"
TIMEOUT = timedelta(minutes=2)

model_activity = activity.defn(call_model)
tool_activity = activity.defn(get_weather)


@workflow.defn
class Conversation:
    @workflow.run
    async def run(self, question: str) -> str:
        locally = partial(workflow.execute_local_activity, start_to_close_timeout=TIMEOUT)
        return await converse(question, partial(locally, model_activity), partial(locally, tool_activity))


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])

    async def ask(question: str) -> str:
        return await client.execute_workflow(
            Conversation.run,
            question,
            id=uuid.uuid4().hex,
            task_queue=TASK_QUEUE,
            task_timeout=TIMEOUT,  # so that no task times out, and is done again, while it queues in a burst
            request_eager_start=True,  # skips the task queue for a worker in this process: about half the latency
        )

    async with Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[Conversation],
        activities=[model_activity, tool_activity],
        workflow_runner=UnsandboxedWorkflowRunner(),  # the sandbox imports the workflow afresh for every run
        no_remote_activities=True,
        # Room for the whole burst: no conversation waits for a slot, or is evicted and replayed.
        max_cached_workflows=2000,
        max_concurrent_workflow_tasks=2000,
        max_concurrent_local_activities=4000,
    ):
        await serve(ask)


if __name__ == "__main__":
    uvloop.run(main())
