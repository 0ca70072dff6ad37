"""The router parses a request's body, chooses the engine that its `model` names, and turns errors into replies."""

from collections.abc import Callable, Mapping

from ...errors import InvalidRequest
from ..protocols.anthropic import models as anthropic_models
from ..protocols.bodies import Json, parse_json, parsed_size
from ..protocols.openai import models
from ..session import Session
from .answering import POSTS, Answering, error_to_report, work_on
from .exchange import Exchange
from .replies import JsonReply, Reply


class Router:
    """The router turns every exception into a reply, except the TimeoutError of a wait beyond `client_timeout`."""

    def __init__(self, sessions: Mapping[str, Session], *, blocking: bool, client_timeout: float | None = None) -> None:
        """`sessions` are by the name under which each is served."""
        self._sessions = {name: session.view(blocking, client_timeout) for name, session in sessions.items()}

    async def answer(
        self, exchange: Exchange, raw: bytes | bytearray, charge: Callable[[int], None] = lambda size: None
    ) -> Reply:
        """Before the body is parsed, `charge` is told the memory that it will take, and may raise to refuse it."""
        method, route = exchange.method, exchange.route
        try:
            if method == "GET" and (route == "/models" or route.startswith("/models/")):
                return self._models(route.removeprefix("/models").removeprefix("/"), exchange)
            if method == "POST" and route in POSTS:
                return await self._post(exchange, raw, charge)
        except Exception as error:
            return exchange.failure(error_to_report(error, exchange))
        routes = ", ".join(f"POST /v1{each}" for each in POSTS)
        message = f"There is no {method[:16]} {exchange.path[:80]}. The engine serves {routes} and GET /v1/models."
        return exchange.refusal(404, message, "invalid_request")

    def _names(self) -> list[str]:
        adapters = (name for session in self._sessions.values() for name in session.adapter_names)
        return list(dict.fromkeys([*self._sessions, *adapters]))

    def _models(self, wanted: str, exchange: Exchange) -> JsonReply:
        protocol = anthropic_models if exchange.speaks_anthropic else models
        if not wanted:
            return JsonReply.of(200, protocol.model_list_body(self._names()))
        return JsonReply.of(200, protocol.model_body(models.find_model(wanted, self._names())))

    async def _post(self, exchange: Exchange, raw: bytes | bytearray, charge: Callable[[int], None]) -> Reply:
        def parse() -> Json:
            charge(parsed_size(raw))
            return parse_json(raw)

        lender = min(self._sessions.values(), key=lambda session: not session.accepts_requests)
        await lender.model_info()  # the worker threads and the adapters come with the model
        body = await work_on(lender, parse, len(raw))
        name, session = self._choose(body.get("model"))
        await session.model_info()
        body = models.with_adapter(body, name, session.adapter_names, session.unloaded_adapter_names)
        exchange.model = adapter if isinstance(adapter := body.get("adapter"), str) else name
        return await Answering(session, exchange).post(_for_tenant(body, exchange.tenant), len(raw))

    def _choose(self, wanted: object) -> tuple[str, Session]:
        sessions = self._sessions
        if len(sessions) == 1:
            return next(iter(sessions.items()))
        if wanted is None:
            raise InvalidRequest(f"model is required. The models are {', '.join(map(repr, self._names()))}.")
        name = models.find_model(wanted, self._names())
        owners = [name] if name in sessions else [each for each in sessions if name in sessions[each].adapter_names]
        if len(owners) != 1:
            raise InvalidRequest(f"Several models have an adapter {name!r}. Name one as model, and give it as adapter.")
        return owners[0], sessions[owners[0]]


def _for_tenant(body: Json, tenant: str | None) -> Json:
    """A key's owner can neither pose as another tenant nor go ahead of one."""
    if tenant is None:
        return body
    priority = body.get("priority")
    if priority is not None and (type(priority) is not int or priority < 0):
        raise InvalidRequest("Where each API key is a tenant, priority must be a whole number that is not negative.")
    return body | {"tenant": tenant}
