"""A model provider on loopback, for tests and benchmarks. `options` can be imported without aiohttp."""
