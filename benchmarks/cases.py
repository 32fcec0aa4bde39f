"""Every command, beside its Python call, under the dimension that its work grows with."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import adapterctl


@dataclass(frozen=True)
class Case:
    label: str  # The command's own words. What follows a comma is only a remark.
    arguments: tuple
    function: str = ""  # In the package, or after a dot in `Registry`.
    positional: tuple = ()
    keywords: dict = field(default_factory=dict)
    home: Path | None = None

    @property
    def words(self):
        return [*self.label.partition(",")[0].split(), *self.arguments]

    def py(self, function, *positional, **keywords):
        return replace(self, function=function, positional=positional, keywords=keywords)

    def call(self):
        with adapterctl.Registry() as registry:
            owner = registry if self.function.startswith(".") else adapterctl
            getattr(owner, self.function.lstrip("."))(*self.positional, **self.keywords)


def cli(label, *arguments, home=None):
    return Case(label, arguments, home=home)


def layers(s):
    adapter, base, merged, out = s.adapter, s.base, s.merged, s.out
    yield cli("inspect", adapter, "--base", base).py("inspect", adapter, base=base)
    yield cli("merge", adapter, "-o", out).py("merge", adapter, out)
    for flag in ("dequantize", "requantize"):
        merging = cli(f"merge --{flag}", adapter, "--trained-on=nf4", "-o", out)
        yield merging.py("merge", adapter, out, trained_on="nf4", **{flag: True})
    yield cli("unmerge", merged, "-o", out).py("unmerge", merged, out)
    yield cli("verify --quick", merged).py("verify", merged, quick=True)
    yield cli("verify", merged).py("verify", merged)
    for target in ("peft", "gguf", "vllm"):
        yield cli(f"export {target}", adapter, "-o", out).py(f"export_{target}", adapter, out)
    yield cli("export onnx", adapter, "-o", out).py("export_onnx", adapter, out)
    extracting = cli("extract", s.tuned, "--base", base, "--rank=16", "-o", out)
    yield extracting.py("extract", s.tuned, out, base=base, rank=16)
    yield cli("plan train", base).py("plan_train", base)
    planning = cli("plan serve", base, "--adapters=9", "--gpu-memory=24GB")
    yield planning.py("plan_serve", base, adapters=9, gpu_memory="24GB")


def rank(s):
    adapter, pair, out, home = s.adapter, s.many[:2], s.out, s.holding
    yield cli("inspect", adapter).py("inspect", adapter)
    yield cli("merge", adapter, "-o", out).py("merge", adapter, out)
    yield cli("export vllm", adapter, "-o", out).py("export_vllm", adapter, out)
    yield cli("combine", *pair, "--rank=8", "-o", out).py("combine", pair, out, rank=8)
    yield cli("resize", adapter, "--rank=8", "-o", out).py("resize", adapter, out, rank=8)
    yield cli("diff", *pair).py("diff", *pair)
    yield cli("add", pair[0], "new", home=home).py(".add", pair[0], "new")
    yield cli("get", "support", "-o", out, home=home).py(".get", "support", out)
    yield cli("push", "support", "org/new", home=home).py(".push", "support", "org/new")
    source = f"org/{adapter.name}"
    yield cli("pull", source, "new", "--base", s.base).py(".pull", source, "new", base=s.base)


def adapters(s):
    many, out = s.many, s.out
    yield cli("merge", *many, "-o", out).py("merge", many, out)
    yield cli("combine", *many, "--rank=16", "-o", out).py("combine", many, out, rank=16)
    yield cli("export vllm", *many, "-o", out).py("export_vllm", many, out)
    swapping = cli("export onnx --swappable", *many, "-o", out)
    yield swapping.py("export_onnx", many, out, swappable=True)
    yield cli("run", *many, "--prompt=Hello").py("run", many, "Hello")
    few = replace(s, rows=20).suite
    yield cli("gate, of 20 rows", *many, "--suite", few).py("gate_many", many, suite=few)


def rows(s):
    adapter, data, suite, base = s.adapter, s.data, s.suite, s.base
    yield cli("train", base, "--data", data, "-o", s.out).py("train", base, data, s.out)
    yield cli("gate", adapter, "--suite", suite).py("gate", adapter, suite=suite)
    yield cli("eval run", "--base", base, "--suite", suite).py("eval_run", base=base, suite=suite)
    recording = cli("eval record", adapter, "--task=own", "--items", data, "--metric=f1")
    yield recording.py("eval_record", adapter, "own", items=data, metrics=["f1"])
    importing = cli("eval import, of ten times as many", s.results, "--base", base)
    yield importing.py("eval_import", None, s.results, base=base)


def versions(s):
    def plain(label, *arguments):
        return cli(label, *arguments, home=s.crowded).py(f".{label}", *arguments)

    version, alias, home = "adapter-5:7", "adapter-5@staging", s.crowded
    yield from (plain("list"), plain("show", version), plain("log", "adapter-5"))
    yield cli("list --all", home=home).py(".list", all_versions=True)
    yield cli("tag", version, "a=b", home=home).py(".tag", version, {"a": "b"})
    yield from (plain("promote", version, "prod"), plain("rollback", alias))
    yield from (plain("unalias", alias), plain("rm", version))
    yield cli("protect", "live", "--suite", s.suite, home=home).py(
        ".protect", "live", suite=s.suite
    )
    yield from (plain("gc"), plain("fsck"), plain("init"))
    yield cli("db upgrade", home=home).py(".upgrade")
    yield cli("report, of a tenth as many", "-o", s.out, home=s.judged).py("report", s.out)


def served(bundle, url):
    yield cli("deploy", bundle, "--server", url).py("deploy", bundle, url)
    yield cli("verify --server", url, bundle).py("verify_server", bundle, url)
