import asyncio
import json
import sys

import jsonschema

from handrail.host import HostLimits
from tests.host.serving import hosted

# Real names among the generated ones take requests past the first 403 or 404.
CONFIG = """
[dictionaries.agents]
values = ["triage", "faq"]
[dictionaries.runs]
values = {runs}
[dictionaries.threads]
values = {threads}
[dictionaries.waits]
values = {waits}
[parameters]
"path.agent" = {{ dictionary = "agents", probability = 0.9 }}
"body.agent" = {{ dictionary = "agents", probability = 0.9 }}
"body.default" = {{ dictionary = "agents", probability = 0.9 }}
"path.run" = {{ dictionary = "runs", probability = 0.7 }}
"path.thread" = {{ dictionary = "threads", probability = 0.7 }}
"path.wait_id" = {{ dictionary = "waits", probability = 0.7 }}
"""


async def test_schemathesis_finds_no_server_error_and_no_undescribed_answer(tmp_path, caplog, examples=8):
    async with hosted(tmp_path, str(tmp_path / "desk.db"), limits=HostLimits(burst=10**6)) as site:
        done = [await site.runtime.run("triage", text, principal="lead") for text in ("hi", "parcel", "legal")]
        held = [await site.runtime.run("triage", text, principal="ann") for text in ("refund", "wire", "human") * 3]
        names = {
            "runs": [each.run for each in done],
            "threads": [each.thread for each in done + held[:3]],
            "waits": [each.waiting[0].id for each in held],
        }
        (tmp_path / "schemathesis.toml").write_text(CONFIG.format(**{k: json.dumps(v) for k, v in names.items()}))
        token = await site.token("submit,read,approve,operate", subject="lead", agents=None)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {token}", "--seed", "1", "--max-examples", str(examples)),
            *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
            *("--phases", "examples,fuzzing", "--no-color", "--suppress-health-check", "all"),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        report = (await process.communicate())[0].decode()
        assert process.returncode == 0, report
        assert len(await site.runtime.threads()) > len(done + held) + 1, report
    assert not [record for record in caplog.records if record.exc_info and record.name != "handrail"]


async def test_a_run_in_each_state_is_as_the_document_describes(site):
    document, ann, lead = (await site.http.get("/openapi.json")).json(), await site.user(), await site.staff()
    schema = {"$ref": "#/components/schemas/RunView", "components": document["components"]}
    for text in ("hi", "refund", "close", "parcel", "crash", "human"):
        view = await ann.run(text)
        jsonschema.validate(view, schema)
        jsonschema.validate(await lead.get(f"/v1/runs/{view['run']}"), schema)
