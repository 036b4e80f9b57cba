"""in-toto statements in DSSE envelopes."""

import hashlib
import json
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import Signer  # type: ignore[attr-defined]

from kernelgate.evidence import keys

PAYLOAD_TYPE = "application/vnd.in-toto+json"

P = TypeVar("P", bound=BaseModel)


class Unreadable(Exception):
    """An envelope that cannot be believed. The message completes the sentence "The file ..."."""


class Subject(BaseModel):
    name: str
    digest: dict[Literal["sha256"], str] = Field(min_length=1)


class Statement(BaseModel, Generic[P]):
    model_config = ConfigDict(populate_by_name=True, ser_json_inf_nan="strings")

    type: Literal["https://in-toto.io/Statement/v1"] = Field("https://in-toto.io/Statement/v1", alias="_type")
    subject: list[Subject]
    predicate_type: str = Field(alias="predicateType")
    predicate: P

    @property
    def digests(self) -> dict[str, str]:
        return {subject.name: subject.digest["sha256"] for subject in self.subject}


@dataclass(frozen=True)
class Opened:
    payload: bytes
    digest: str  # of the payload, so that laying the envelope's JSON out anew changes nothing
    signers: frozenset[str]  # ids of the keys whose signatures hold


def statement(digests: dict[str, str], predicate_type: str, predicate: P) -> bytes:
    subjects = [Subject(name=name, digest={"sha256": digest}) for name, digest in sorted(digests.items())]
    whole = Statement[P](subject=subjects, predicate_type=predicate_type, predicate=predicate)
    return whole.model_dump_json(by_alias=True, serialize_as_any=True).encode()


def seal(payload: bytes, signer: Signer | None) -> bytes:
    envelope = Envelope(payload, PAYLOAD_TYPE, {})
    if signer:
        envelope.sign(signer)
    return json.dumps(envelope.to_dict()).encode()


def unseal(data: bytes) -> Opened:
    """Check every signature against the key that it names. Whether to trust that key is for the verdict."""
    try:
        envelope = Envelope.from_dict(json.loads(data))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Unreadable("is truncated, or is not a DSSE envelope") from None
    if envelope.payload_type != PAYLOAD_TYPE:
        raise Unreadable("does not hold an in-toto statement")
    try:
        for key_id in envelope.signatures:
            envelope.verify([keys.public_key(key_id)], threshold=1)
    except (VerificationError, ValueError):
        raise Unreadable("was edited after it was signed") from None
    return Opened(
        envelope.payload, hashlib.sha256(envelope.payload).hexdigest(), frozenset(envelope.signatures)
    )


def parse(payload: bytes, model: type[Statement[P]], predicate_type: str) -> Statement[P]:
    try:
        parsed = model.model_validate_json(payload)
    except ValueError:
        parsed = None
    if parsed is None or parsed.predicate_type != predicate_type:
        raise Unreadable(f"is not a {predicate_type} statement, and may be from a newer kernelgate")
    return parsed
