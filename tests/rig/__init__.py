"""What the tests stand on: deployments in this process or as processes, and a model server."""
