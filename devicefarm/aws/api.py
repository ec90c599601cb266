"""Device Farm's API, with its errors in words."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from execubench.common.locations import is_loopback
from execubench.devicefarm.aws.site import ENDPOINT, REGION, Site, masked
from execubench.errors import ExecubenchError, TransientError
from execubench.store.s3 import NO_CREDENTIALS

Json = dict[str, Any]

ATTEMPTS = 6
BUSY = ("ThrottlingException", "Throttling", "LimitExceededException", "SlowDown")


class RefusedError(ExecubenchError):
    """The request had no effect."""


class NotFoundError(RefusedError):
    pass


class BusyError(TransientError):
    """The request had no effect, and can be made again later."""


class Farm:
    """Any other ``TransientError`` leaves it open whether a request took effect."""

    def __init__(self, site: Site) -> None:
        self.site = site

    def call(self, operation: str, **request: Any) -> Json:
        with errors_in_words(operation):
            return dict(getattr(self._patient, operation)(**request))

    def listed(self, operation: str, key: str, **request: Any) -> list[Json]:
        with errors_in_words(operation):
            return [
                each
                for page in self._patient.get_paginator(operation).paginate(**request)
                for each in page.get(key, [])
            ]

    def schedule(self, request: Json) -> Json:
        """Send ScheduleRun once. ScheduleRun has no client token, so a second try could be a second paid run."""
        with errors_in_words("schedule_run"):
            return dict(self._once.schedule_run(**request)["run"])

    def run_named(self, project_arn: str, name: str) -> Json | None:
        return next((run for run in self.listed("list_runs", "runs", arn=project_arn) if run.get("name") == name), None)

    @cached_property
    def _patient(self) -> Any:
        return self._client(ATTEMPTS)

    @cached_property
    def _once(self) -> Any:
        return self._client(1)

    def _client(self, attempts: int) -> Any:
        # `max_attempts: 1` would still send twice.
        retries = {"total_max_attempts": attempts, "mode": "standard"}
        settings: Json = {"connect_timeout": 10, "read_timeout": 60, "retries": retries}
        keys = {}
        if self.site.rehearsal:
            keys = {"aws_access_key_id": "rehearsal", "aws_secret_access_key": "rehearsal"}
            settings["proxies"] = {}
        client = boto3.Session(**keys).client(
            "devicefarm", REGION, endpoint_url=self.site.endpoint, config=Config(**settings)
        )
        if is_loopback(client.meta.endpoint_url) != self.site.rehearsal:
            raise RefusedError(f"AWS's configuration sends Device Farm to loopback. Set {ENDPOINT} to rehearse.")
        return client


@contextmanager
def errors_in_words(operation: str) -> Iterator[None]:
    name = operation.title().replace("_", "")
    try:
        yield
    except exceptions.ClientError as error:
        raise _answered(name, error.response) from None
    except NO_CREDENTIALS as error:
        raise RefusedError(f"There are no AWS credentials ({masked(error)}). Run `aws login`.") from None
    except (exceptions.ParamValidationError, exceptions.MissingDependencyException) as error:
        raise RefusedError(f"{name} was not sent: {masked(error)}") from None
    except exceptions.BotoCoreError as error:
        raise TransientError(f"AWS gave no answer to {name} ({type(error).__name__}).") from None


def _answered(name: str, response: Json) -> ExecubenchError:
    code = response.get("Error", {}).get("Code")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    said = f"AWS answered {name} with {masked(code)}: {masked(response.get('Error', {}).get('Message')).rstrip('.')}."
    if status >= 500 or status == 408 or code == "IdempotencyException":
        return TransientError(said)
    if code in BUSY or status == 429:
        return BusyError(said)
    if code in ("NotFoundException", "404", "NoSuchKey"):
        return NotFoundError(said)
    return RefusedError(f"{said} Check the credentials, and the IAM policy in docs/tasks/campaign.md.")


def has_credentials() -> bool:
    """Say whether AWS credentials are set. No server is asked, so an instance's or a container's role is not seen."""
    try:
        resolver = boto3.Session()._session.get_component("credential_provider")
        for provider in ("iam-role", "container-role"):
            resolver.remove(provider)
        return resolver.load_credentials() is not None
    except exceptions.BotoCoreError:
        return False
