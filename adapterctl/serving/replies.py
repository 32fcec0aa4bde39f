"""The parts of vLLM's replies that we read."""

from pydantic import BaseModel, Field, FiniteFloat


class Card(BaseModel, strict=True):
    id: str
    root: str | None = None
    parent: str | None = None


class Cards(BaseModel):
    data: list[Card] = Field(fail_fast=True)


class Scores(BaseModel, strict=True):
    token_logprobs: list[FiniteFloat | None] = Field(fail_fast=True)


class Choice(BaseModel):
    logprobs: Scores


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1, fail_fast=True)
