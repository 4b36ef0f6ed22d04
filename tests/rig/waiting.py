import asyncio
import inspect


async def until(check, seconds=30):
    """Wait until `check()`, plain or async, gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            found = check()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await asyncio.sleep(0.01)
