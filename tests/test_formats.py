"""Readers written from docs/formats.md alone, with none of our own code."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
import torch
from blake3 import blake3
from safetensors.torch import load_file

from adapterctl.migrations import HEAD
from tests.support.files import ROOT, read_json, tensors_of

STORED = ROOT / "tests" / "stored"
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
WORD = 0xFFFFFFFF


def digest(value):
    data = value if isinstance(value, bytes) else json.dumps(value, separators=(",", ":")).encode()
    return blake3(data).hexdigest()


def listed(header):
    found = json.loads(header[8:])
    found.pop("__metadata__", None)
    return dict(sorted(found.items(), key=lambda entry: entry[1]["data_offsets"]))


def raw(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def fingerprint(tensors):
    return digest([[n, t["dtype"], t["shape"], digest(data)] for n, (t, data) in sorted(tensors)])


def corrected(tensor, stream):
    numbers = [
        sum((byte & 127) << 7 * place for place, byte in enumerate(number))
        for number in re.findall(rb"[\x80-\xff]*[\0-\x7f]", stream)
    ]
    bits, at = tensor.flatten().view(kind := INTEGERS[tensor.element_size()]).long(), -1
    for skipped, z in zip(numbers[::2], numbers[1::2], strict=True):
        at += skipped + 1
        bits[at] += -(z + 1) // 2 if z % 2 else z // 2
    return raw(bits.to(kind))


def dithered(total, seed, dtype):
    x = (seed + torch.arange(total.numel()).view(total.shape)) * 0x9E3779B1 & WORD
    dither, spare = ~((x ^ x >> 15) * 0x85EBCA6B) & WORD, 16 if dtype == torch.bfloat16 else 13
    lift = 2.0**-14 * (total.abs() < 2.0**-14) * (dtype == torch.float16)
    bits = ((total.abs() + lift).view(torch.int32) + (dither >> 32 - spare)) >> spare << spare
    return (bits.int().view(torch.float32) - lift).copysign(total).to(dtype)


class Undo:
    def __init__(self, folder):
        self.records, self.merged = folder / ".adapterctl", tensors_of(folder)
        self.manifest = read_json(self.records / "undo.json")

    def span(self, span):
        return (self.records / "undo.data").read_bytes()[span[0] : sum(span)]

    def floats(self, span, *shape):
        return torch.frombuffer(bytearray(self.span(span)), dtype=torch.float32).view(shape)

    def factors(self, term):
        found = term["factors"]
        if rank := found.get("rank"):
            return self.floats(found["up"], -1, rank), self.floats(found["down"], rank, -1)
        saved = load_file(self.records / "adapters" / f"{found['adapter'][:16]}.tensors")
        up, down = (saved[found[key]].flatten(1).float() for key in ("up", "down"))
        return (down.T, up.T) if found["transposed"] else (up, down)

    def predicted(self, merged, dtype, derived):
        weights = merged.float().view(-1, derived["columns"])
        product, excess = torch.zeros_like(weights), {"row": 0, "column": 0}
        for term in derived["terms"]:
            up, down = self.factors(term)
            up = up * (term["scale"] * term["weight"])
            if term["gain"]:
                is_row = term["per"] == "row"
                gain = self.floats(term["gain"], *((-1, 1) if is_row else (1, -1)))
                up, down = (up * gain, down) if is_row else (up, down * gain)
                excess[term["per"]] += (gain - 1) * term["weight"]
            block = product[term["row"] :, term["column"] :][: term["rows"], : term["columns"]]
            for column, row in zip(up.T.double(), down.double(), strict=True):
                block[:] = block + column.outer(row)
        e = excess["row"] + excess["column"]
        total = weights + (-product - e * weights) / (1 + e)
        is_dithered = derived["seed"] is not None and dtype == merged.dtype
        rounded = dithered(total, derived["seed"], dtype) if is_dithered else total.to(dtype)
        is_kept = total.isfinite() & (total.abs() > weights.abs() * torch.finfo(merged.dtype).eps)
        return rounded.where(is_kept, 0)

    def tensor(self, name, dtype):
        if span := self.manifest["stored"].get(name):
            return self.span(span)
        merged = self.merged[self.manifest["renamed"].get(name, name)]
        if derived := self.manifest["derived"].get(name):
            predicted = self.predicted(merged, FLOATS[dtype], derived)
            return corrected(predicted, self.span(derived["corrections"]))
        patch = self.manifest.get("patched", {}).get(name, (0, 0))
        return corrected(merged.flatten().view(torch.uint8), self.span(patch))


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-1/*/")), ids=lambda path: path.name)
def test_the_page_is_enough_to_check_a_receipt_and_undo_a_merge(folder):
    receipt, undo, held = read_json(folder / ".adapterctl/receipt.json"), Undo(folder), []
    assert {n: digest((folder / n).read_bytes()) for n in receipt["files"]} == receipt["files"]
    for name, stated in receipt["shards"].items():
        data = (folder / name).read_bytes()
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        own = [(n, (entry, raw(undo.merged[n]))) for n, entry in listed(header).items()]
        assert digest([digest(header), *(digest(data) for _, (_, data) in own)]) == stated
        held += own
    assert fingerprint(held) == receipt["fingerprint"]
    base = [
        (name, (entry, undo.tensor(name, entry["dtype"])))
        for span in undo.manifest["headers"].values()
        for name, entry in listed(undo.span(span)).items()
    ]
    assert fingerprint(base) == receipt["restores"] != receipt["fingerprint"]


def test_the_page_has_every_column_of_the_database():
    page = (ROOT / "docs" / "formats.md").read_text("utf-8").partition(f"schema {HEAD}\n")[2]
    described = {
        table: {*re.findall(r"\w+", columns), *(("author", "time") if signed else ())}
        for table, signed, columns in re.findall(r"^\| `(\w+)`( †)? \| (\*\*.*?) \|", page, re.M)
    }
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    stored = (STORED / "registry" / HEAD / "registry.db").as_uri()
    with closing(sqlite3.connect(f"{stored}?mode=ro", uri=True)) as database:
        found = set(database.execute(query)) - {("adapterctl_revision", "version_num")}
    assert {(table, name) for table, names in described.items() for name in names} == found
