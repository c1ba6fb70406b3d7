"""The backends of `Votes`. `base.py` defines their interface, and `selection.py` chooses one."""
