"""From YAML files and key=value pairs to a validated config. Imports no heavy library."""
