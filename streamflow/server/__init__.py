"""HTTP servers: the OpenAI-compatible endpoint and the mock provider. Importing this package loads neither."""
