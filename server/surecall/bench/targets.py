"""The servers under test, parsed from the command line."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from surecall.bench.protocols import APIS
from surecall.core.errors import SetupError

TARGET_SYNTAX = "URL[,name=NAME][,api=chat|responses|messages][,model=ID][,key-env=VARIABLE]"
SETTING_NAMES = ("name", "api", "model", "key-env")


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    """The base URL, which precedes `/chat/completions`."""
    api: str = "chat"
    model: str = ""
    key: str = field(default="", repr=False)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if self.api == "messages":
            headers["anthropic-version"] = "2023-06-01"
        if self.key:
            headers["authorization"] = f"Bearer {self.key}"
            headers |= {"x-api-key": self.key} if self.api == "messages" else {}
        return headers


def parse_targets(specs: Sequence[str], model: str, key: str, environment: Mapping[str, str]) -> list[Target]:
    """`model` and `key` are the defaults for targets without `model` or `key-env`."""
    targets = [
        _parse_target(target_number, spec, model, environment) for target_number, spec in enumerate(specs, 1)
    ]
    if key and len({urlsplit(target.url)[:2] for target in targets if not target.key}) > 1:
        raise SetupError(
            "One key would go to several servers. Omit --key and SURECALL_BENCH_KEY, "
            "and add `,key-env=VARIABLE` to each URL that needs a key."
        )
    targets = [replace(target, key=target.key or key.strip()) for target in targets]
    for target in targets:
        if not re.fullmatch(r"[!-~]*", target.key):
            raise SetupError(f"The key for {target.name} has a space or a character that is not ASCII.")
    for name, count in Counter(target.name for target in targets).items():
        if count > 1:
            raise SetupError(f"Two targets are named {name}. Add `,name=NAME` to one.")
    return targets


def _parse_target(target_number: int, spec: str, model: str, environment: Mapping[str, str]) -> Target:
    """No message quotes `spec`, because a mistyped one may contain a key."""
    address, *pairs = spec.split(",")
    settings = dict(pair.strip().partition("=")[::2] for pair in pairs)
    if (
        settings.keys() - SETTING_NAMES
        or not all(settings.values())
        or settings.get("api", "chat") not in APIS
    ):
        raise SetupError(f"Target {target_number} is not of the form {TARGET_SYNTAX}.")
    if not re.fullmatch(r"https?://(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", address):
        raise SetupError(
            f"Target {target_number} needs a URL like http://127.0.0.1:8000, with no password and no query."
        )
    key = environment.get(settings.get("key-env", ""), "").strip()
    if "key-env" in settings and not key:
        raise SetupError(f"The variable that key-env names for target {target_number} is not set.")
    url, api = address.rstrip("/"), "chat"
    for name, adapter in APIS.items():
        if url.endswith(adapter.path):
            url, api = url.removesuffix(adapter.path), name
    parts, api = urlsplit(url), settings.get("api", api)
    name = settings.get("name", parts.netloc if api == "chat" else f"{parts.netloc} {api}")
    return Target(name, url if parts.path else f"{url}/v1", api, settings.get("model", model), key)
