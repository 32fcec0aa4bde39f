"""Run an exported folder in ONNX Runtime, as its users will: padded, alone, and from the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from adapterctl.exporters.onnx.swapping import file_name
from adapterctl.exporters.onnx.templates import DECODER, ENCODER, MODEL, WITH_PAST
from adapterctl.exporters.onnx.weights.recipes import Array

Arrays = dict[str, Array]
Rows = Sequence[Array]

PAST_THE_WINDOW = "a row past the window of attention"
CONTINUED = 4  # Its tokens.

_SILENT = 4  # Its errors are raised too.
_WHOLE = [slice(None)]
_STEPS = [slice(-2), slice(-2, -1), slice(-1, None)]
_CACHE = "past"  # past_key_values.N.key, and a hybrid's past.N.conv and past.N.recurrent.


@dataclass(frozen=True, slots=True)
class Probe:
    """Each of the first graph's inputs, a row at a time; and the tokens of a pair's decoder."""

    inputs: dict[str, Rows]
    targets: Rows
    padding: int
    cache: Arrays  # Longer than the model's window, if it has one. The first row follows it.

    @property
    def cached(self) -> int:
        return int(next(iter(self.cache.values())).shape[2])

    def batch(self, chosen: Sequence[int], part: slice = slice(None), left: bool = False) -> Arrays:
        found = {}
        for name, every in self.inputs.items():
            rows = [every[index][part] for index in chosen]
            width = max(map(len, rows))
            fill = self.padding if name == "input_ids" else 0
            found[name] = np.full((len(rows), width, *rows[0].shape[1:]), fill, rows[0].dtype)
            for target, row in zip(found[name], rows, strict=True):
                target[slice(width - len(row), None) if left else slice(len(row))] = row
        return found


def read_graphs(folder: Path) -> dict[str, onnx.ModelProto]:
    names = [name for name in (MODEL, ENCODER, DECODER, WITH_PAST) if (folder / name).exists()]
    return {name: onnx.load(folder / name, load_external_data=False) for name in names}


class Runner:
    """``exact`` makes quantised layers compute in floats, where they would round their inputs."""

    def __init__(self, folder: Path, pads_left: bool, threads: int, exact: bool) -> None:
        self._folder, self._pads_left = folder, pads_left
        self._options: dict[str, Any] = {}
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = _SILENT, threads
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        location = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(location, str(folder))
        self._sessions = {}
        for name, model in read_graphs(folder).items():
            for attribute in (a for node in model.graph.node for a in node.attribute):
                if exact and attribute.name == "accuracy_level":
                    attribute.i = 1
            if exact and any(node.op_type == "QMoE" for node in model.graph.node):
                # Once packed, 8-bit experts round their inputs at every level.
                settings.add_session_config_entry("session.disable_prepacking", "1")
            self._sessions[name] = onnxruntime.InferenceSession(
                model.SerializeToString(), settings, ["CPUExecutionProvider"]
            )

    def activate(self, adapter: str | None) -> None:
        self._options, self._adapters = {}, []  # The options do not keep an adapter alive.
        for graph in self._sessions if adapter else ():
            self._adapters.append(loaded := onnxruntime.LoraAdapter())
            loaded.Load(str(self._folder / file_name(str(adapter), graph)))
            self._options[graph] = onnxruntime.RunOptions()
            self._options[graph].add_active_adapter(loaded)

    def cases(self, probe: Probe) -> Iterator[tuple[str, list[int], list[Arrays]]]:
        """Each way to run the probe: what it is, the rows that it takes, and their outputs."""
        every = list(range(len(next(iter(probe.inputs.values())))))
        ways = {"a padded batch": (every, _WHOLE), "one row": (every[1:2], _WHOLE)}
        if self._cached_by(DECODER if DECODER in self._sessions else MODEL):
            ways["a batch decoded from the cache"] = (every, _STEPS)
            ways["a row continued from the cache"] = (every[2:], [slice(1), slice(1, None)])
        for way, (chosen, parts) in ways.items():
            yield way, chosen, self._respond(probe, chosen, parts)
        if probe.cache:
            parts = [slice(CONTINUED - 1), slice(CONTINUED - 1, CONTINUED)]
            pieces = self._decode(probe, [0], parts, probe.cache)
            yield PAST_THE_WINDOW, [len(every)], _joined(pieces)
        if WITH_PAST in self._sessions:
            pieces = self._translate(probe, every, _STEPS, WITH_PAST)
            yield "a batch decoded from the encoder's cache", every, _joined(pieces)

    def _respond(self, probe: Probe, chosen: list[int], parts: list[slice]) -> list[Arrays]:
        if DECODER in self._sessions:
            pieces = self._translate(probe, chosen, parts, DECODER)
        elif self._cached_by(MODEL):
            pieces = self._decode(probe, chosen, parts, self._empty_cache(MODEL, len(chosen)))
        else:
            outputs = self._run(MODEL, probe.batch(chosen))
            return [{name: v[row] for name, v in outputs.items()} for row in range(len(chosen))]
        return _joined(pieces)

    def _decode(
        self, probe: Probe, chosen: list[int], parts: list[slice], past: Arrays
    ) -> Iterator[Rows]:
        seen = probe.cached if past is probe.cache else 0
        mask = np.ones((len(chosen), seen), np.int64)
        for part in parts:
            new = probe.batch(chosen, part, self._pads_left)
            real = new["attention_mask"]
            mask = np.hstack([mask, real])
            positions = (mask.cumsum(1) - 1).clip(0)[:, -real.shape[1] :]
            outputs = self._run(
                MODEL, new | past | {"attention_mask": mask, "position_ids": positions}
            )
            past = _as_past(outputs)
            yield [row[kept == 1] for row, kept in zip(outputs["logits"], real, strict=True)]

    def _translate(
        self, probe: Probe, chosen: list[int], parts: list[slice], graph: str
    ) -> Iterator[Rows]:
        inputs, past = probe.batch(chosen), self._empty_cache(graph, len(chosen))
        encoded = self._run(ENCODER, inputs)
        past |= _as_past(encoded) if graph == WITH_PAST else {}
        context = {"encoder_hidden_states": encoded["last_hidden_state"]}
        context |= {f"encoder_{name}": values for name, values in inputs.items()}
        for part in parts:
            tokens = np.stack([probe.targets[index][part] for index in chosen])
            past |= _as_past(outputs := self._run(graph, context | past | {"input_ids": tokens}))
            yield list(outputs["logits"])

    def _cached_by(self, graph: str) -> list[Any]:
        return [port for port in self._sessions[graph].get_inputs() if port.name.startswith(_CACHE)]

    def _empty_cache(self, graph: str, batch: int) -> Arrays:
        return {
            p.name: np.zeros((batch, *(n if isinstance(n, int) else 0 for n in p.shape[1:])))
            for p in self._cached_by(graph)
        }

    def _run(self, graph: str, offered: Arrays) -> Arrays:
        session = self._sessions[graph]
        feed = {port.name: _as_type(offered[port.name], port.type) for port in session.get_inputs()}
        outputs = session.run(None, feed, self._options.get(graph))
        return dict(zip((port.name for port in session.get_outputs()), outputs, strict=True))


def _joined(pieces: Iterator[Rows]) -> list[Arrays]:
    return [{"logits": np.concatenate(row)} for row in zip(*pieces, strict=True)]


def _as_type(values: Array, kind: str) -> Array:
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
    return np.ascontiguousarray(values, types.get(kind, np.int64))


def _as_past(outputs: Arrays) -> Arrays:
    pasts = (_CACHE, f"{_CACHE}_key_values")
    return {name.replace("present", past): v for name, v in outputs.items() for past in pasts}
