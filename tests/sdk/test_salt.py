"""A completion that a web handler returns must not show the client its cache salt."""

import copy
import dataclasses
import pickle

import msgspec
import pydantic
from fastapi.encoders import jsonable_encoder

from headrace import Completion, SamplingParams

SALT = "tenant-secret"
PROMPT = list(range(3, 60))


@dataclasses.dataclass
class Reply:
    completion: Completion
    params: SamplingParams


def dumped(model):
    return model.model_dump() if isinstance(model, pydantic.BaseModel) else str(model)


async def test_no_serializer_shows_the_salt(engine):
    results = await engine.generate_many([PROMPT, [10**9]], cache_salt=SALT, max_tokens=1)
    assert [each.error is None for each in results] == [True, False]
    for result in [*results, copy.deepcopy(results[0]), pickle.loads(pickle.dumps(results[0]))]:
        reply = Reply(result, result.params)
        forms = [
            result,
            result.to_dict(),
            dict(result),
            dataclasses.asdict(reply),
            jsonable_encoder(reply),
            pydantic.TypeAdapter(Reply).dump_json(reply),
            msgspec.json.encode(result, enc_hook=dumped),
            result.params.model_dump_json(),
        ]
        assert all("max_tokens" in repr(form) and SALT not in repr(form) for form in forms)


async def test_options_keep_their_salt_when_they_are_reused(engine):
    given = SamplingParams(cache_salt=SALT, max_tokens=1)
    first = await engine.generate(PROMPT, given)
    assert (await engine.generate(PROMPT, first.params)).usage.cached_tokens
    assert (await engine.generate(PROMPT, first.params, seed=1)).usage.cached_tokens
    assert not (await engine.generate(PROMPT, max_tokens=1)).usage.cached_tokens
    assert SamplingParams(**given.model_dump()).cache_salt == first.params.cache_salt == SALT
