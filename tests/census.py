"""Runs a small random checkpoint of every causal type in transformers, and of our wrappers, against transformers.

python -m tests.census [TYPE...]      With no type, it runs them all and rewrites the table in docs/models.md.
"""

import multiprocessing
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headrace import Engine, HeadraceError
from headrace.models.wrappers import WRAPPERS
from tests.checkpoints import error_against, logprobs, model_class, random_prompts, save_random_model
from tests.small_configs import small_config

OURS, BATCHED, LAST_RESORT = "Our kernels", "Batched through transformers", "A request at a time"
REFUSED, WRONG, UNBUILT = "Refused", "Wrong", "Not built or run by transformers at this size"
OUTCOMES = (OURS, BATCHED, LAST_RESORT, REFUSED, WRONG, UNBUILT)
OTHER_WRAPPERS = ("mistral4", "mistral_large4", "step3p7")  # transformers lists them only as image-to-text models
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS, *OTHER_WRAPPERS})
_MOST_PARAMETERS = 150_000_000
_DOC = Path(__file__).parents[1] / "docs" / "models.md"


def build(model_type, folder):
    config = small_config(model_type)
    with torch.device("meta"):
        size = model_class(config).from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    save_random_model(config, folder)
    (prompt,) = random_prompts(1, 60, 60)
    whole, start = logprobs(folder, prompt), logprobs(folder, prompt[:30])
    if not (whole[:30] - start).abs().max() < 1e-3:
        raise ValueError("a token's logits depend on later tokens")


def examine(model_type):
    """One of OUTCOMES, and the detail."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            build(model_type, folder)
        except Exception as error:
            return UNBUILT, repr(error)
        options = {"max_tokens": 12, "logprobs": True, "prompt_logprobs": True, "ignore_eos": True, "seed": 0}
        options["logit_bias"] = {0: -100}  # some models give padding no position, unless they have a cache
        try:
            with Engine(folder, device="cpu", dtype="float32", kv_cache_tokens=128, max_step_tokens=32) as engine:
                results = engine.generate_many(random_prompts(3, 20, 45), **options, on_error="raise")
                plan = engine.plan
        except HeadraceError as error:
            return REFUSED, str(error)
        error = max(error_against(folder, result) for result in results)
    if not error < 1e-3:
        return WRONG, f"off by {error:.2g}. {plan.notes}"
    if plan.backend != "transformers":
        return OURS, ""
    return (LAST_RESORT if "a request at a time" in str(plan.notes) else BATCHED), ""


def table(outcomes):
    lines = [f"| With transformers {transformers.__version__} | Types | |", "|---|---|---|"]
    for outcome in OUTCOMES:
        types = [f"`{name}`" for name, found in outcomes.items() if found == outcome]
        lines.append(f"| {outcome} | {len(types)} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def main(types):
    outcomes = {}
    # A process takes only some, so that what transformers leaves behind never adds up.
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=60) as pool:
        for name, (outcome, detail) in zip(types or TYPES, pool.imap(examine, types or TYPES)):
            outcomes[name] = outcome
            print(f"{name}: {outcome}. {textwrap.shorten(detail, 300)}", flush=True)
    if not types:
        _DOC.write_text(re.sub(r"\| With transformers .*?\n\n", table(outcomes) + "\n", _DOC.read_text(), flags=re.S))
    found = list(outcomes.values())
    return WRONG in found or found.count(REFUSED) > 0.05 * (len(found) - found.count(UNBUILT))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
