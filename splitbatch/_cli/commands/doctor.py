"""The command that checks a machine."""

import msgspec
import typer

from protocol.config import Config
from splitbatch._cli.options import Json, configured
from splitbatch._cli.terminal import show, show_json


@configured()
def doctor(config: Config, as_json: Json = False) -> None:
    """Check this machine, and print a remedy for each fault. Exits 1 if there is one.

    \b
    splitbatch doctor
    splitbatch doctor --model Qwen/Qwen3-8B --tp 2
    """
    from splitbatch._doctor.examination import examine

    findings = []
    for finding in examine(config):
        findings.append(finding)
        if not as_json:
            show(f"{finding.status:<8} {finding.check:<14} {finding.detail}")
            if finding.remedy:
                show(f"{'':<8} {'remedy':<14} {finding.remedy}")
    if as_json:
        show_json(msgspec.to_builtins(findings))
    raise typer.Exit(1 if any(finding.status == "fault" for finding in findings) else 0)
