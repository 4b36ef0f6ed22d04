import shutil
import subprocess
import sys

from callyard.testing import ask, call
from examples.weather import tools
from tests.rig.processes import ROOT


def test_the_weather_tool_answers_and_explains_what_it_cannot():
    result = ask(tools, [call("get_weather", city="Berlin", unit="fahrenheit"), call("get_weather", city="Oslo")])
    known, unknown = result.content.splitlines()
    assert known == '{"temperature":48,"unit":"fahrenheit","sky":"rain"}'
    assert unknown.startswith("No weather is known for Oslo.")


def test_order_support_passes_its_own_tests_outside_the_checkout(tmp_path):
    folder = shutil.copytree(ROOT / "examples/order-support", tmp_path / "example")
    finished = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
