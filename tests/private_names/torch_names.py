"""torch, and what else the main environment has."""

import functools

from private_names import mentioned_in

NOT_IN_THE_OLDEST = {
    # The SDK does without these.
    *("_dump_fr_trace_json", "_root_mesh", "_top_saved_tensors_default_hooks", "cumulative_time_spent_ns"),
    *("get_eval_frame_callback", "FSDPParamGroup"),
    "_in_order",
    *("_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),
    # Its FSDP2 needs a GPU.
    *("_fsdp_param_groups|_fsdp_param_group", "_get_fsdp_state", "_module_info", "_unsharded_param"),
}


@functools.cache
def group():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def gloo_options():
    import torch

    return group()._get_backend(torch.device("cpu")).options


def module():
    import torch

    return torch.nn.Linear(2, 2)


def output():
    import torch

    return module()(torch.ones(1, 2))


def compiled():
    import torch

    return torch.compile(module(), backend="eager")


def disabled_function():
    import torch

    return torch.compiler.disable(lambda: None)


def checkpointed():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(module())


def loader_iterator():
    import torch

    return iter(torch.utils.data.DataLoader([0]))


def scaler():
    import torch

    return torch.amp.GradScaler("cpu")


def ddp():
    import torch

    return torch.nn.parallel.DistributedDataParallel(module(), process_group=group())


def replicate_state():
    import torch
    from torch.distributed._composable.replicate import replicate

    group()
    model = replicate(module())
    model(torch.ones(2))
    return replicate.state(model)


def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    group()
    return init_device_mesh("cpu", (1,))


def dtensor():
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(module().weight, mesh())


def flattened_by_ddp():
    from torch.distributed.tensor import distribute_module
    from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

    model = distribute_module(module(), mesh())
    _pre_dp_module_transform(model)
    return model.weight


@functools.cache
def fsdp1(use_orig_params=False):
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel

    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(module(), group(), device_id=cpu, use_orig_params=use_orig_params)
    model(torch.ones(2))
    return model


def hybrid_fsdp1():
    return mentioned_in("torch.distributed.fsdp._init_utils._init_process_group_state_for_hybrid_shard")


@functools.cache
def fsdp2():
    import torch
    from torch.distributed._composable.fsdp import fully_shard

    model = module()
    fully_shard(model, mesh=mesh())
    model(torch.ones(2))
    return model


def fsdp2_parameter():
    return fsdp2()._get_fsdp_state()._fsdp_param_group.fsdp_params[0]


def schedule(interleaved=False):
    import torch
    from torch.distributed import pipelining

    count, cpu, example = 1 + interleaved, torch.device("cpu"), torch.ones(1, 2)
    stages = [
        pipelining.PipelineStage(module(), at, count, cpu, example, group=group()) for at in range(count)
    ]
    return pipelining.ScheduleLoopedBFS(stages, 2) if interleaved else pipelining.ScheduleGPipe(stages[0], 1)


TORCH = {
    "torch": "_foreach_add_ _foreach_div _foreach_mul_ _foreach_sqrt _is_functional_tensor",
    "torch._C": """
        DisableTorchFunction _DisableTorchDispatch _are_functorch_transforms_active _current_autograd_node
        _current_graph_task_id _is_fwd_grad_enabled _is_tracing _len_torch_dispatch_stack _set_grad_enabled
        _dispatch_has_kernel_for_dispatch_key _dispatch_keyset_full_after _dispatch_library
    """,
    "torch._C._autograd": "SavedTensor _get_sequence_nr _top_saved_tensors_default_hooks",
    "torch._C._distributed_c10d": "_dump_fr_trace_json _dump_nccl_trace_json?",
    "torch._C._dynamo.eval_frame": "get_eval_frame_callback set_eval_frame",
    "torch._C._functorch": "peek_interpreter_stack",
    "torch._dynamo.callback_handler": "register_start_callback register_end_callback",
    "torch._dynamo.eval_frame": "skip_code",
    "torch._dynamo.utils": "cumulative_time_spent_ns",
    "torch._guards.TracingContext": "try_get",
    "torch._inductor.cudagraph_trees": "get_manager",
    "torch.nn.Module": "_call_impl",
    "torch.ops.aten": """
        _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    """,
    "torch.ops.aten.mm.default": "_handle _schema",
    "torch._subclasses.fake_tensor": "is_fake",
    "torch.autograd.Variable": "_execution_engine",
    "torch.distributed._composable.replicate": "replicate",
    "torch.distributed.checkpoint.state_dict": "_init_optim_state",
    "torch.distributed.checkpoint.state_dict_loader": "_load_state_dict",
    "torch.distributed.checkpoint.state_dict_saver": "_stateful_to_state_dict",
    "torch.distributed.distributed_c10d": "_get_default_store",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": "FSDPParamGroup",
    "torch.distributed.pipelining.schedules._PipelineSchedule": "_compute_loss",
    "torch.distributed.pipelining.stage": "_PipelineStageBase",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.serialization": "_serialization_tls",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter _MultiProcessingDataLoaderIter",
    group: "_allgather_base _device_types _get_backend _reduce_scatter_base",
    gloo_options: "_timeout",
    module: """
        _buffers _compiled_call_impl _forward_hooks _forward_pre_hooks _load_from_state_dict
        _load_state_dict_post_hooks _load_state_dict_pre_hooks _modules _non_persistent_buffers_set
        _parameters _wrapped_call_impl
    """,
    output: "_backward_hooks _post_accumulate_grad_hooks _version",
    lambda: output().grad_fn: "_raw_saved_mat1 _sequence_nr",
    compiled: "_orig_mod",
    "torch.Tensor": "_base _fix_weakref",
    lambda: iter(__import__("torch").utils.data.DataLoader([0])): "_next_index _num_yielded _reset",
    lambda: mentioned_in("torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__"): "_in_order",
    disabled_function: "_torchdynamo_disable _torchdynamo_orig_callable",
    checkpointed: "_checkpoint_wrapped_module",
    scaler: "_scale",
    loader_iterator: "_dataset _index_sampler _num_workers _num_yielded",
    ddp: "_comm_hooks _lazy_init_ran",
    replicate_state: "_ddp _param_list",
    mesh: "_root_mesh",
    dtensor: "_local_tensor",
    flattened_by_ddp: "_st_info",
    fsdp1: "_flat_param _fsdp_wrapped_module _handle _state_dict_type _use_orig_params",
    lambda: fsdp1()._handle: "_get_flat_param_offsets",
    lambda: fsdp1()._handle.flat_param: """
        _is_padding_mask _local_shard _numels _param_extensions _param_infos _params _shapes
        _shard_param_infos _shared_param_infos
    """,
    lambda: fsdp1(use_orig_params=True).module.weight: "_fsdp_flattened",
    hybrid_fsdp1: "_inter_node_pg",
    fsdp2: "_get_fsdp_state",
    lambda: fsdp2()._get_fsdp_state(): "_fsdp_param_groups|_fsdp_param_group",
    fsdp2_parameter: "_module_info _unsharded_param",
    schedule: "_has_backward _n_microbatches _stage",
    lambda: schedule(interleaved=True): "_stages",
}

TABLES = {
    "frameworks/torch/ tensors/torch_ tensors/triton_": TORCH,
    "checkpoint/storage.py": {"fsspec.AbstractFileSystem": "_strip_protocol"},
    "frameworks/torch/idle_threads.py": {"socket.socket": "_accept"},
    "liveness/uncaught.py": {"runpy": "_run_module_as_main"},
    "frameworks/torch/probes/saves.py": {"tempfile": "_TemporaryFileWrapper"},
}
