"""The frameworks that are built on torch."""

import functools
import importlib


def deepspeed_engine():
    import deepspeed
    import torch

    from private_names.torch_names import group

    group()
    # It would be compiled first, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 1})[0]


def epoch_loop(package):
    return importlib.import_module(package).Trainer(logger=False).fit_loop.epoch_loop


def lightning(package):
    return {
        f"{package}.loops.evaluation_loop": "_EvaluationLoop",
        f"{package}.trainer.call": "_call_callback_hooks",
        f"{package}.trainer.connectors.logger_connector.logger_connector": "_LoggerConnector",
        functools.partial(epoch_loop, package): "_batches_that_stepped",
    }


TABLES = {
    "frameworks/accelerate.py": {"accelerate.Accelerator": "_clip_grad_norm_dtensor_aware"},
    "frameworks/deepspeed/": {
        "deepspeed.utils.groups": "_get_sequence_parallel_group",
        deepspeed_engine: "_config _take_model_step",
    },
    "frameworks/lightning.py": lightning("lightning.pytorch") | lightning("pytorch_lightning"),
    "frameworks/megatron/": {
        "megatron.core.distributed.data_parallel_base": "_BaseDataParallel",
        "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer": "_get_model_param_range_map",
    },
    "frameworks/transformers.py": {
        "transformers.Trainer": "_get_output_dir _load_from_checkpoint _save_checkpoint"
    },
}
