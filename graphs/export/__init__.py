"""From a module to a file that a runtime opens."""
