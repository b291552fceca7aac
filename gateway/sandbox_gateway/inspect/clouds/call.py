"""One call to Bedrock, Vertex or Azure: a `Call` in the plain API that its body speaks."""

from collections.abc import Sequence

from sandbox_gateway.http.messages import Request
from sandbox_gateway.inspect import pinning
from sandbox_gateway.inspect.clouds import dialects
from sandbox_gateway.inspect.clouds.meter import BedrockMeter
from sandbox_gateway.inspect.document import weight
from sandbox_gateway.inspect.inference import Account, Call
from sandbox_gateway.inspect.off_loop import by_size
from sandbox_gateway.proxy.inspection import Body, Held
from sandbox_policy.sealed import Backend

_JWT = b"eyJ"


class CloudCall(Call):
    def __init__(
        self,
        backends: Sequence[Backend],
        endpoint: str | None,
        account: Account,
        limit: int,
        path: str,
    ) -> None:
        self._owner, self._route = backends[-1], endpoint
        api, endpoint, self._model = dialects.dialect(self._owner, endpoint, path)
        super().__init__([each._replace(api=api) for each in backends], endpoint, account, limit)

    async def _read(self, path: str, data: bytes) -> pinning.Reading:
        model, route = self._model, self._route
        if model and route and self._owner.api == "bedrock":
            dialects.check_bedrock_model(self._backends, route, model)
            if route != "invoke" or model.lower().startswith("arn:"):
                values = self._backends, route, model, data, self._account.stored_ids.copy()
                return await by_size(weight(data), dialects.read_bedrock, *values)
        return await super()._read(pinning.Picked(model) if model else "", data)

    async def reserve(self, body: Body) -> None:
        if self._route != "converse":
            await super().reserve(body)
            return
        await super().reserve(Held(b"{}"))  # Converse has its limit in a place of its own.
        if self.altered and (cost := self._reading.cost):
            data = await body.whole()
            body.replace(await by_size(weight(data), dialects.rewrite_converse, data, cost.limit))

    def add_key(self, request: Request, secret: bytes) -> None:
        owner = self._owner
        is_token = secret.startswith(_JWT) or owner.key and owner.key.cloud
        if owner.api == "azure" and not is_token:
            request.headers.append((b"api-key" if self._api == "openai" else b"x-api-key", secret))
        else:
            request.headers.append((b"authorization", b"Bearer " + secret))

    def reply_head(self, status: int) -> None:
        super().reply_head(status)
        if self._owner.api == "bedrock":
            self._meter = BedrockMeter(self._limit)
