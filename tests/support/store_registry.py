"""Store a populated registry of this checkout's schema revision. Run it once, for a new revision.

    python -m tests.support.store_registry /srv/example

The folder that it is given is made, used and removed. Its path goes into the stored rows.
"""

import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import adapterctl
from adapterctl import migrations
from adapterctl.registry import results, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import Result
from tests.support.files import ROOT, Matrices
from tests.support.verdicts import scored


def populate(registry, work):
    base = Matrices(work / "base", shapes=((8, 64),))
    (base.folder / "chat_template.jinja").write_text("{{ messages }}")
    for seed in (1, 2, 3):
        base.adapter(folder := work / f"run-{seed}", 0.05, 2, seed)
        (folder / "README.md").write_text("A card.\n")
        options = {"trained_on": "nf4", "parents": ["support:1"]} if seed == 2 else {}
        registry.add(folder, "support", tags={"run": str(seed)}, note="Café.", **options)
    for number in (1, 2):
        registry.promote(f"support:{number}", "live")
    registry.rm("support:3")
    adapterctl.merge("support:1", work / "merged")
    task = {"name": "tickets", "kind": "recorded", "metric": "f1", "max_drop": 0.1}
    (work / "suite.yaml").write_text(json.dumps({"tasks": [task]}))
    rule = registry.protect("support@canary", suite=work / "suite.yaml")[0]
    with Database().writing() as session:
        row = versions.resolve(session, parse("support:1"))
        results.put_imported(session, row, Result("arc", {"acc": 0.5}, 400))
        subject, scores = results.subject_of(row), scored([0.5, 1.0])
        results.put(
            session, "key", subject, Result("tickets", scores.metrics, 2), scores.to_bytes()
        )
        verdicts.record(session, subject, rule.suite, rule.suite_digest, "pass", {})
        against = {"against": "support:2"}
        verdicts.record(session, subject, rule.suite, rule.suite_digest, "refuse", against)


if __name__ == "__main__":
    work, home = Path(sys.argv[1]), ROOT / "tests" / "stored" / "registry" / migrations.HEAD
    os.environ["ADAPTERCTL_AUTHOR"] = "ci"
    home.mkdir(parents=True)
    work.mkdir(parents=True)
    with adapterctl.Registry(home / "registry.db") as registry:
        populate(registry, work)
        shown = {v.reference: registry.show(v.reference) for v in registry.list(all_versions=True)}
        said = json.dumps(
            {"show": shown, "log": registry.log()}, default=dataclasses.asdict, indent=1
        )
    home.with_suffix(".json").write_text(said + "\n")
    shutil.rmtree(work)
