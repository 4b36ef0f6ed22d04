"""The tools of the example executor in k8s/."""

from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from callyard import Toolbox, ToolError

tools = Toolbox()
ZONES = available_timezones()


@tools.tool
async def get_time(zone: str) -> str:
    """The current date and time in an IANA time zone, such as Europe/Berlin."""
    if zone not in ZONES:
        raise ToolError("There is no such zone. Give an IANA name, such as Europe/Berlin.")
    return datetime.now(ZoneInfo(zone)).isoformat(timespec="seconds")
