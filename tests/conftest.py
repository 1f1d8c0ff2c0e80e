pytest_plugins = ["tests.llama"]
