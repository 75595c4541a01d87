"""Settings of what a run records for `rankwatch diff` and `rankwatch balance`."""

from rankwatch.settings.setting import Setting, positive_integer, switch, text

INPUT_STEPS = Setting(
    "input_steps",
    positive_integer,
    16,
    "Fingerprint the batch and the random states on this many first steps, and then now and again.",
)
PROFILE = Setting(
    "profile",
    switch,
    False,
    "Measure each layer's time and memory in the first steps, for `rankwatch balance`.",
)
PROFILE_LAYERS: Setting[str | None] = Setting(
    "profile_layers",
    text,
    None,
    "Comma-separated names of the modules whose children are the layers to profile, such as `model.layers`."
    " By default the repeated layers are found.",
)
