"""The command itself, and its list of verbs."""

import gc
import importlib
import io
import sys

import click

import adapterctl

_SECTIONS = {
    "Training": ("plan", "train", "run"),
    "Adapters and models": ("inspect", "merge", "unmerge", "verify"),
    "Serving": ("export", "deploy"),
    "Evidence": ("gate", "eval"),
    "Algebra": ("combine", "resize", "extract", "diff"),
    "The registry": (
        *("add", "list", "show", "log", "get", "tag"),
        *("promote", "rollback", "unalias", "protect", "rm", "push", "pull", "report"),
    ),
    "Its upkeep": ("init", "gc", "fsck", "db"),
}


class _Verbs(click.Group):
    """Imports only the verb that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in self.list_commands(ctx) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{n:8}", _load(n).get_short_help_str(80)) for n in names])


def _load(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"{__package__}.{name}").command
    return command


@click.group(
    cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(adapterctl.__version__, prog_name="adapterctl")
def verbs() -> None:
    """Take LoRA adapters from the trainer to production, and prove each step.

    \b
    Exit codes:
      0  done
      1  could not run: bad or missing input, the disk, the network
      2  wrong usage
      3  ran, and refused: a failed verification, a wrong base, a gate
      4  too little evidence: an inconclusive gate, a promotion with no verdict
    """


def main() -> None:
    # Imports make objects by the hundred thousand, and no garbage. Looking through them again and
    # again, and once more at exit, would take a fifth of a short command's time.
    gc.set_threshold(1_000_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe can't take most of Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        verbs(prog_name="adapterctl")
    finally:
        gc.freeze()
