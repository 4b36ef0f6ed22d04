"""The wire contract: the topics, and the JSON records on them."""
