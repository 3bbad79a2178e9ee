"""A stdio server of the handshake era that misbehaves as the file `mode` in FOLDER says."""

import json
import os
import sys
import time
from pathlib import Path

folder = Path(os.environ["FOLDER"])
with (folder / "pids").open("a") as file:
    print(os.getpid(), file=file)

for line in sys.stdin:
    request = json.loads(line)
    method, mode = request["method"], (folder / "mode").read_text()
    when, _, fault = mode.partition(" ")
    if "id" not in request:
        continue
    schema = {"type": "object", "properties": {"n": {"type": "whole"}}} if mode == "bad schema" else {"type": "object"}
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "faulty", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "2fa/send code", "inputSchema": schema}]},
        "tools/call": {"content": [{"type": "text", "text": "Sent."}]},
    }
    answer = {"result": results[method]} if method in results else {"error": {"code": -32601, "message": "No."}}
    if method == when:
        if fault == "dies":
            sys.exit(1)
        if fault == "hangs":
            time.sleep(600)
        if fault == "prints rubbish":
            print("<html>", flush=True)
            continue
        if fault == "never ends":
            answer = {"result": {"tools": results[method]["tools"] * 1000, "nextCursor": "more"}}
        if fault == "refuses":
            answer = {"error": {"code": -32602, "message": "Give a phone number."}}
        if fault == "answers rubbish":
            answer = {"result": {"content": 7, "tools": 7}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
