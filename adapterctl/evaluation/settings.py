"""What a suite file may say. docs/suites.md describes each field."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import yaml
from pydantic import AfterValidator, Field, model_validator

from adapterctl.data.answers import Form
from adapterctl.data.templates import Template
from adapterctl.errors import InputError
from adapterctl.evaluation import patterns, plain_yaml

_FAULTS_SHOWN = 20
_SHARES = (
    *("acc", "acc_norm", "prob", "exact_match"),
    *("accuracy", "f1", "precision", "recall", "auc", "iou"),
)
_HIGHER_IS_BETTER = {
    **dict.fromkeys((*_SHARES, "logprob", "mcc", "map"), True),
    **dict.fromkeys(("bleu", "chrf", "rouge1", "rouge2", "rougel"), True),
    **dict.fromkeys(("bits_per_byte", "perplexity", "word_perplexity", "byte_perplexity"), False),
    **dict.fromkeys(("loss", "wer", "cer", "ter", "mae", "mse", "rmse", "brier_score"), False),
}


def _template(source: str) -> str:
    Template.parse(source)
    return source


Name = Annotated[str, Field(min_length=1, max_length=1000)]
Metric = Annotated[Name, AfterValidator(str.lower)]
Text = Annotated[str, AfterValidator(_template)]
Pattern = Annotated[str, AfterValidator(patterns.checked)]
Margin = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)


class _Task(_Strict):
    """What decides a task. None of it changes a score."""

    name: Name
    description: str = ""
    metric: str
    max_drop: Margin | None = None
    min_gain: Margin | None = None

    _MAY_BE_PERCENT: ClassVar[bool] = False

    @property
    def rises(self) -> bool:
        """Whether a higher score is a better one."""
        return _HIGHER_IS_BETTER[self.metric.partition(",")[0]]

    @property
    def is_share(self) -> bool:
        """Whether its metric lies between 0 and 1, unless it is in percent."""
        return self.metric.partition(",")[0] in _SHARES

    @property
    def margin_in_points(self) -> bool:
        """Whether a margin makes sense only if its metric is in percent."""
        return self.is_share and max(self.max_drop or 0, self.min_gain or 0) >= 1

    @model_validator(mode="after")
    def _check_margins(self) -> Self:
        if self.margin_in_points and not self._MAY_BE_PERCENT:
            raise ValueError(f"has a margin of 1 or more. In {self.metric}, 2 points are 0.02")
        return self


class _OnRows(_Task):
    data: Name
    limit: pydantic.PositiveInt | None = None
    chat: bool | None = None


class Choice(_OnRows):
    kind: Literal["choice"]
    metric: Literal["acc", "acc_norm", "prob", "logprob"] = "acc"
    prompt: Text
    choices: Name | list[Name] = "choices"
    answer: Name = "answer"
    answer_as: Form | None = None


class Passages(_OnRows):
    kind: Literal["text"]
    metric: Literal["bits_per_byte", "perplexity", "acc"] = "bits_per_byte"
    text: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        given = (self.text is not None, self.prompt is not None, self.completion is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("needs either text, or both prompt and completion")
        if self.text is not None and (self.chat or self.metric == "acc"):
            raise ValueError("needs prompt and completion for chat or acc")
        return self


class Generate(_OnRows):
    kind: Literal["generate"]
    metric: Literal["exact_match"] = "exact_match"
    prompt: Text
    answer: Name = "answer"
    extract: Pattern | None = None
    answer_extract: Pattern | None = None
    ignore: Pattern | None = None
    until: list[Name] = Field(default_factory=list)
    max_tokens: pydantic.PositiveInt = 256


class _Foreign(_Task):
    """A task whose metrics are another tool's."""

    task: Name | None = None  # Its name there, if that is not `name`.
    higher_is_better: bool | None = None

    _MAY_BE_PERCENT = True  # Only its scores can tell.

    @property
    def source(self) -> str:
        return self.task or self.name

    @property
    def rises(self) -> bool:
        return super().rises if self.higher_is_better is None else self.higher_is_better

    @model_validator(mode="after")
    def _check_direction(self) -> Self:
        try:
            _ = self.rises
        except KeyError:
            raise ValueError(f"needs higher_is_better: true or false for {self.metric}") from None
        return self


class Harness(_Foreign):
    kind: Literal["lm-eval"]
    metric: Metric = "acc"
    include: Name | None = None
    shots: pydantic.NonNegativeInt | None = None
    limit: pydantic.PositiveInt | None = None
    chat: bool | None = None


class Recorded(_Foreign):
    kind: Literal["recorded"]
    metric: Metric


Settings = Choice | Passages | Generate | Harness | Recorded


class SuiteFile(_Strict):
    description: str = ""
    chat: bool = False
    tasks: list[Annotated[Settings, Field(discriminator="kind")]] = Field(min_length=1)


def parse(text: str, path: Path) -> SuiteFile:
    found, nodes = plain_yaml.load(text, path)
    if not isinstance(found, dict):
        raise InputError(f"{path} is not a suite: it has no tasks.", hint="See docs/suites.md.")
    try:
        return SuiteFile.model_validate(found)
    except pydantic.ValidationError as error:
        faults = [_fault(fault, nodes) for fault in error.errors()[:_FAULTS_SHOWN]]
        raise InputError(f"{path} is not a valid suite.", faults) from error


def _fault(fault: Any, node: Any) -> str:
    """A validation error, by the line of the deepest node that it names."""
    subject, steps = "the suite", fault["loc"]
    for step in steps[:2] + steps[3:]:  # After a task's number comes its kind.
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node, subject = node.value[step], "the task" if subject == "tasks" else subject
        elif isinstance(node, yaml.MappingNode):
            inside = {key.value: value for key, value in node.value}
            node, subject = (inside[step], step) if step in inside else (node, subject)
    reason = {
        "extra_forbidden": " is not a setting here",
        "missing": f" needs {steps[-1] if steps else ''}",
        "string_type": " must be text. Put it in quotation marks",
        "union_tag_not_found": " needs kind",
        "value_error": f" {fault.get('ctx', {}).get('error')}",
    }.get(fault["type"], f": {fault['msg']}")
    return f"Line {node.start_mark.line + 1}: {subject}{reason}."
