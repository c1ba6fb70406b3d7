"""Terminal output of the commands: tables, CSV, JSON, LaTeX and live progress."""
