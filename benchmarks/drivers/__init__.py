"""One program for each system: it defines `ask` and hands it to `load.serve`. A peer's runs in its own environment."""
