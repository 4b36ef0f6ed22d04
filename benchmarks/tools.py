"""What the executor serves."""

from benchmarks.script import get_weather, weather_in
from callyard import Toolbox

tools = Toolbox()
tools.tool(get_weather)

variety = Toolbox()
variety.tool(get_weather)
variety.tool(get_weather, name="gated", requires_approval=True)


@variety.tool
def plain(city: str) -> str:
    """Current weather for a city, from a function that runs in a thread."""
    return weather_in(city)


fifty = Toolbox()
for number in range(50):
    fifty.tool(get_weather, name=f"tool_{number}", description=f"Weather service {number}. " + "It reports rain. " * 20)
