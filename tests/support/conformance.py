"""What every exporter must do: be atomic, receipted, recorded and verifiable.

An exporter's test file subclasses `Conformance` as `TestSomething`, and gives it `target` and
`export`. It may override the `base` fixture.
"""

import json
import shutil

import pytest
from blake3 import blake3

import adapterctl
from adapterctl.outputs.staging import Stage
from tests.support.files import contents, read_json

RECEIPT = ".adapterctl/receipt.json"


class Conformance:
    target = ""

    def export(self, adapter, output, **options):
        """Call the exporter on one adapter. The only option is ``force``."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def base(cls, tiny):
        return tiny("llama")

    @pytest.fixture(scope="class")
    @classmethod
    def source(cls, base, tmp_path_factory):
        return base.train(tmp_path_factory.mktemp("source") / "run").folder

    @pytest.fixture(scope="class")
    @classmethod
    def exported(cls, source, tmp_path_factory):
        cls().export(source, output := tmp_path_factory.mktemp("exported") / "out")
        return output

    def test_a_failure_leaves_the_earlier_output_and_no_debris(
        self, source, exported, out, monkeypatch
    ):
        def fail(stage, receipt):
            raise OSError(28, "No space left on device")

        shutil.copytree(exported, out)
        monkeypatch.setattr(Stage, "seal", fail)
        with pytest.raises(adapterctl.InputError, match="No space left"):
            self.export(source, out, force=True)
        assert contents(out) == contents(exported)
        assert list(out.parent.iterdir()) == [out]

    def test_it_replaces_nothing_unasked_and_never_an_input(self, source, exported):
        with pytest.raises(adapterctl.InputError, match="--force"):
            self.export(source, exported)
        before = contents(source)
        with pytest.raises(adapterctl.InputError, match="lies inside the input"):
            self.export(source, source / "out", force=True)
        assert contents(source) == before

    def test_the_receipt_lists_every_file_and_no_path(self, base, source, exported):
        receipt = read_json(exported / RECEIPT)
        assert (receipt["format"], receipt["command"]) == (1, f"export {self.target}")
        assert receipt["files"] == {
            name: blake3((exported / name).read_bytes()).hexdigest()
            for name in contents(exported).keys() - {RECEIPT}
        }
        found = adapterctl.inspect(source, base=base.folder)
        assert found.exports[self.target] == []
        assert [record["digest"] for record in receipt["adapters"]] == [found.digest]
        assert receipt["base"]["fingerprint"] == found.base_fingerprint
        assert str(base.folder.parent) not in json.dumps(receipt)

    def test_it_goes_on_the_versions_record(self, source, out, tmp_path, monkeypatch):
        monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))
        (registry := adapterctl.Registry()).add(source, "support")
        self.export("support:1", out)
        [recorded] = registry.show("support:1").exports
        assert (recorded.command, recorded.destination) == (f"export {self.target}", str(out))
        assert recorded.receipt == read_json(out / RECEIPT)
        assert recorded.receipt["adapters"][0]["version"] == "support:1"

    def test_it_verifies_after_a_move_and_not_after_an_edit(self, exported, out):
        shutil.copytree(exported, out)
        found = adapterctl.verify(out)
        assert found.passed
        assert found.distance is not None
        largest = max(contents(out, records=False), key=lambda name: (out / name).stat().st_size)
        data = (out / largest).read_bytes()
        (out / largest).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(adapterctl.VerificationError, match="has changed"):
            adapterctl.verify(out)
