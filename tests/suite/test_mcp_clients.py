"""The official Python client, which validates every answer against its tool's output schema."""

import asyncio
import json
import os
import subprocess

import httpx2
import pytest
from harness import BINARY, DEMO_TIME, TOOLS, tool
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

ARGUMENTS = {
    "get_gpu_metrics": {"index": 0},
    "get_gpu_stats": {"metrics": ["power_draw_watts", "energy_joules", "fan_speed_percent"]},
    "get_gpu_events": {"window": "2d"},
    "get_gpu_usage": {"group_by": "process"},
}


async def call_every_tool(client):
    async with client as agent:
        tools = (await agent.list_tools()).tools
        assert len(tools) == 15
        for offered in tools:
            assert offered.annotations.read_only_hint and not offered.annotations.open_world_hint
            result = await agent.call_tool(offered.name, ARGUMENTS.get(offered.name, {}))
            assert not result.is_error, result.content[0].text
            assert json.loads(result.content[0].text) == result.structured_content
            assert result.structured_content["simulated"]
            assert len(result.content[0].text) < 12_000, offered.name
        assert (await agent.call_tool("get_gpu_metrics", {"index": 99})).is_error
        with pytest.raises(MCPError):
            await agent.call_tool("reset_gpu", {})
        return agent.protocol_version


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_every_tool_answers_over_stdio(node, mode, revision):
    node.set_clock(DEMO_TIME)
    server = StdioServerParameters(command=str(BINARY), args=["mcp", "--demo"], env=node.env)
    assert asyncio.run(call_every_tool(Client(server, mode=mode))) == revision


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_every_tool_answers_over_http_with_a_token(node, mode, revision):
    (node.dir / "tokens").write_text("suite-token\n")
    node.serve_demo("--token-file", node.dir / "tokens")

    async def talk():
        async with httpx2.AsyncClient(headers={"Authorization": "Bearer suite-token"}, trust_env=False) as http:
            return await call_every_tool(Client(streamable_http_client(f"{node.url}/mcp", http_client=http), mode=mode))

    assert asyncio.run(talk()) == revision


def test_answers_about_nothing_fit_their_schemas_too(node):
    async def talk():
        async with Client(StdioServerParameters(command=str(BINARY), args=["mcp"], env=node.env)) as agent:
            for offered in (await agent.list_tools()).tools:
                takes = offered.input_schema["properties"]
                long_ago = {name: "2020-01-01" for name in ("at", "end") if name in takes}
                if offered.name != "get_gpu_metrics" and long_ago:
                    assert not (await agent.call_tool(offered.name, long_ago)).structured_content["complete"]

    asyncio.run(talk())


@pytest.mark.parametrize(
    "scenario", ["server-initialize", "ping", "tools-list", "dns-rebinding-protection", "http-header-validation"]
)
def test_the_conformance_suite_passes(node, scenario):
    node.serve_demo()
    command = [tool("conformance"), "server", "--url", f"{node.url}/mcp", "--scenario", scenario]
    environment = {**os.environ, "PATH": f"{TOOLS / 'bin'}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=node.dir, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " 0 failed" in done.stdout, done.stdout + done.stderr
