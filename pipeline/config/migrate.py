"""Migrate the configs that earlier releases stored. `capsnet.checkpoint` migrates checkpoints."""

import json
from typing import Any

from capsnet.builtin_parts import BUILTIN_PARTS
from capsnet.settings import PartSelection
from pipeline.config.keys import flatten, get_defaults, unflatten

# Format 1 lacked these settings, and behaved as these values do.
FORMAT_1_VALUES = {"train.class_weights": "none", "optim.muon_routing": False}
# Format 1 never derived these, so they must not be derived for its trials either.
FORMAT_1_EXPLICIT_KEYS = ("optim.lr", "optim.muon_routing", "sweep.metric", "sweep.asha_grace")


def migrate_format_1_config(nested: dict[str, Any]) -> dict[str, Any]:
    """Return the config `nested` of journal format 1 in the current format.

    Format 1 had no `origins`, and only the stem's sizes depended on another setting. So each value
    that differs from the default for its stem counts as the user's.
    """
    values = FORMAT_1_VALUES | flatten(nested)
    stem_selection = PartSelection({"model.stem": values.get("model.stem", "paper")}, BUILTIN_PARTS)
    defaults = json.loads(json.dumps(get_defaults() | stem_selection.values))  # tuples to lists
    user_keys = [
        key
        for key, value in values.items()
        if key in FORMAT_1_EXPLICIT_KEYS or key not in defaults or value != defaults[key]
    ]
    part_values = {key: values[key] for key in values if key.startswith(("model.", "loss."))}
    for key, value in PartSelection(part_values, BUILTIN_PARTS).values.items():
        if not key.startswith("data."):
            values[key] = value
    return unflatten(values) | {"origins": dict.fromkeys(user_keys, "user")}
