"""Callyard on a rig, started with the commands and settings that a user has.

with open_rig() as rig:
    deployment = deploy(rig, start_kafka(rig), workers=4, env={"CALLYARD_MODEL_API": "anthropic"})
    async with deployment.client() as client:
        await until_ready(asker(client))
        outcome = await run(asker(client, stream=True), Load(in_flight=256, seconds=10))
"""

import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from benchmarks.model_formats import MODEL
from benchmarks.rig import Env, Rig, run_to_end
from callyard import Client

CALLYARD = Path(sys.executable).with_name("callyard")


@dataclass(frozen=True)
class Deployment:
    rig: Rig
    env: Env

    def start_worker(self, name: str) -> None:
        self.rig.start(name, [CALLYARD, "worker"], self.env)

    def start_executor(self, name: str, toolbox: str) -> None:
        self.rig.start(name, [CALLYARD, "executor", toolbox], self.env)

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        """A client in this process."""
        with patch.dict(os.environ, self.env):
            async with Client() as client:
                yield client


def deploy(
    rig: Rig, brokers: str, *, workers: int = 1, toolbox: str = "benchmarks.tools:tools", env: Env | None = None
) -> Deployment:
    """Create topics under a fresh prefix, then start "executor" and "worker", "worker 2" and so on."""
    settings = {
        "CALLYARD_BROKERS": brokers,
        "CALLYARD_TOPIC_PREFIX": f"benchmark-{secrets.token_hex(4)}",
        "CALLYARD_MODEL": MODEL,
        "CALLYARD_MODEL_API": "openai-chat",
        "CALLYARD_MODEL_BASE_URL": rig.model_url,
        "CALLYARD_MODEL_API_KEY": "unused",
    }
    deployment = Deployment(rig, {**settings, **(env or {})})
    run_to_end([CALLYARD, "topics", "create"], deployment.env, timeout_seconds=60)
    deployment.start_executor("executor", toolbox)
    for number in range(1, workers + 1):
        deployment.start_worker("worker" if number == 1 else f"worker {number}")
    return deployment
