import time

from callyard import Toolbox

tools = Toolbox()


@tools.tool
def echo(text: str) -> str:
    """Say it back."""
    return text


@tools.tool(requires_approval=True)
def send_email(to: str) -> str:
    """Send an email."""
    return f"sent to {to}"


@tools.tool(timeout_seconds=0.1)
def stick() -> None:
    """Never return."""
    time.sleep(3600)
