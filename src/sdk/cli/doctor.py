"""The `doctor` command: prints each check as it runs, or all of them as JSON."""

import argparse
import asyncio
import contextlib
import json
import sys
import textwrap
from collections import Counter

from ...config import EngineConfig
from ...kernels.findings import Finding
from ..doctor.checks import Doctor
from ..doctor.redaction import redact
from .arguments import given
from .terminal import escape_controls


def doctor(arguments: argparse.Namespace) -> None:
    report, findings = sys.stdout, list[Finding]()

    def show(text: str) -> None:
        if not arguments.json:
            encoding = report.encoding or "utf-8"
            print(escape_controls(text).encode(encoding, "backslashreplace").decode(encoding), file=report, flush=True)

    def finished(finding: Finding) -> None:
        findings.append(finding := finding._replace(detail=redact(finding.detail)))
        status = "FAILED" if finding.status == "failed" else finding.status
        show(f"  {status:9}{textwrap.indent(finding.detail, ' ' * 11).lstrip()}")

    checks = Doctor(arguments.model, EngineConfig(**given(arguments, EngineConfig)))
    with contextlib.redirect_stdout(sys.stderr):  # a library or a checkpoint's own code may print
        asyncio.run(checks.run(show, finished))
    counts = Counter(finding.status for finding in findings)
    show(f"\n{counts['passed']} passed, {counts['skipped']} skipped, {counts['failed']} failed")
    if arguments.json:
        print(json.dumps({"checks": [finding._asdict() for finding in findings]}, indent=2))
    if counts["failed"]:
        sys.exit(1)
