"""The command that the suite runs for each scenario. It hands the scenario to the test's process,
which has imported everything once already."""

import json
import os
import socket
import sys

port, url = sys.argv[1:]
context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
scenario = [os.environ["MCP_CONFORMANCE_SCENARIO"], url, context]
with socket.create_connection(("127.0.0.1", int(port))) as connection:
    connection.sendall(json.dumps(scenario).encode())
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)
