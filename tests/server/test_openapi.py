"""Schemathesis makes requests from the OpenAPI document, valid and not."""

import subprocess
import sys
from pathlib import Path

CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance"


def test_no_request_breaks_the_service_or_its_document(served, sandbox, client, tmp_path):
    job = sandbox.worker().process_one(client.enqueue("a fox", route="image").id)
    # Left to itself, it would seldom name a job or a route that exists.
    (tmp_path / "schemathesis.toml").write_text(f'parameters = {{ "path.id" = "{job.id}" }}')
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {served.key()}", "--checks", CHECKS),
        *("--exclude-method", "DELETE", "--phases", "coverage,fuzzing"),
        *("--seed", "1", "--max-examples", "25", "--request-timeout", "60"),
    ]
    with sandbox.working():
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(client.list()) > 1
