"""The shape of a policy file. `resolve` turns it into a sealed policy."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from sandbox_policy import sealed
from sandbox_policy.errors import PolicyError
from sandbox_policy.units import parse_duration, parse_size


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _always_true(value: Any) -> Any:
    if str(value).lower() not in ("true", "yes", "on"):
        raise PolicyError("this cannot be turned off", "set it to true, or remove the line")
    return True


def _version(value: Any) -> Any:
    if str(value) != "1":
        raise PolicyError(
            f"this build reads policy version 1, not {value!r}",
            "write `version: 1`, or upgrade sandbox-gateway",
        )
    return 1


def _daemons(value: Any) -> Any:
    if isinstance(value, str):
        if value.lower() in ("deny", "allow"):
            return {} if value.lower() == "deny" else EveryDaemon(allow=[])
        fix = "write `deny`, `allow` or `{allow: [gradle, tmux]}`"
        raise PolicyError(f"{value!r} is not a choice", fix)
    return value


def _ports(value: Any) -> tuple[int, int]:
    try:
        outer, colon, inner = value.partition(":") if isinstance(value, str) else (value, "", "")
        host, inside = map(TypeAdapter(int).validate_python, (outer, inner if colon else outer))
        if 0 <= host < 65536 and 0 < inside < 65536:
            return host, inside
    except ValueError:
        pass
    raise PolicyError(
        f"{value!r} is not a port from 1 to 65535, nor HOST:INSIDE",
        'write 3000, "8080:3000", or "0:3000" for a free port; the address is always 127.0.0.1',
    )


def variables(value: Any) -> Any:
    """`{CI: 1}`, alone or as an item of the list, is another spelling of `CI=1`."""
    if not isinstance(value, list | dict):
        return value
    found: list[Any] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and not any(isinstance(v, list | dict) for v in item.values()):
            found += [f"{name}={'' if text is None else text}" for name, text in item.items()]
        else:
            found.append(item)
    return found


def by_domain(value: Any) -> Any:
    return dict.fromkeys(OnViolation.model_fields, value) if isinstance(value, str) else value


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0), _TEXT_OR_NUMBER]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0), _TEXT_OR_NUMBER]
Count = Annotated[int, Field(gt=0, lt=1 << 53)]
Ports = Annotated[tuple[int, int], BeforeValidator(_ports, json_schema_input_type=int | str)]
Texts = Annotated[list[Text], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
AlwaysTrue = Annotated[Literal[True], BeforeValidator(_always_true)]
Response = Annotated[sealed.Response, BeforeValidator(_lower)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=lambda name: name.removesuffix("_").replace("_", "-"),
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,  # The sections are then built once, as parts of the whole.
    )

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, data: Any) -> Any:
        """A key with nothing after it, as when all its items are commented out, is omitted."""
        if not isinstance(data, dict) or None not in data.values():
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in known}


class Mount(Section):
    """A host path, shown at another."""

    from_: Text
    at: Text
    write: bool = False


class Filesystem(Section):
    """What exists inside. The deepest entry wins."""

    read: list[Text] = Field([], description="Readable paths.")
    write: list[Text] = Field([], description="Writable paths.")
    absent: list[Text] = Field([], description="Not found, even inside an allowed path.")
    programs: list[Text] = Field([], description="Programs brought in with what they load.")
    rootfs: Text | None = Field(None, description="An unpacked image to start from.")
    image: Text | None = Field(None, description="`docker://NAME`, an OCI layout or an archive.")
    home: Text | None = Field(None, description="The name of a home that persists per project.")
    devices: list[Text] = Field([], description="Device nodes, such as a GPU's.")
    mounts: list[Mount] = []


class Key(Section):
    """Where the gateway reads a secret, on the host."""

    env: Text | None = None
    file: Text | None = None
    command: Text | list[Text] | None = None
    ttl: Duration | None = Field(None, description="When a file or command is read again.")
    cloud: Annotated[Literal["aws", "google", "azure"] | None, BeforeValidator(_lower)] = Field(
        None, description="Its library makes the key: from that source, or else from your login."
    )
    profile: Text | None = Field(None, description="For `aws`: a profile of your login.")
    region: Text | None = Field(None, description="For `aws`. By default, that in the host.")
    service: Text | None = Field(None, description="For `aws`. By default, that in the host.")
    scope: Text | None = Field(None, description="For `google` and `azure`: the token's scope.")


class Credential(Section):
    """A secret that the gateway adds to requests in its scope."""

    env: Text = Field(description="The variable that holds a placeholder inside.")
    for_: Texts = Field(min_length=1, description="One or more of `host/path`.")
    key: Key | None = Field(None, description="By default, the host variable named by `env`.")
    header: Text = "authorization"
    user: Text | None = Field(None, description="Send the secret as this user's basic password.")
    pass_own: bool = Field(False, description="Pass on a credential that the command brings.")


class NetworkLimits(Section):
    """Per sandbox."""

    header_size: Size | None = None
    url_length: Size | None = None
    connections: Count | None = None
    streams: Count | None = None
    body: Size | None = Field(None, description="A body that must be read to be decided.")
    idle: Duration | None = Field(None, description="A connection with no request under way.")
    reply: Duration | None = Field(None, description="Silence from an upstream.")
    ask: Duration | None = Field(None, description="The wait for a person's approval.")
    log: Size | None = Field(None, description="What may be added to the audit log in an hour.")


class Canary(Section):
    """A value that must not leave, kept on the host."""

    env: Text | None = None
    file: Text | None = Field(None, description="One value on each line.")


class Leaks(Section):
    """Looks for secrets in what leaves. It catches accidents, and is no bound."""

    find: Annotated[
        list[Annotated[Literal["hidden", "patterns"], BeforeValidator(_lower)]],
        BeforeValidator(_listed, json_schema_input_type=list[str] | str),
    ] = Field(["hidden"], description="`hidden` files' secrets, and the `patterns` of known keys.")
    action: Annotated[Literal["deny", "ask", "log"], BeforeValidator(_lower)] = "deny"
    canaries: list[Canary] = []


class Network(Section):
    """What the gateway lets out."""

    proxy: Text = Field("embedded", description="`embedded`, or a gateway's address.")
    rules: list[str] = Field([], description="`GET host/path -> allow`. The first match wins.")
    private: list[Text] = Field([], description="Private ranges that a name may resolve to.")
    tunnels: list[Text] = Field([], description="`host:port [send=SIZE]`, carried unread.")
    publish: list[Ports] = Field([], description="`PORT` or `HOST:INSIDE`, on the host's loopback.")
    credentials: list[Credential] = []
    limits: NetworkLimits | None = None
    leaks: Leaks | None = None


class Limits(Section):
    """For the whole process tree."""

    cpu: Annotated[float, Field(ge=0.01, le=4096)] | None = Field(None, description="Cores.")
    memory: Size | None = None
    pids: Count | None = None
    open_files: Count | None = None
    scratch: Size | None = Field(None, description="The private /tmp, home and /dev/shm.")
    disk: Size | None = Field(None, description="Puts an image's layer, /tmp and home on disk.")
    time: Duration | None = None


class Daemons(Section):
    allow: list[Text] = Field([], description="Programs that may detach.")


class EveryDaemon(Daemons):
    """`daemons: allow`."""


class Syscalls(Section):
    """On top of the built-in allowlist."""

    allow: list[Text] = []
    deny: list[Text] = []


class Process(Section):
    """What the command may do and use."""

    no_new_privs: AlwaysTrue = True
    daemons: Annotated[
        Daemons | None,
        BeforeValidator(_daemons, json_schema_input_type=Daemons | Literal["deny", "allow"]),
    ] = None
    env: Annotated[
        list[Text],
        BeforeValidator(
            variables, json_schema_input_type=list[str | dict[str, Any]] | dict[str, Any]
        ),
    ] = Field([], description="`NAME` passes the host's value in, and `NAME=value` sets one.")
    user: Annotated[Literal["sandbox", "root"], BeforeValidator(_lower)] = Field(
        "sandbox", description="`root` owns the image, and nothing on the host."
    )
    debug: bool = Field(False, description="The command may trace its own processes.")
    clipboard: bool = Field(False, description="The command may set, not read, your clipboard.")
    syscalls: Syscalls | None = None
    limits: Limits | None = None


class Backend(Section):
    """An approved model endpoint."""

    api: Annotated[sealed.Api, BeforeValidator(_lower)]
    url: Text | None = Field(None, description="The base URL. By default, the provider's own.")
    key: Key | None = None
    models: list[Text] = Field(min_length=1, description="Names, in which `*` is any text.")
    allow: list[Text] = Field([], description="Provider-side features, by name.")
    routes: list[Text] = Field([], description="Further routes, such as `GET /v1/files`.")
    headers: list[Text] = Field([], description="Further request headers that pass, by name.")


class Budget(Section):
    """Per sandbox."""

    tokens: Annotated[int, Field(ge=0)] | None = None
    requests: Annotated[int, Field(ge=0)] | None = None


class Inference(Section):
    """Which models may be called."""

    backends: list[Backend] = []
    budget: Budget | None = None


class OnViolation(Section):
    filesystem: Response = "log"
    network: Response = "log"
    process: Response = "log"
    inference: Response = "log"


class PolicyFile(Section):
    """A sandbox-gateway policy. All that it does not allow is denied."""

    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    lock_at_creation: AlwaysTrue = True
    runtime: Annotated[sealed.Runtime, BeforeValidator(_lower)] = "namespaces"
    project: Text | None = Field(None, description="Below it, relative paths start at this folder.")
    extends: Texts = Field([], description="Bases, named from this file's folder, to merge in.")
    require: Annotated[
        list[Annotated[Literal["cgroup", "landlock", "log"], BeforeValidator(_lower)]],
        BeforeValidator(_listed, json_schema_input_type=list[str] | str),
    ] = Field([], description="What a run must have, or not start.")
    filesystem: Filesystem
    network: Network
    process: Process
    inference: Inference
    on_violation: Annotated[
        OnViolation | None,
        BeforeValidator(by_domain, json_schema_input_type=OnViolation | Response),
    ] = None
