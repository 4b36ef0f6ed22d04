"""One tool to start with: `callyard dev examples.weather:tools`."""

from typing import Literal

from callyard import Toolbox, ToolError

tools = Toolbox()

MADE_UP = {"austin": (27, "sunny"), "berlin": (9, "rain"), "london": (12, "cloudy")}


@tools.tool
async def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> dict:
    """Current temperature and sky for a city.

    Args:
        city: The city's name in English, without its country.
    """
    if city.lower() not in MADE_UP:
        raise ToolError(f"No weather is known for {city}. Known cities: Austin, Berlin, London.")
    celsius, sky = MADE_UP[city.lower()]
    return {"temperature": celsius if unit == "celsius" else round(celsius * 1.8 + 32), "unit": unit, "sky": sky}
