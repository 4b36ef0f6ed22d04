"""Asking a process's HTTP port."""

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


async def get(port, path):
    """The status and the text, or (None, "") if nothing listens."""
    try:
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as response:
            return response.status, (await response.text()).strip()
    except aiohttp.ClientConnectionError:
        return None, ""


async def scrape(port):
    _, page = await get(port, "/metrics")
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]
