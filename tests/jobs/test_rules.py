"""Real loops at the default settings: each bug gets the rule that names it, and all else stays quiet."""

from pathlib import Path

import pytest

from rig import run_job

RUN = Path(__file__).with_name("loops") / "run.py"

# Case -> its findings, as "severity kind.rule".
ALONE = {
    "no_zero_grad": ["warning training_loop.gradients_not_cleared"],
    "second_optimizer_never_cleared": ["warning training_loop.gradients_not_cleared"],
    "stepped_beside_the_scaler": ["warning training_loop.stepped_twice"],
    "accumulation_zeroed": ["warning training_loop.gradients_discarded"],
    "accumulation_zeroed_without_a_loader": ["warning training_loop.gradients_discarded"],
    "cleared_before_step": ["warning training_loop.gradients_discarded"],
    "second_optimizer_never_steps": ["warning training_loop.no_update"],
    "adapters_get_no_gradient": ["warning training_loop.no_gradient"],
    "detached_on_the_way": ["info training_loop.no_gradient"],
    "clip_before_unscale": ["warning training_loop.clipped_while_scaled"],
    "clipped_after_the_update": ["warning training_loop.clipping_misplaced"],
    "left_in_eval": ["warning training_loop.left_in_eval"],
    "left_in_eval_late": ["warning training_loop.left_in_eval"],
    "dropout_in_eval": ["info training_loop.dropout_in_evaluation"],
    "evaluated_in_train_mode": ["info training_loop.dropout_in_evaluation"],
    "collate_keeps_first": ["info training_loop.short_batch"],
    "tie_lost_on_meta": ["info training_loop.tie_lost"],
    "no_set_epoch": ["warning repeated_data.same_order"],
    "reseeded_each_epoch": ["warning repeated_data.same_order"],
    "reseeded_by_eval": ["warning repeated_data.random_stream"],
    "reseeded_each_step": ["warning repeated_data.random_stream"],
    "workers_not_sharded": ["warning repeated_data.across_workers"],
    "workers_share_a_generator": ["warning repeated_data.across_workers"],
    "index_wraps_around": ["warning repeated_data.within_pass"],
    "schedule_ends_early": ["warning no_learning.zero_rate"],
    "labels_all_masked_guarded": ["warning no_learning.zero_loss"],
    "labels_all_masked": ["warning non_finite.None", "warning no_learning.zero_gradients"],
    "ema_rounded_away": ["info no_learning.average_rounded_away"],
    "stale_compiled_step": ["warning no_learning.weights_still"],
    "clipping_a_used_iterator": ["warning training_loop.clipped_nothing"],
    "two_optimizers_clipped_while_scaled": ["warning training_loop.clipped_while_scaled"],
    "two_optimizers_clipped_before_backward": ["warning training_loop.clipping_misplaced"],
    "fused_and_scaled_never_cleared": ["warning training_loop.gradients_not_cleared"],
    "never_cleared_from_a_late_step": ["warning training_loop.gradients_not_cleared"],
    "long_accumulation_zeroed": ["warning training_loop.gradients_discarded"],
    "cleared_through_data_before_clipping": ["warning training_loop.gradients_discarded"],
    "optimizer_of_another_copy": ["warning training_loop.optimizer_apart"],
    "loss_made_anew": ["warning training_loop.optimizer_apart"],
    "left_in_eval_from_the_first_step": ["warning training_loop.left_in_eval"],
    "iterator_made_each_step": ["warning repeated_data.first_batch_only"],
    "sampled_batches_reseeded_by_eval": ["warning repeated_data.random_stream"],
    "reseeded_by_rare_evaluations": ["warning repeated_data.random_stream"],
    "warm_up_never_stepped": ["warning no_learning.zero_rate"],
    "short_job_with_a_weight_of_zero": ["warning no_learning.zero_loss"],
    "reseeded_each_step_later": ["warning repeated_data.random_stream"],
    "dropout_switched_off": ["warning training_loop.left_in_eval"],
    "cleared_before_step_later": ["warning training_loop.gradients_discarded"],
    "head_beside_the_model_never_cleared": ["warning training_loop.gradients_not_cleared"],
    "layer_in_two_optimizers": ["warning training_loop.stepped_twice"],
    "backward_never_called": ["warning training_loop.optimizer_apart"],
    "functional_dropout_left_in_eval": ["warning training_loop.left_in_eval"],
    "parts_of_a_batch_zeroed": ["warning training_loop.gradients_discarded"],
    "only_norms_train": ["warning stalled_parameter.no_optimizer"],
}
ON_TWO_RANKS = {
    "ranks_same_data": ["warning repeated_data.across_ranks"],
    "ranks_reseeded_alike": ["warning repeated_data.shared_random_stream"],
    "inner_model_left_in_eval_late": ["warning training_loop.left_in_eval"],
    "sync_left_off": ["warning replica_divergence.not_averaged"],
    "codebook_diverges": ["warning replica_divergence.buffers"],
    "initialised_by_rank": ["warning replica_divergence.averaged_by_hand"],
    "rate_differs_by_hand": ["warning replica_divergence.averaged_by_hand"],
    "ddp_bypassed": ["critical replica_divergence.weights"],
    "ddp_hooks_lost": ["critical replica_divergence.weights"],
    "tp_clip_one_rank": ["critical replica_divergence.weights"],
}
HEALTHY = """
    fisher_information_first gan sharpness_aware adversarial own_accumulator cleared_through_data
    limit_times_scale reused_rollouts mostly_equal_rewards full_batch unshuffled_epochs seeded_by_index
    unused_parts frozen_on_the_way a_new_stage frozen_reference_copy one_synthetic_batch trials_of_one_model
    workers_with_labels_in_turn policy_with_late_rewards end_of_a_decay fine_tune_of_the_head
    fixed_batch_beside_the_loader full_batch_by_next encoder_shared_by_two_losses
    attack_through_a_hidden_layer
"""
HEALTHY_ON_TWO_RANKS = """
    master_weights transfer_zeroed an_ensemble one_synthetic_batch local_sgd_by_hand
    accumulation_with_own_statistics local_sgd_with_an_averager seeded_alike_each_epoch
"""
# These go by the clock, by chance or by which steps were read, and have their own tests.
OTHER_KINDS = ("outside_write", "spike", "straggler", "slowdown", "memory_growth")


def verdicts(folder, cases, **options):
    job = run_job(folder, RUN, *cases, **options)
    trainings = job.result()
    assert len(set(trainings.values())) == len(cases), trainings
    found = [one for one in job.findings() if one.kind not in OTHER_KINDS]
    return job, {
        case.removesuffix(":bad"): [
            f"{one.severity} {one.kind}.{one.evidence.get('rule')}"
            for one in found
            if one.training == training
        ]
        for case, training in trainings.items()
    }


@pytest.mark.parametrize(("expected", "ranks"), [(ALONE, 1), (ON_TWO_RANKS, 2)], ids=["alone", "two ranks"])
def test_each_bug_gets_the_rule_that_names_it(tmp_path, expected, ranks):
    _, found = verdicts(tmp_path, [f"{case}:bad" for case in expected], ranks=ranks)

    assert found == expected


@pytest.mark.parametrize(
    ("cases", "ranks"),
    [([*HEALTHY.split(), *ALONE], 1), ([*HEALTHY_ON_TWO_RANKS.split(), *ON_TWO_RANKS], 2)],
    ids=["alone", "two ranks"],
)
def test_twins_and_lookalikes_get_no_finding(tmp_path, cases, ranks):
    _, found = verdicts(tmp_path, cases, ranks=ranks)

    assert found == {case: [] for case in cases}


@pytest.mark.frameworks
@pytest.mark.parametrize("model", ["sharded", "compiled"])
def test_the_rules_hold_for_a_sharded_or_compiled_model_with_accumulation(tmp_path, model):
    expected = {
        model: [],
        f"{model}:kept": ["warning training_loop.gradients_not_cleared"],
        f"{model}:cleared": ["warning training_loop.gradients_discarded"],
        f"{model}:eval": ["warning training_loop.left_in_eval"],
        f"{model}:same": ["warning repeated_data.across_ranks"],
    }
    _, found = verdicts(tmp_path, list(expected), ranks=2)

    assert found == expected


def test_a_job_without_updates_is_told_what_was_seen_where_and_how_to_silence_it(tmp_path):
    job, found = verdicts(tmp_path, ["optimizer_never_steps:bad"])

    assert found == {"optimizer_never_steps": ["warning training_loop.no_update"]}
    said = "AdamW has never stepped, though at least 60 backward passes (reported.py:"
    assert said in job.stderr
    assert "set RANKWATCH_IGNORE=training_loop.no_update." in job.stderr
