pytest_plugins = ["ltbind.testing.fixtures"]
