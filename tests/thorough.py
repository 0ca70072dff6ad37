"""The cases that only `scripts/test-all` runs. CI takes a sample, to end within 20 minutes on two slow cores."""

import re

# For each sweep, those of its Triton cases that always run.
SAMPLES = {
    "test_a_family_matches_transformers": "gemma2|gpt2|mixtral|llama3",
    "test_a_heads_logits_match_an_independent_implementation": "qwen3_5_text",
    "test_a_quantized_checkpoint_gives_what_its_weights_stand_for": "awq|gptq in act-order",
    "test_answers_equal_a_fresh_engines_also_after_sleep": "8 bits",
    "test_bits_do_not_depend_on_batch_chunk_or_threads": "(window, odd head|int8 cache)-dtype1",
    "test_bitsandbytes": "nf4",
    "test_compressed_tensors_with_several_groups_and_layers_left_out": "NVFP4",
    "test_float32_matches_the_reference": r"plain|alibi|-int8|act-order|fp8\]|mxfp4|Q._K|4_XS|odd s|sinks|unlike",
    "test_it_matches_transformers_in_float32": None,
    "test_it_matches_transformers_under_preemption": "gemma4 with shared|gpt_oss|deepseek_v3|nemotron_h-|lfm2_moe",
    "test_kernels_compile_as_intended": "mpnet|8b-90-oldest|8b-80-newest",
    "test_logprobs_match_transformers_with_several_images_in_several_turns": "qwen3_vl-|gemma4_small",
    "test_scores_match_the_cross_encoder": r"\[bert",
    "test_triton_gives_an_image_the_same_bits_under_any_load": "gemma3",
    "test_sixteen_bits_stay_near_the_reference": r"plain|int4\]|nvfp4|latent, odd",
    "test_the_real_model_runs_on_triton_with_preemption": None,
    "test_triton_gives_the_same_answers_when_slabs_are_refused_at_random": "tiny",
    "test_triton_gives_the_same_bits_with_weights_on_the_host": "dense|3-True",
    "test_triton_keeps_its_bits_while_running_a_step_ahead": "tiny-swap",
    "test_vectors_match_sentence_transformers": "modernbert|mpnet",
    "test_weights_quantized_at_load_give_what_they_stand_for": None,
}
# Slow cases of tests whose other cases always run, and then slow examples.
OTHERS = (
    r"float32\[HuggingFaceTB/SmolLM2-360M",
    r"sharded_it_matches_too\[(lfm2\]|olmo3|granite4|kimi_linear|nemotron_h with)",
    r"independent_implementation\[(qwen3_5_moe_text|qwen4|deepseek_v3|glm4_moe|gemma4_unified)-reference",
    r"real_pictures\[2048",
    r"real_embedders\[.*mpnet",
    r"any_load\[HuggingFaceTB",
    r"misspellings_do_not\[",
    r"its_batch\[mpnet-triton",
    r"mixed_precision\[triton",
    r"stand_in\[(batch_invariance(-75|-120| bfloat16)|the_self_test|the_doctor|offload dense|swap experts)",
    r"stand_in\[(a_feature_is_faulty|images gemma3|draft_head|logits_and_states)",
    r"stand_in\[(batch_invariance float16|offloaded_embeddings|captures_are_refused Graph|a_capture_is_spoiled)",
    r"stand_in\[(a_step_fails|closing_in_the_middle|modules_are_refused all)",
    r"a_batch_job_loses_no_row\[1\]",
    "test_200_sampled_outputs_of_the_real_model",
    "test_a_pages_snippets_run",
    "test_each_row_comes_out_once_when_a_ray_actor",
    "test_four_ranks_share_two_cache_heads",
    "test_ray_data",
    "test_ray_serve",
    "test_retrieval_agent",
    "test_the_reward_rises",
)


def is_thorough(node_id):
    case = node_id.partition("::")[2]
    name = case.partition("[")[0]
    if name in SAMPLES and ("triton" in case or "compile" in name):
        return not (SAMPLES[name] and re.search(SAMPLES[name], case.removeprefix(name)))
    return any(re.search(pattern, case) for pattern in OTHERS)
