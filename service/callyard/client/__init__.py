"""The client: publishing requests and commands, and reading what comes of them."""
