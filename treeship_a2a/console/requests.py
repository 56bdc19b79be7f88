"""What the API accepts. These models also describe it in `/openapi.json`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Terms(BaseModel):
    # A misspelt term must not be dropped from an order without a word.
    model_config = ConfigDict(extra="forbid")


class LiftOrder(Terms):
    actor: str = Field(description="A URI, a prefix like agent://acme/*, or *.")
    reason: str | None = None


class HaltOrder(LiftOrder):
    duration: str | None = Field(None, description="Expire after, say, 30m or 2h.")
    expires_at: str | None = Field(None, description="RFC 3339, with a time zone.")
    exempt_agents: list[str] = []
    scope: Literal["global", "loops-and-batch", "loops-only"] = "global"
    issue_ref: str | None = None
    incident_url: str | None = None


class ReceiptQuery(Terms):
    before_seq: int | None = Field(None, ge=0, lt=2**62, description="The last page's `next`.")
    limit: int = Field(50, ge=1, le=500)
    actor: str | None = Field(None, max_length=1024, description="A URI or a prefix.")
