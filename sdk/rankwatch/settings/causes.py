"""Settings of the vital signs, and of the evidence that a finding keeps."""

from rankwatch.settings.setting import Setting, positive_number, switch

KEEP_BATCHES = Setting(
    "keep_batches",
    switch,
    False,
    "Save the batch of a NaN, a spike or an outlier in the run folder. It is your data, and is not scrubbed.",
)
PEAK_TFLOPS: Setting[float | None] = Setting(
    "peak_tflops",
    positive_number,
    None,
    "Peak TFLOP/s of one rank's device, for utilisation. Unset, known GPUs get their dense 16-bit peak.",
)
