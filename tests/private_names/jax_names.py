"""JAX, and what is built on it."""


def jitted():
    import jax

    return jax.jit(lambda x: x)


def tracer():
    import jax

    seen = []
    jax.make_jaxpr(seen.append)(1.0)
    return seen[0]


def multi_steps():
    import optax

    return optax.MultiSteps(optax.sgd(0.1), 2)


def keras_optimizer():
    import keras

    optimizer = keras.optimizers.SGD()
    optimizer.build([keras.Variable([1.0])])
    return optimizer


KERAS = {keras_optimizer: "_trainable_variables", lambda: keras_optimizer().iterations: "_value"}

TABLES = {
    "frameworks/jax/ tensors/jax_kernel.py": {
        "jax._src.array": "ArrayImpl",
        "jax._src.config": "enable_x64",
        "jax._src.core": "Tracer trace_state_clean",
        "jax._src.distributed": "global_state",
        "jax._src.interpreters.batching": "BatchTracer",
        "jax._src.interpreters.partial_eval": "DynamicJaxprTracer",
        "jax._src.pjit": "make_jit",
        "jax._src.source_info_util": "register_exclusion",
        "jax._src.traceback_util": "register_exclusion",
        "orbax.checkpoint._src.checkpointers.async_checkpointer": "_background_wait_for_commit_futures",
        "orbax.checkpoint.experimental.v1._src.saving.execution": "save_checkpointables_impl",
        jitted: "_jit_info",
        tracer: "_trace",
    },
    "frameworks/optax.py": {multi_steps: "_every_k_schedule"},
    "frameworks/keras/": KERAS,
}
