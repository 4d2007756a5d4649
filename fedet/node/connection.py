"""Calls to a SuperLink's Fleet API through Flower's own client, repeated until they arrive."""

import json
import logging
import math
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedet import __version__
from fedet.errors import ConfigError, FedetError
from fedet.node import flower
from fedet.node.pacing import Shutdown, retry_pause
from fedet.wire import link

_log = logging.getLogger("flwr")
# What a proxy says while the SuperLink is down or busy.
_TRANSIENT = (408, 429, 502, 503, 504)
# The SuperLink answers 500 when its database is locked, but also to a call that can never work.
_TRIES_AFTER_500 = 3
# The wait for an answer starts once the kernel has a call's bytes, long before they have all left.
_PATIENCE, _SLOWEST_BYTES_A_SECOND = 15.0, 4000
_LARGEST_KEY = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `fedet node` that say how to reach the SuperLink."""

    address: str
    insecure: bool = False
    root_certificates: Path | None = None
    private_key: Path | None = None
    heartbeat: float = 30.0
    max_retries: int | None = None
    max_wait_time: float | None = None


class CallError(FedetError):
    """A call failed, and repeating it would not help.

    Attributes:
        status: HTTP's, or 0 if no answer came.
        api_code: Flower's `ApiErrorCode`, if the answer has one.
        node: This node's id, if `fedet fleet serve` answered.
    """

    def __init__(self, text: str, response: httpx.Response | None = None) -> None:
        super().__init__(text)
        self.status = 0 if response is None else response.status_code
        error = flower.api_errors.FlowerError.from_json(response.text if response else "")
        self.api_code: int | None = error.code if error else None
        self.node = 0 if response is None else int(response.headers.get(link.NODE_HEADER, 0))


class UnreachableError(FedetError):
    """The node gives up on its SuperLink."""


class Connection:
    """A node's connection to its SuperLink. Any thread may make calls.

    Attributes:
        proven: Whether the SuperLink has ever answered. Until then, a TLS failure is taken for a
            mistake in the flags. Later it is retried, as its cause may be a network's login page.
        failures: How many calls have failed that may have arrived.
        is_hub: Whether the SuperLink is `fedet fleet serve`. That holds a look for requests until
            it has one, and takes the look for a heartbeat.
        looked_at: When such a look last began.
        heartbeat: The seconds within which the node promises its next sign of life.
        news: What else the node tells `fedet fleet serve` of itself.
    """

    def __init__(self, settings: Settings, shutdown: Shutdown) -> None:
        self.settings, self._shutdown = settings, shutdown
        self.proven = self.is_hub = self._is_down = False
        self.failures, self.looked_at, self.heartbeat = 0, -math.inf, settings.heartbeat
        self._last_delay = 0.0
        self.news: dict[str, Any] = {}
        if settings.insecure and (settings.root_certificates or settings.private_key):
            raise ConfigError(
                "--insecure turns TLS off, but --root-certificates and "
                "--auth-supernode-private-key need it. Leave out one or the other."
            )
        key = _private_key(settings.private_key)
        self.public_key: bytes = flower.asymmetric.public_key_to_bytes(key.public_key())
        self._client = flower.FleetHttpClient(
            _url(settings),
            verify=not settings.insecure and _trusted(settings.root_certificates),
            interceptors=[
                flower.RuntimeVersionHttpInterceptor(component_name="SuperNode"),
                flower.NodeAuthHttpInterceptor(key, key.public_key()),
                self,
            ],
        )

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        """Flower's client passes each call through here."""
        # A server that is swamped must not be given up on, and so be asked twice.
        request, patience = context.request, _PATIENCE + 3 * min(self._last_delay, 30)
        held, started = 0.0, time.monotonic()
        if context.rpc_method.endswith("/PullMessages"):
            report = {"version": __version__, "heartbeat": self.heartbeat, **self.news}
            request.headers[link.REPORT_HEADER] = json.dumps(report)
            if self.is_hub:
                self.looked_at, held = started, link.hold_seconds(self.heartbeat)
        seconds = patience + held + len(request.content) / _SLOWEST_BYTES_A_SECOND
        request.extensions["timeout"] = httpx.Timeout(seconds, connect=patience).as_dict()
        try:
            response = call_next(context)
        finally:
            self._last_delay = max(time.monotonic() - started - held, 0)
        if response.is_success:
            self.is_hub = link.NODE_HEADER in response.headers
        return response

    def call(self, method: str, request: Any, deadline: float = math.inf) -> Any:
        """The answer to a call, which is repeated while the SuperLink cannot be reached.

        A look for requests that may have arrived is not, as its answer may have held one.
        """
        started, failures = time.monotonic(), 0
        while True:
            try:
                response = getattr(self._client, method)(request)
            except (httpx.HTTPError, ValueError) as error:  # ValueError: it is not protobuf.
                failures += 1
                self._on_failure(error, failures, time.monotonic() - started)
                if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    self.failures += 1
                    if method == "PullMessages":
                        raise CallError("The answer was lost.") from error
                if time.monotonic() > deadline:
                    raise CallError("Its time ran out while the SuperLink was away.") from error
                self._shutdown.sleep(retry_pause(failures))
                continue
            if self._is_down:
                _log.info("Reached the SuperLink.")
            self.proven, self._is_down = True, False
            return response

    def try_once(self, method: str, request: Any) -> Any:
        """The answer to a call, or None if it did not arrive or was refused."""
        try:
            return getattr(self._client, method)(request)
        except (httpx.HTTPError, ValueError):
            return None

    def _on_failure(self, error: Exception, failures: int, seconds: float) -> None:
        settings, reason = self.settings, str(error) or type(error).__name__
        if isinstance(error, httpx.HTTPStatusError):
            status = error.response.status_code
            reason = f"{status} {_detail(error.response)}"
            if status == httpx.codes.GONE:
                raise UnreachableError(
                    f"The fleet at {settings.address} has revoked this device's key. Ask its "
                    "operator for a new invite, and pass that to --join."
                ) from error
            if status not in _TRANSIENT and (status != 500 or failures >= _TRIES_AFTER_500):
                raise CallError(f"The SuperLink answered {reason}.", error.response) from error
        elif not self.proven and (advice := _about_tls(error)):
            raise UnreachableError(f"Cannot use the SuperLink at {settings.address}: {advice}")
        text = f"Cannot reach the SuperLink at {settings.address} ({reason.rstrip('.')})."
        if (settings.max_retries is not None and failures > settings.max_retries) or (
            settings.max_wait_time is not None and seconds >= settings.max_wait_time
        ):
            raise UnreachableError(f"{text} Gave up after {seconds:.0f} s.") from error
        if not self._is_down:
            flags = "--superlink and --insecure" if settings.insecure else "--superlink"
            hint = "" if self.proven else f" If it is running, check {flags}."
            _log.warning("%s Trying until it answers.%s", text, hint)
        self._is_down = True


def _detail(response: httpx.Response) -> str:
    try:
        detail = str(response.json()["detail"])
    except (KeyError, TypeError, ValueError):
        detail = response.reason_phrase
    return repr(detail[:200].rstrip("."))


def _about_tls(error: BaseException | None) -> str | None:
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({error.verify_message.rstrip('.')}). Check "
            "--root-certificates, the name in --superlink, and this machine's clock."
        )
    if error is not None and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS. Check the port, or pass --insecure."
    return None


def _url(settings: Settings) -> str:
    mistake = ConfigError(
        f"--superlink is {settings.address!r:.80}, but must be HOST:PORT, with no https://."
    )
    host, port, is_v6 = flower.address.parse_address(settings.address.strip()) or ("", 0, False)
    if not host or not port or any(mark in host for mark in "/@?# "):
        raise mistake
    url = f"{'http' if settings.insecure else 'https'}://{f'[{host}]' if is_v6 else host}:{port}"
    try:
        return str(httpx.URL(url))
    except httpx.InvalidURL as error:
        raise mistake from error


def _trusted(path: Path | None) -> ssl.SSLContext | bool:
    if path is None:
        return True
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(path.expanduser())
    except OSError as error:
        why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(f"Cannot use {path} as --root-certificates: {why}.") from error
    return context


def _private_key(path: Path | None) -> ec.EllipticCurvePrivateKey:
    """A node with no key of its own signs with a new one, as a SuperNode does."""
    if path is None:
        return ec.generate_private_key(ec.SECP384R1())
    try:
        with path.expanduser().open("rb") as file:
            key = load_ssh_private_key(file.read(_LARGEST_KEY), None)
    except OSError as error:
        raise ConfigError(f"Cannot read the private key {path}: {error.strerror}.") from error
    except (TypeError, UnsupportedAlgorithm, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ConfigError(
            f"{path} is not a private ECDSA key in OpenSSH's format with no passphrase. Make one "
            "with: ssh-keygen -t ecdsa -b 384 -N ''"
        )
    return key
