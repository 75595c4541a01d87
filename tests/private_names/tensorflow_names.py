"""TensorFlow, and Keras on it."""

from types import SimpleNamespace

from private_names import mentioned_in
from private_names.jax_names import KERAS


def mirrored():
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0"]).extended


def mirrored_over_workers():
    return mentioned_in(
        "tensorflow.python.distribute.mirrored_strategy.MirroredExtended._initialize_multi_worker"
    )


def compiled_attributes():
    import tensorflow as tf

    function = tf.function(lambda: tf.ones(1), jit_compile=True).get_concrete_function()
    return SimpleNamespace(**function.function_def.attr)


TABLES = {
    "frameworks/tensorflow/": {
        "tensorflow.python.distribute.distribute_lib": "_DefaultDistributionStrategy",
        "tensorflow.python.eager.polymorphic_function.concrete_function.ConcreteFunction": "_call_flat",
        "tensorflow:train.Checkpoint": "_write",
        mirrored: "_communication_options _cross_device_ops",
        mirrored_over_workers: "_inferred_cross_device_ops",
        compiled_attributes: "_XlaMustCompile",
    },
    "frameworks/keras/": KERAS,
}
