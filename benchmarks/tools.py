"""The standard toolbox, for `callyard executor benchmarks.tools:tools`."""

from benchmarks.script import get_weather
from callyard import Toolbox

tools = Toolbox()
tools.tool(get_weather)
